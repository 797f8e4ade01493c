"""The keys of a training config, each with its type, default and meaning.

A run replaces each automatic value once, and stores the result in its config.json.
"""

import dataclasses
from typing import Annotated, Any, Literal

from ml_collections import ConfigDict
from msgspec import Meta

from common.config.augmentation import AugmentationConfig
from common.config.types import DtypeName, Fraction, ImageSize, NonNegativeFloat, PositiveCount, Seed
from common.spec import Architecture, Preprocessing

AUTOMATIC: Any = None
"""The default of a key whose value follows from the data and the devices. It is never None in a `Task`."""

Decay = Annotated[float, Meta(ge=0, lt=1)]


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, gradient clipping and the learning-rate schedule."""

    beta2: Decay = 0.999
    weight_decay: NonNegativeFloat = 1e-4
    decay_kernels_only: bool = False
    clip: NonNegativeFloat = 0.0  # The maximum global norm of the gradient. 0 disables clipping.
    # (regular expression, factor) pairs. The first match on a parameter's name scales its rate, and 0 freezes it.
    factors: tuple[tuple[str, NonNegativeFloat], ...] = ()
    warmup: Fraction = 0.0  # The fraction of the run in which the rate rises linearly from 0.
    hold: Fraction = 0.0  # The fraction of the run at which the rate starts to decay.
    schedule: Literal["linear", "step"] = "linear"  # The form of the decay.
    end: Fraction = 0.01  # The final rate, as a fraction of `learning_rate`.


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """The keys that all detectors have. `make_base_config` adds the sections `model` and `preprocessing`."""

    data: str = ""  # --data
    images: str = ""  # --images
    data_format: str = ""  # --data_format. Empty detects it.
    weights: str = ""  # --weights. Empty trains from scratch.
    needs_weights: str = ""  # Where to download the weights that the recipe requires.
    skip_bad_files: bool = False  # Continue without the files that fail validation, and list them.
    skip_empty: bool = False  # Do not train on images without objects.
    image_size: ImageSize = AUTOMATIC  # The short side, or the side of the square.
    most_objects: PositiveCount = AUTOMATIC  # The capacity for objects in an image. It grows to fit the data.

    epochs: Annotated[float, Meta(gt=0, le=1e9)] | None = None  # None follows from the size of the dataset.
    length: Annotated[float, Meta(gt=0, le=1e6)] = 1.0  # A factor on the automatic number of epochs.
    steps: PositiveCount = AUTOMATIC  # Overrides `epochs`.
    batch_size: PositiveCount = AUTOMATIC  # Over all devices and microbatches.
    learning_rate: NonNegativeFloat = 1e-4  # The peak of the schedule.
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    augment: AugmentationConfig = dataclasses.field(default_factory=lambda: AugmentationConfig(flip=True))
    seed: Seed = 0
    ema: Decay = 0.0  # The decay of a moving average of the weights, which is then evaluated and saved. 0 disables it.

    keep: Literal["best", "last"] = "best"  # Save the weights with the highest validation AP, or the final ones.
    patience: Annotated[int, Meta(ge=0)] = 0  # Stop after this many evaluations without a higher AP. 0 never stops.
    eval_every: PositiveCount = AUTOMATIC  # In steps, as are the next two.
    checkpoint_every: PositiveCount = AUTOMATIC
    log_every: PositiveCount = AUTOMATIC

    dtype: DtypeName = "auto"
    fsdp: bool = False  # Shard the weights and the optimizer state over the devices.
    microbatches: PositiveCount | None = None  # Gradient accumulation. None uses as few as fit in device memory.
    remat: bool | None = None  # Recompute activations in the backward pass. None does so if needed to fit.
    workers: PositiveCount | None = None  # Processes that prepare batches, 24 at most. 1 is a thread.
    font: str = ""  # A font file for class names in drawn images.


def make_base_config(config_type: type[TrainingConfig], architecture_type: type[Architecture]) -> ConfigDict:
    """Returns all keys of a detector at their defaults.

    The sections `model` and `preprocessing` have the fields of `architecture_type` and `Preprocessing`. Their values
    are None, which selects the pretrained weights' value, or else the field's default.
    """
    preprocessing = _clear_values(dataclasses.asdict(Preprocessing()))
    del preprocessing["size"]  # Its key is `image_size`.
    sections = {"model": _clear_values(dataclasses.asdict(architecture_type())), "preprocessing": preprocessing}
    return ConfigDict(dataclasses.asdict(config_type()) | sections)


def _clear_values(section: dict[str, Any]) -> dict[str, Any]:
    return {key: _clear_values(value) if isinstance(value, dict) else None for key, value in section.items()}
