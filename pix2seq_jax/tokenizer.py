"""Converts between objects and tokens. An object is five tokens: ymin, xmin, ymax, xmax, class."""

import dataclasses
from typing import Annotated, Literal

import numpy as np
from jaxtyping import Array, Float, Int
from msgspec import Meta

from common.boxes import swap_xy
from common.spec import PositiveInt

EOS = 0  # Also the padding token.
START = 10
NOISE = 30  # The class token of a noise object.
FIRST_CLASS = 100
TOKENS_PER_OBJECT = 5
CLASS_SLOT = 4  # The index of the class token among an object's tokens.


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """The vocabulary, in order: 100 special tokens, `class_slots` classes, `bins` coordinates and `unused` tokens.

    The x and y axes use the same coordinate tokens.
    """

    bins: Annotated[int, Meta(ge=2)] = 1000
    rounding: Literal["floor", "nearest"] = "floor"
    class_slots: PositiveInt = 1
    unused: Annotated[int, Meta(ge=0)] = 0  # The official vocabulary has 1,000, which take part in its softmax.

    @property
    def first_coordinate(self) -> int:
        """The token of coordinate bin 0."""
        return FIRST_CLASS + self.class_slots

    @property
    def size(self) -> int:
        """The number of tokens in the vocabulary."""
        return self.first_coordinate + self.bins + self.unused

    def quantize(self, coordinates: Float[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        """Returns the bin index of each coordinate in 0..1."""
        scaled = coordinates.astype(np.float32) * np.float32(self.bins - 1)
        bin_indices = np.floor(scaled) if self.rounding == "floor" else np.rint(scaled)
        return bin_indices.clip(0, self.bins - 1).astype(np.int32)

    def encode(
        self, corners: Float[np.ndarray, "objects 4"], class_tokens: Int[np.ndarray, " objects"]
    ) -> Int[np.ndarray, "objects 5"]:
        """Returns each object's tokens. `corners` are (x0, y0, x1, y1) in 0..1."""
        coordinate_tokens = self.first_coordinate + self.quantize(swap_xy(corners))
        return np.column_stack([coordinate_tokens, class_tokens]).astype(np.int32)

    def decode(self, tokens: Int[Array, "*objects 5"]) -> Float[Array, "*objects 4"]:
        """Returns each object's corners (x0, y0, x1, y1) in 0..1. An inverted box stays inverted."""
        return swap_xy((tokens[..., :CLASS_SLOT] - self.first_coordinate) / (self.bins - 1)).clip(0, 1)
