"""The trained detector that `load` and `train` return."""

import os
from collections.abc import Iterable
from typing import Any, overload

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict
from PIL import Image

from common.config.inference import InferenceConfig
from common.data.provenance import Provenance
from common.data.records import Dataset
from common.data.sources import open_dataset
from common.data.splits import select_evaluation_split
from common.errors import UserError
from common.evaluation.matching import DEFAULT_THRESHOLD
from common.evaluation.results import Evaluation, list_caveats
from common.images.decoding import read_image_size
from common.images.preprocessing import load_resized_image, normalize_images
from common.images.snapshots import snapshot_images
from common.images.sources import ImageSource
from common.inference.batching import stream_detections
from common.inference.detections import Detections
from common.inference.evaluate import evaluate_records
from common.inference.export import export_model
from common.inference.predictor import Predictor
from common.method import Method
from common.model_factory import compute_variable_shapes, restore_spec
from common.nn.variables import Variables, unflatten_variables
from common.runtime import Runtime
from common.spec import Classes, Spec
from common.system.logging import logger
from common.system.outputs import OutputDirectory
from common.weights.migrations import recover_provenance
from common.weights.model_directory import encode_model_files
from common.weights.pretrained import require_matching_shapes
from common.weights.sources import read_weights

PathLike = str | os.PathLike[str]


