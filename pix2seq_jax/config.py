"""The config keys that Pix2Seq adds."""

import dataclasses
from typing import Annotated

from msgspec import Meta

from common.config.training import TrainingConfig
from common.config.types import Fraction, NonNegativeFloat, PositiveCount


@dataclasses.dataclass(frozen=True)
class SequenceConfig:
    """How training sequences are built."""

    noise_objects: Annotated[int, Meta(ge=0)] = 2  # The maximum before EOS, with `model.ending="noise_then_eos"`.
    eos_weight: NonNegativeFloat = 0.1  # The loss weight of EOS and of the padding after it.
    per_picture: PositiveCount = 1  # The number of sequences that share an image's encoder pass.


@dataclasses.dataclass(frozen=True)
class Pix2SeqConfig(TrainingConfig):
    sequence: SequenceConfig = dataclasses.field(default_factory=SequenceConfig)
    # For decoding, None selects the pretrained weights' value, or else the one in `decoding.DEFAULTS`.
    top_p: Fraction | None = None  # The probability mass of nucleus sampling. 0 is greedy.
    temperature: NonNegativeFloat | None = None
    eos_offset: float | None = None  # Subtracted from the logit of EOS, for more recall.
