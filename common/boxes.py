"""Box geometry, in any unit. Corner boxes are (x0, y0, x1, y1), and centered boxes are (cx, cy, width, height).

`Boxes` is a NumPy or JAX array of shape (..., 4). A function returns the array type that it was given.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_MIN_AREA = 1e-12  # Keeps the GIoU of two empty boxes finite. Any other box is far larger.


def to_corners[Boxes: (np.ndarray, jax.Array)](centered: Boxes) -> Boxes:
    """Returns the (x0, y0, x1, y1) form of (cx, cy, width, height) boxes."""
    center, size = centered[..., :2], centered[..., 2:]
    return centered.__array_namespace__().concat([center - size / 2, center + size / 2], axis=-1)


def to_centred[Boxes: (np.ndarray, jax.Array)](corners: Boxes) -> Boxes:
    """Returns the (cx, cy, width, height) form of (x0, y0, x1, y1) boxes."""
    top_left, bottom_right = corners[..., :2], corners[..., 2:]
    return corners.__array_namespace__().concat([(top_left + bottom_right) / 2, bottom_right - top_left], axis=-1)


def swap_xy[Boxes: (np.ndarray, jax.Array)](boxes: Boxes) -> Boxes:
    """Returns the (y0, x0, y1, x1) form of (x0, y0, x1, y1) boxes, or the reverse."""
    return boxes[..., np.array([1, 0, 3, 2])]


def compute_area[Boxes: (np.ndarray, jax.Array)](corners: Boxes) -> Boxes:
    """Returns the areas of corner boxes, with shape (...). An inverted box has area 0."""
    size = (corners[..., 2:] - corners[..., :2]).clip(0)
    return size[..., 0] * size[..., 1]


def compute_giou(first: Float[Array, "*#batch 4"], second: Float[Array, "*#batch 4"]) -> Float[Array, " *batch"]:
    """Returns the generalized IoU (arXiv 1902.09630) of two arrays of corner boxes, which are broadcast together.

    It is the IoU minus the fraction of the smallest enclosing box that neither box covers, and lies in [-1, 1].
    """
    is_top_left = jnp.arange(4) < 2
    intersection = compute_area(jnp.where(is_top_left, jnp.maximum(first, second), jnp.minimum(first, second)))
    enclosure = compute_area(jnp.where(is_top_left, jnp.minimum(first, second), jnp.maximum(first, second)))
    union = compute_area(first) + compute_area(second) - intersection
    return intersection / union.clip(_MIN_AREA) - (enclosure - union) / enclosure.clip(_MIN_AREA)
