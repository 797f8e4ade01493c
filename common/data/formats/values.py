"""Parses the values that several annotation formats have: numbers, flags and rotated boxes."""

import math

Box = tuple[float, float, float, float]
"""x0, y0, x1, y1."""


def parse_number(value: object) -> float:
    """Returns a JSON value or string as a finite number. Raises `ValueError` if it is not one."""
    number = value if type(value) is float else float(str(value))
    if not -1e15 < number < 1e15:
        raise ValueError(value)
    return number


def parse_flag(value: object) -> bool:
    """Returns a boolean in any spelling that labeling tools write. Raises `ValueError` for other values."""
    text = str(value).strip().lower()
    if text in ("0", "0.0", "false", "no", "none", "", "unspecified"):
        return False
    if text in ("1", "1.0", "true", "yes"):
        return True
    raise ValueError(value)


def compute_enclosing_box(box: Box, degrees: float) -> Box:
    """Returns the axis-aligned box that encloses `box` after a rotation by `degrees` about its center."""
    x0, y0, x1, y1 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    half_width, half_height = abs(x1 - x0) / 2, abs(y1 - y0) / 2
    center_x, center_y = (x0 + x1) / 2, (y0 + y1) / 2
    extent_x, extent_y = half_width * cos + half_height * sin, half_width * sin + half_height * cos
    return center_x - extent_x, center_y - extent_y, center_x + extent_x, center_y + extent_y


def convert_center_box(center_x: float, center_y: float, width: float, height: float) -> Box:
    """Returns the corners of a box that is given by its center and size."""
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2
