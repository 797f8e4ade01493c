"""Constrained types of config values."""

from typing import Annotated, Literal

from msgspec import Meta

PositiveCount = Annotated[int, Meta(gt=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]

# The keys that training and inference share.
ImageSize = Annotated[int, Meta(ge=32, le=8192)]
Seed = Annotated[int, Meta(ge=0, lt=2**31)]
DtypeName = Literal["auto", "float32", "bfloat16"]
