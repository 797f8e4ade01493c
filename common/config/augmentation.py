"""The `augment` section of a training config."""

import dataclasses
from typing import Annotated, Literal

from msgspec import Meta

from common.config.types import Fraction

Scale = Annotated[float, Meta(gt=0)]
DETR_SHORT_SIDES = (400, 500, 600)  # Of the resize that precedes a crop.
DETR_CROP_RANGE = (384, 600)  # Of a crop's sides.


@dataclasses.dataclass(frozen=True)
class AugmentationConfig:
    """The random transforms of training images."""

    recipe: Literal["detr", "pix2seq", "zoom"] = "zoom"
    scales: tuple[Scale, Scale] = (1.0, 1.0)  # The range of the scale jitter of pix2seq and zoom.
    flip: bool = False
    colour: Fraction = 0.0  # The strength of color distortion.

    @property
    def max_zoom(self) -> float:
        """The largest factor by which a transform enlarges an image beyond its size in evaluation."""
        return max(DETR_SHORT_SIDES) / DETR_CROP_RANGE[0] if self.recipe == "detr" else max(self.scales)
