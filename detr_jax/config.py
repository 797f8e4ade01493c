"""The config keys that DETR adds."""

import dataclasses

from common.config.training import TrainingConfig
from common.config.types import NonNegativeFloat


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The weights of the loss terms, at the paper's values. The first three also weight the matching cost."""

    classes: NonNegativeFloat = 1.0
    l1: NonNegativeFloat = 5.0
    giou: NonNegativeFloat = 2.0
    no_object: NonNegativeFloat = 0.1  # The class weight of unmatched queries.


@dataclasses.dataclass(frozen=True)
class DetrConfig(TrainingConfig):
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
