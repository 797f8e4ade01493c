"""The config keys of `load()` and of the eval, predict and export modes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from common.config.overrides import apply_overrides, parse_config
from common.config.types import DtypeName, Fraction, ImageSize, NonNegativeFloat, PositiveCount, Seed

_DECODING_TYPES: dict[str, Any] = {"top_p": Fraction, "temperature": NonNegativeFloat}
"""The decoding keys with a restricted range. Any other takes any number."""


@dataclasses.dataclass(frozen=True)
class InferenceConfig:
    """How to run trained weights."""

    dtype: DtypeName = "auto"
    batch_size: PositiveCount | None = None  # None depends on the padded shape and the devices.
    image_size: ImageSize | None = None  # None is the size stored with the weights.
    seed: Seed = 0  # Of sampling.
    skip_bad_files: bool = False
    font: str = ""  # A font file for class names in drawings.
    # Overrides of the stored values of `Method.decoding`. Users set them as top-level keys.
    decoding: Mapping[str, float] = dataclasses.field(default_factory=dict)


def parse_inference_config(decoding_keys: Iterable[str], overrides: Mapping[str, Any]) -> InferenceConfig:
    """Returns the default config with `overrides`, which may also set any of the method's `decoding_keys`.

    Values may be command-line text. Raises `UserError` for an unknown key or an invalid value.
    """
    defaults = dataclasses.asdict(InferenceConfig())
    del defaults["decoding"]
    decoding_defaults = dict.fromkeys(decoding_keys)
    values = apply_overrides(ConfigDict(defaults | decoding_defaults).lock(), overrides).to_dict()
    decoding = {
        key: parse_config(values[key], _DECODING_TYPES.get(key, int | float), f"config.{key}")
        for key in decoding_defaults
        if values[key] is not None
    }
    return dataclasses.replace(parse_config({key: values[key] for key in defaults}, InferenceConfig), decoding=decoding)
