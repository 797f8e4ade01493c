"""The functions that both packages export. They import JAX and NumPy only when called."""

import copy
import dataclasses
import importlib
import os
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from common.errors import UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from common.detector import Detector
    from common.method import Method

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Api:
    """The entry points of the package `{detector}_jax`."""

    detector: str

    def get_default_method(self) -> "Method":
        """Returns the package's own method."""
        return importlib.import_module(f"{self.detector}_jax.method").METHOD

    def load_method(self, config: "PathLike | ConfigDict | None") -> "Method":
        """Returns the result of `get_method()` if `config` names a file that defines it, and else the package's own."""
        from common.config.loading import load_method
        from common.method import Method

        method = load_method(self.detector, config) if isinstance(config, str | os.PathLike) else None
        if method is None:
            return self.get_default_method()
        if not isinstance(method, Method):
            raise UserError(
                f"get_method() in the config {config} returned a {type(method).__name__}. It must return a "
                "common.method.Method, such as dataclasses.replace(METHOD, loss=...)."
            )
        return method

    def load_config(self, name: PathLike) -> "ConfigDict":
        """Returns a shipped config such as "finetune", or `get_config()` of "FILE.py" or "FILE.py:VARIANT"."""
        from common.config.loading import load_config

        return load_config(self.detector, name)

    def load(self, weights: PathLike, *, method: "Method | None" = None, **settings: Any) -> "Detector":
        """Returns the detector in a run directory, model directory, Hugging Face repository or official checkpoint.

        `settings` are `dtype`, `batch_size`, `image_size`, `seed` and, for Pix2Seq, `top_p`, `temperature` and
        `eos_offset`. Pass the `method` that the weights were trained with if it has its own model or decoding.
        """
        from common.config.inference import parse_inference_config
        from common.detector import load_detector

        method = method or self.get_default_method()
        return load_detector(method, weights, parse_inference_config(method.decoding, settings))

    def train(
        self,
        config: "PathLike | ConfigDict",
        *,
        workdir: PathLike | None = None,
        method: "Method | None" = None,
        on_metrics: Callable[[dict[str, Any]], object] | None = None,
        **overrides: Any,
    ) -> "Detector":
        """Trains, or resumes the run in `workdir`, and returns the run's model.

        `config` is a config object or anything that `load_config` accepts. `method` defaults to the config file's
        `get_method()`, if it has one. `on_metrics` is called with each line of metrics.jsonl, on the primary process.
        `overrides` set config keys: `data="my_data"`, `steps=2000`, `augment={"flip": False}`.
        """
        from common.training.loop import train

        request, workdir = self.prepare(config, workdir, overrides)
        method = method or self.load_method(config)
        train(method, request, workdir, on_metrics)
        return self.load(workdir, method=method, dtype=request.dtype, seed=request.seed)

    def prepare(
        self, config: "PathLike | ConfigDict", workdir: PathLike | None, changes: dict[str, Any]
    ) -> tuple["ConfigDict", str]:
        """Returns a copy of `config` with the overrides `changes`, and the run directory.

        The default of `workdir` is under runs/, named after the detector, the config, its variant and the data.
        """
        from common.config.loading import locate_config
        from common.config.overrides import apply_overrides

        if isinstance(config, str | os.PathLike):
            path, variant = locate_config(self.detector, config)
            request, name_parts = self.load_config(config), [path.stem, re.sub(r"[^\w.,=-]+", "-", variant or "")]
        else:
            request, name_parts = copy.deepcopy(config), ["custom"]
        request = apply_overrides(request, changes)
        if changes.get("data"):
            name_parts.append(PurePath(os.path.abspath(request.data.replace(":", "/"))).stem)
        name = "_".join(dict.fromkeys(filter(None, [self.detector, *name_parts])))
        # TensorStore requires a UTF-8 path, and a file name has at most 255 bytes.
        name = os.fsencode(name)[:255].decode(errors="ignore")
        return request, os.fspath(workdir or f"runs/{name}")
