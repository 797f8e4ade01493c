"""Infers the coordinate frame of an image's boxes when its annotated size differs from its actual size."""

import collections
import dataclasses
import enum
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from common.data.records import Record
from common.images.decoding import ImageHeader


class _Mismatch(enum.Enum):
    """How the annotated size relates to the actual size."""

    NEGLIGIBLE = enum.auto()  # Within one pixel, or there are no boxes.
    EXIF_ROTATED = enum.auto()  # Width and height are swapped, and the EXIF orientation explains it.
    SWAPPED = enum.auto()  # They are swapped, and nothing explains it.
    RESIZED = enum.auto()  # The aspect ratio is the same.
    RESHAPED = enum.auto()  # The image was stretched, cropped or padded.


class _Repair(enum.Enum):
    """What maps the boxes to the actual image. The values are the warnings for the user."""

    KEEP = "annotation with a wrong image size, replaced by the actual size"
    SCALE = "image resized since it was labeled, boxes scaled to match"
    ROTATE = "image labeled without its EXIF rotation, boxes rotated to match"
    UNKNOWN = None


def reconcile_sizes(pairs: Sequence[tuple[Record, ImageHeader]]) -> list[tuple[Record, str, bool]]:
    """Returns (record to use, message, whether it is fatal) for each record whose size differs from its header's.

    A labeling tool makes the same mistake throughout a dataset. Images whose boxes allow only one repair therefore
    decide for the images with the same kind of mismatch whose boxes allow two.
    """
    cases = [(record, header, *_classify_mismatch(record, header)) for record, header in pairs]
    evidence: dict[_Mismatch, set[_Repair]] = collections.defaultdict(set)
    for record, _, mismatch, repairs in cases:
        if len(record.boxes) and len(repairs) == 1:
            evidence[mismatch] |= repairs
    # Without evidence, a few boxes that fit both sizes are taken to be in the annotated size. Many boxes that all lie
    # within a much smaller actual size are unlikely by chance, and may have been scaled already.
    ambiguous_box_count = sum(
        len(record.boxes)
        for record, header, mismatch, _ in cases
        if mismatch is _Mismatch.RESIZED and header.width < 0.75 * record.width
    )
    if not evidence[_Mismatch.RESIZED] and ambiguous_box_count < 10:
        evidence[_Mismatch.RESIZED] = {_Repair.SCALE}

    results = []
    for record, header, mismatch, repairs in cases:
        candidates = repairs & evidence[mismatch] if len(repairs) > 1 else repairs
        repair = next(iter(candidates)) if len(candidates) == 1 else _Repair.UNKNOWN
        if repair is _Repair.UNKNOWN:
            results.append((record, _describe_mismatch(record, header), True))
        else:
            results.append((_apply_repair(repair, record, header), repair.value, False))
    return results


def orient_boxes(boxes: Float[np.ndarray, "objects 4"], header: ImageHeader) -> Float[np.ndarray, "objects 4"]:
    """Returns x0, y0, x1, y1 `boxes`, given in pixels of the stored image, with the EXIF orientation applied."""
    boxes = boxes[:, [1, 0, 3, 2] if header.orientation >= 5 else [0, 1, 2, 3]]
    if header.orientation in (2, 3, 6, 7):
        boxes[:, [0, 2]] = header.width - boxes[:, [2, 0]]
    if header.orientation in (3, 4, 7, 8):
        boxes[:, [1, 3]] = header.height - boxes[:, [3, 1]]
    return boxes


def _classify_mismatch(record: Record, header: ImageHeader) -> tuple[_Mismatch, set[_Repair]]:
    """Returns the kind of mismatch, and the repair for each of the two sizes that the boxes fit into."""
    if not len(record.boxes) or max(abs(record.height - header.height), abs(record.width - header.width)) <= 1:
        return _Mismatch.NEGLIGIBLE, {_Repair.KEEP}
    is_swapped = (record.height, record.width) == (header.width, header.height)
    rounding_tolerance = max(record.height, header.height) + max(record.width, header.width)
    if is_swapped and header.orientation >= 5:
        mismatch, repair = _Mismatch.EXIF_ROTATED, _Repair.ROTATE
    elif is_swapped:
        mismatch, repair = _Mismatch.SWAPPED, _Repair.UNKNOWN
    elif abs(record.height * header.width - record.width * header.height) <= rounding_tolerance:
        mismatch, repair = _Mismatch.RESIZED, _Repair.SCALE
    else:
        mismatch, repair = _Mismatch.RESHAPED, _Repair.UNKNOWN
    max_corner = record.boxes[:, 2:].max(axis=0)
    sizes = {repair: (record.width, record.height), _Repair.KEEP: (header.width, header.height)}
    return mismatch, {candidate for candidate, size in sizes.items() if (max_corner <= 1.05 * np.array(size) + 1).all()}


def _apply_repair(repair: _Repair, record: Record, header: ImageHeader) -> Record:
    boxes, areas = record.boxes, record.areas
    if repair is _Repair.SCALE:
        scale_x, scale_y = header.width / record.width, header.height / record.height
        boxes, areas = boxes * [scale_x, scale_y, scale_x, scale_y], areas * scale_x * scale_y
    elif repair is _Repair.ROTATE:
        boxes = orient_boxes(boxes, header)
    return dataclasses.replace(record, height=header.height, width=header.width, boxes=boxes, areas=areas)


def _describe_mismatch(record: Record, header: ImageHeader) -> str:
    qualifier = " after its EXIF rotation" if header.orientation >= 5 else ""
    return (
        f"labeled as {record.width}x{record.height}, but the image is {header.width}x{header.height}{qualifier}, so "
        "the positions of its boxes are unknown; restore the image that was labeled, or correct the size"
    )
