"""Frozen dataclasses that specify a model: everything besides its variables that is stored with them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from msgspec import Meta

PositiveInt = Annotated[int, Meta(gt=0)]
DropoutRate = Annotated[float, Meta(ge=0, lt=1)]

Size = tuple[int, int]
"""Height and width in pixels."""

SixteenBitRule = Literal["stretch", "divide"]
"""How 16-bit values become 8-bit: `stretch` maps each image's own range to 0..255, and `divide` maps 0..65535."""


@dataclasses.dataclass(frozen=True)
class Classes:
    """The class ids and names of a dataset. A label is an index into both tuples."""

    ids: tuple[int | str, ...]
    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.ids)


def round_up(value: float, multiple: int) -> int:
    return int(-(-value // multiple) * multiple)


def fit_short_side(size: Size, short_side: int, max_size: float) -> Size:
    """Returns `size` scaled by DETR's rule: to `short_side`, or less if the long side would exceed `max_size`.

    Rounding the short side can still take the long side past `max_size`, by a factor of at most two.
    """
    original_short, original_long = sorted(size)
    if original_long / original_short * short_side > max_size:
        short_side = round(max_size * original_short / original_long)
    long_side = short_side * original_long // original_short
    if not short_side:  # The official rule gives an empty image here.
        short_side, long_side = 1, int(max_size)
    return (short_side, long_side) if size[0] <= size[1] else (long_side, short_side)


def fit_long_side(size: Size, long_side: float) -> Size:
    """Returns `size` scaled by Pix2Seq's rule, so that its long side is `long_side`."""
    height, width = (max(1, int(side * long_side / max(size))) for side in size)
    return height, width


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How images were prepared when the weights were trained. The defaults are DETR's."""

    # short_side: the short side becomes `size`. Padded shapes follow the images, and the network masks the padding.
    # square: the long side becomes `size`, and the image is padded to a square. The padding is part of the input.
    resize: Literal["short_side", "square"] = "short_side"
    size: Annotated[int, Meta(ge=32, le=8192)] = 800  # In pixels. The config key `image_size` sets it.
    max_aspect: Annotated[float, Meta(ge=1)] = 1333 / 800  # Under short_side, the long side's limit over `size`.
    antialias: bool = True  # Low-pass filter when downscaling, as Pillow does. False is plain bilinear sampling.
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)  # Subtracted from RGB values in 0..1.
    deviation: tuple[float, float, float] = (0.229, 0.224, 0.225)  # Divides the result.
    padding: float | None = 0.3  # Under square, the padding's gray level in 0..1. None is `mean`.
    # What the model's box coordinates are normalized by. picture: the resized image. canvas: the padded square.
    boxes_relative_to: Literal["picture", "canvas"] = "picture"
    # stretch: each 16-bit image's own range becomes 0..255. divide: 0..65535 does. Not taken from pretrained weights.
    sixteen_bit: SixteenBitRule = "stretch"

    def __post_init__(self) -> None:
        if self.boxes_relative_to == "canvas" and self.resize != "square":
            raise ValueError(f"boxes_relative_to='canvas' requires resize='square', but resize is {self.resize!r}")

    @property
    def max_size(self) -> int:
        """The long side's limit in pixels."""
        return self.size if self.resize == "square" else round(self.size * self.max_aspect)

    def compute_resized_size(self, size: Size) -> Size:
        """Returns the size at which an image of the original `size` enters the network, before padding."""
        if self.resize == "square":
            return fit_long_side(size, self.size)
        return fit_short_side(size, self.size, self.max_size)

    def compute_padded_shape(self, sizes: Iterable[Size]) -> Size:
        """Returns the smallest of a few static shapes that contains each of the resized `sizes`."""
        if self.resize == "square":
            return self.size, self.size
        common_sides = (self.size, self.size * 4 // 3, self.size * 3 // 2, self.max_size)
        bucket_sizes = sorted(round_up(min(side, self.max_size), 32) for side in common_sides)
        required = [max(sides) for sides in zip(*sizes, strict=True)]
        if max(required) > bucket_sizes[-1]:  # An extreme aspect ratio: even the smallest bucket is mostly padding.
            return round_up(required[0], 256), round_up(required[1], 256)
        height, width = (next(bucket for bucket in bucket_sizes if bucket >= side) for side in required)
        return height, width


class BackboneConfig:
    """The base of every backbone's config: a frozen dataclass whose field `kind` defaults to the backbone's name.

    The kinds form a tagged union, which `common.nn.backbones.registry.register_backbone` extends.
    """

    kind: str
    size_divisor: int = 1  # Images are zero-padded to a multiple of this before the backbone receives them.
    convolves_padding: bool = False  # Whether DETR's encoder passes the padding to the backbone as part of the image.

    @property
    def stride(self) -> int:
        """The distance in pixels between adjacent feature-map locations."""
        raise NotImplementedError(f"{type(self).__name__} must define `stride`.")


@dataclasses.dataclass(frozen=True)
class Backbone(BackboneConfig):
    """The config of a ResNet of bottleneck blocks. The defaults are ResNet-50."""

    kind: str = dataclasses.field(default="resnet", kw_only=True)  # Another registered kind has its own fields.
    blocks: Annotated[tuple[PositiveInt, ...], Meta(min_length=1)] = (3, 4, 6, 3)  # The block count of each stage.
    width: PositiveInt = 64  # The stem's channels. Each stage doubles it.
    dilated: bool = False  # DC5: the last stage dilates instead of striding.
    # batch: batch norm. frozen: batch norm with constant statistics, scale and bias. group: group norm.
    # folded: merged into the convolutions, which inference selects by itself.
    norm: Literal["batch", "frozen", "group", "folded"] = "batch"
    pool_padding: Literal["symmetric", "same"] = "symmetric"  # The max pool's padding: PyTorch's, or TensorFlow's.
    frozen_stages: Annotated[int, Meta(ge=0)] = 0  # How many leading stages are not trained. The stem is in the first.
    # DETR's encoder only. True for weights that were trained on padded squares, whose features depend on the padding.
    convolves_padding: bool = False

    @property
    def stride(self) -> int:
        return 2 ** (len(self.blocks) + 1 - self.dilated)


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The dimensions of a stack of transformer layers."""

    layers: PositiveInt = 6
    width: PositiveInt = 256  # Channels of each token.
    hidden: PositiveInt = 2048  # Channels inside the feed-forward network.
    heads: PositiveInt = 8  # Attention heads.

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 4:
            raise ValueError(f"width {self.width} must be a multiple of 4 and of the {self.heads} heads")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The fields that every detector's architecture has."""

    backbone: BackboneConfig = dataclasses.field(default_factory=Backbone)
    encoder: TransformerConfig = dataclasses.field(default_factory=TransformerConfig)
    decoder: TransformerConfig = dataclasses.field(default_factory=TransformerConfig)
    dropout: DropoutRate = 0.1  # The dropout rate of activations.
    attention_dropout: DropoutRate = 0.0  # The dropout rate of attention weights.


@dataclasses.dataclass(frozen=True)
class Spec[A: Architecture]:
    """A complete model, except for its variables."""

    detector: str  # The name of its `Method`.
    architecture: A
    preprocessing: Preprocessing
    classes: Classes
    class_rows: tuple[int, ...]  # Each class's row in the output layer. Published weights leave some rows unused.
    decoding: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Values of the `Method.decoding` keys.