class Detector:
    """A model with its weights. Call it on images.

    `spec` describes the model, and `variables` are its float32 arrays by path. To run the Flax module directly:
    `detector.module.apply(detector.flax_variables, *detector.preprocess_image(image))`.
    """

    def __init__(
        self,
        method: Method,
        spec: Spec,
        variables: Variables,
        *,
        threshold: float | None = None,
        dtype: str = "auto",
        batch_size: int | None = None,
        seed: int = 0,
        provenance: Provenance | None = None,
        run_record: dict[str, Any] | None = None,
    ) -> None:
        """`run_record` is the config.json of the weights' run, from which a missing `provenance` may be recovered."""
        self.method, self.spec, self.provenance, self._run_record = method, spec, provenance, run_record
        self.threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        self.predictor = Predictor(method, spec, dtype, batch_size, seed)
        self.set_variables(variables)

    @property
    def classes(self) -> Classes:
        return self.spec.classes

    @property
    def module(self) -> nn.Module:
        """The Flax module, in float32 and in inference mode."""
        return self.method.build(self.spec.architecture, Runtime())

    @property
    def flax_variables(self) -> dict[str, Any]:
        """`variables` as the nested collections that `module.apply` takes."""
        return unflatten_variables(self.variables)

    def set_variables(self, variables: Variables) -> None:
        """Replaces the weights without recompiling."""
        self.variables = variables
        self.predictor.set_variables(variables)

    def preprocess_image(self, image: ImageSource) -> tuple[Float[Array, "1 height width 3"], Int[Array, "1 2"]]:
        """Returns the `images` and `sizes` that `module` takes: `image` resized, normalized and padded, as a batch.

        `sizes` holds the height and width before padding.
        """
        preprocessing = self.spec.preprocessing
        [source] = snapshot_images([image], preprocessing.sixteen_bit)
        height, width = size = preprocessing.compute_resized_size(read_image_size(source))
        pixels = np.zeros((1, *preprocessing.compute_padded_shape([size]), 3), np.uint8)
        pixels[0, :height, :width] = load_resized_image(preprocessing, source, size)
        sizes = jnp.array([size], jnp.int32)
        return normalize_images(preprocessing, jnp.asarray(pixels), sizes), sizes

    def choose_threshold(self, threshold: float | None) -> float:
        """Returns `threshold` after checking its range, or the detector's own if it is None."""
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"threshold must be from 0 to 1, not {threshold}.")
        return self.threshold if threshold is None else threshold

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, pictures: ImageSource, threshold: float | None = None, *, attention: bool = False
    ) -> Detections: ...
    @overload
    def __call__(
        self, pictures: Iterable[ImageSource], threshold: float | None = None, *, attention: bool = False
    ) -> list[Detections]: ...
    def __call__(self, pictures: Any, threshold: float | None = None, *, attention: bool = False) -> Any:
        """Returns the detections of one image, or a list with those of each image of an iterable.

        An image is a path, bytes, a binary file, a PIL image or an RGB array. `threshold` is the lowest score to keep.
        It defaults to the one with the best F1 on the validation split, or else to 0.5. `attention` also returns the
        attention maps.
        """
        threshold, is_single = self.choose_threshold(threshold), _is_single_image(pictures)
        sources = snapshot_images([pictures] if is_single else pictures, self.spec.preprocessing.sixteen_bit)
        results = {}
        for index, detections in stream_detections(self.predictor, sources, attention=attention):
            if isinstance(detections, UserError):
                raise detections
            results[index] = detections.filter_by_score(threshold)
        return results[0] if is_single else [results[index] for index in range(len(sources))]

    def evaluate(
        self,
        data: PathLike,
        split: str | None = None,
        *,
        images: PathLike | None = None,
        data_format: str | None = None,
        skip_bad_files: bool = False,
    ) -> dict[str, Any]:
        """Returns the COCO metrics of `metrics.json`. The arguments are the command line's of the same names.

        `split` defaults to the images that the model's run held out, else to `val` or the only split.
        """
        dataset = open_dataset(os.fspath(data), images=os.fspath(images) if images else None, data_format=data_format)
        metrics = self.evaluate_dataset(dataset, split, skip_bad_files=skip_bad_files).metrics
        for caveat in list_caveats(metrics):
            logger.warning(caveat)
        return metrics

    def evaluate_dataset(self, dataset: Dataset, split: str | None, *, skip_bad_files: bool) -> Evaluation:
        """Returns the detections and metrics on `split`, which has the same default as in `evaluate`."""
        if self._run_record and not self.provenance:
            self.provenance = recover_provenance(self._run_record, dataset)
        records = select_evaluation_split(dataset, split, skip_bad_files=skip_bad_files, provenance=self.provenance)
        return evaluate_records(self.predictor, records, dataset.classes, self.provenance)

    def encode_model(self) -> dict[str, bytes]:
        """Returns the files of a model directory, by name."""
        return encode_model_files(self.spec, self.variables, self.threshold, self.provenance)

    def save(self, folder: PathLike) -> None:
        """Writes a model directory. Replaces a model that `save` wrote there, and no other file."""
        OutputDirectory(folder, "save").write_files(self.encode_model().items())

    def export(self, folder: PathLike, format: str = "jax") -> list[str]:
        """Writes files for use without this package, and returns their names. DETR adds "transformers" and "onnx"."""
        return export_model(self, folder, format)

    def __repr__(self) -> str:
        return f"Detector({self.spec.detector}, {len(self.classes)} classes, threshold {self.threshold:.2f})"


def load_detector(method: Method, weights: PathLike, config: InferenceConfig) -> Detector:
    """Returns the detector in `weights`, which is anything that `--weights` accepts."""
    pretrained = read_weights(weights, method.import_official)
    spec = restore_spec(method, pretrained, ConfigDict({"image_size": config.image_size, **config.decoding}))
    require_matching_shapes(compute_variable_shapes(method, spec), pretrained.variables)
    return Detector(
        method,
        spec,
        pretrained.variables,
        threshold=pretrained.threshold,
        dtype=config.dtype,
        batch_size=config.batch_size,
        seed=config.seed,
        provenance=pretrained.provenance,
        run_record=pretrained.run_record,
    )


def _is_single_image(value: Any) -> bool:
    """Returns False for an iterable of images, which includes an array with a batch axis."""
    is_file_or_pil = isinstance(value, str | bytes | bytearray | os.PathLike | Image.Image) or hasattr(value, "read")
    return is_file_or_pil or getattr(value, "ndim", 4) < 4
