"""Copies the images that a Python caller passes, since the caller may overwrite, seek or close them afterwards."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from common.errors import UserError
from common.images.decoding import copy_image
from common.images.pixels import choose_float_scale
from common.images.sources import ImageSource
from common.spec import SixteenBitRule


def snapshot_images(sources: Iterable[Any], sixteen_bit: SixteenBitRule) -> list[ImageSource]:
    """Returns an independent copy of each source, taken before `sources` advances. Paths are returned unchanged."""
    snapshots = [_snapshot_source(source, sixteen_bit) for source in sources]
    float_arrays = {
        index: snapshot
        for index, snapshot in enumerate(snapshots)
        if isinstance(snapshot, np.ndarray) and snapshot.dtype.kind == "f"
    }
    float_scale = choose_float_scale(float_arrays)
    for index, array in float_arrays.items():
        snapshots[index] = copy_image(array, sixteen_bit, float_scale)
    return snapshots


def _snapshot_source(source: Any, sixteen_bit: SixteenBitRule) -> Any:
    if isinstance(source, Image.Image):
        return copy_image(source, sixteen_bit)
    if isinstance(source, io.TextIOBase):
        raise UserError(f"{source!r} is a text file. Open the image with mode 'rb'.")
    if hasattr(source, "read"):
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)  # As Pillow does, so that a file that was just written, or is passed twice, is read in full.
        return source.read()
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    return np.asarray(source).copy() if hasattr(source, "__array__") else source
