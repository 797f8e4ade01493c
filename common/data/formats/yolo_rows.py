"""Parses the rows of YOLO label files. A long row is ambiguous alone, so the layout is inferred from all rows."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from common.data.formats.values import Box, convert_center_box, parse_number
from common.errors import UserError
from common.system.limits import MAX_CLASSES

_ROW_FORMAT = "`class x_center y_center width height`, or a class and a polygon's x y pairs, separated by spaces"
_MAJORITY_FRACTION = 0.9


class RowLayout(NamedTuple):
    """How to read the rows of a dataset that have more than 4 values after the class."""

    has_extra_columns: bool = False  # The values after the first 4 are ignored.
    has_confidence: bool = False  # A last, unpaired value may be a detector's confidence.
    is_ambiguous: bool = False  # Longer rows could be polygons, or boxes with extra columns.


def parse_label(field: str, labels_by_id: Mapping[int | str, int] | None) -> int:
    """Returns the class index for the first `field` of a row. Without `labels_by_id`, it is the class id itself."""
    if not re.fullmatch(r"\d{1,9}(\.0*(e\+0\d)?)?|\d\.\d+e\+0\d", field) or not float(field).is_integer():
        raise UserError(f"a row must start with a class number from 0; expected {_ROW_FORMAT}")
    class_id = int(float(field))
    if labels_by_id is None:
        if class_id >= MAX_CLASSES:
            raise UserError(f"class {class_id} exceeds the limit of {MAX_CLASSES:,} classes")
        return class_id
    if class_id not in labels_by_id:
        id_range = f"{min(labels_by_id)} to {max(labels_by_id)}"
        raise UserError(f"class {class_id} has no name; the {len(labels_by_id)} names are for {id_range}")
    return labels_by_id[class_id]


def parse_values(fields: list[str]) -> np.ndarray:
    """Returns the `fields` after a row's class as numbers."""
    try:
        return np.array([parse_number(field) for field in fields])
    except ValueError as error:
        raise UserError(f"expected numbers with a decimal point, as {_ROW_FORMAT}") from error


def infer_layout(rows: Sequence[np.ndarray], *, has_keypoints: bool, task: str) -> RowLayout:
    """Returns the layout of a dataset's rows.

    Args:
        rows: The values after the class, for each row that has more than 4.
        has_keypoints: Whether the config has the key `kpt_shape`.
        task: The config's `task`, or an empty string.
    """
    unpaired_values = {float(row[-1]) for row in rows if len(row) % 2}
    # A column with both zeros and fractions is an angle: no detector writes a box with confidence 0.
    has_confidence = unpaired_values <= {0, 1} or all(0 < value <= 1 for value in unpaired_values)
    is_ambiguous = task not in ("segment", "obb") and _is_box_layout_plausible([row for row in rows if len(row) > 5])
    if has_keypoints or (is_ambiguous and task in ("detect", "pose")):
        return RowLayout(has_extra_columns=True)
    return RowLayout(has_confidence=has_confidence, is_ambiguous=is_ambiguous)


def parse_box(values: Sequence[float], layout: RowLayout) -> Box:
    """Returns the normalized x0, y0, x1, y1 for the `values` after a row's class."""
    value_count = len(values)
    if layout.has_extra_columns:
        values = values[:4]
    elif value_count > 5 and layout.is_ambiguous:
        raise UserError(
            f"columns 2 to 5 are a box and columns 6 to {value_count + 1} extra values (landmarks, an angle, a "
            "confidence, a track id), or all are a polygon; put `task: detect` in data.yaml to ignore the extra "
            "columns, or `task: segment` to read polygons"
        )
    elif value_count > 4 and value_count % 2:
        if not layout.has_confidence:
            raise UserError(
                f"column {value_count + 1} is not a confidence in every row, so it may be an angle or a track id; "
                "remove the column, or write rotated boxes as their four corners"
            )
        values = values[:-1]
    if value_count < 4:
        raise UserError(f"expected {_ROW_FORMAT}")
    if max(values) >= 2:
        raise UserError(
            f"columns 2 to {len(values) + 1} must be fractions in 0..1, not pixels; divide by the width and height"
        )
    if len(values) == 4:
        return convert_center_box(*values)
    if min(values) <= -1:
        raise UserError(
            f"columns 2 to {len(values) + 1} are not a polygon; for landmarks, put `kpt_shape` in data.yaml"
        )
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def _is_box_layout_plausible(rows: Sequence[np.ndarray]) -> bool:
    """Returns whether `rows` are not convex, and end in ids or have one length and start with a box in the image.

    The first two vertices of a polygon form such a box less than half of the time. Oriented boxes are convex.
    """
    if not rows:
        return False
    centers, sizes = np.array([row[:4] for row in rows]).reshape(-1, 2, 2).swapaxes(0, 1)
    is_box = ((sizes > 0) & (abs(centers - 0.5) + sizes / 2 <= 0.52)).all(axis=1)
    has_leading_box = len(set(map(len, rows))) == 1 and is_box.mean() >= _MAJORITY_FRACTION
    has_track_id = all(len(row) % 2 == 0 and row[-1] >= 1 and row[-1] % 1 == 0 and row[:4].max() < 2 for row in rows)
    return bool((has_leading_box or has_track_id) and np.mean([_is_convex(row) for row in rows]) < _MAJORITY_FRACTION)


def _is_convex(row: np.ndarray) -> bool:
    """Returns False for three vertices, which are always convex and so are no evidence."""
    vertices = row[: len(row) // 2 * 2].reshape(-1, 2).astype(np.float32)
    vertices = vertices[:-1] if (vertices[0] == vertices[-1]).all() else vertices  # A closed ring.
    return len(vertices) > 3 and cv2.isContourConvex(vertices)
