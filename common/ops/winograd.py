"""A 3x3 convolution with half the multiplications: Winograd's F(4, 3) along the rows (arXiv 1509.09308).

Four output rows need six 1x3 convolutions instead of twelve. Transforming the columns too would save more products,
but costs as much again in memory traffic, and ten times the rounding error.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
KERNEL_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OUTPUT_TRANSFORM = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def _apply_transform(matrix: Sequence[Sequence[float]], arrays: Sequence[Array]) -> list[Array]:
    """Returns `matrix @ arrays` as elementwise operations, which XLA fuses with the adjacent ones."""
    terms = ([factor * array for factor, array in zip(row, arrays, strict=True) if factor] for row in matrix)
    return [functools.reduce(jnp.add, row) for row in terms]


@jax.jit  # Traced once for all layers of a shape.
@jax.checkpoint
def convolve_3x3(
    x: Float[Array, "batch rows columns inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "batch rows columns outputs"]:
    """Returns the convolution of `x` at stride 1, with one row and column of zero padding on each side."""
    batch_size, rows, columns, _ = x.shape
    rounded_rows = rows + -rows % 4
    padded = jnp.pad(x, ((0, 0), (1, rounded_rows - rows + 1), (0, 0), (0, 0)))
    tile_rows = [jax.lax.slice_in_dim(padded, start, start + rounded_rows - 3, 4, axis=1) for start in range(6)]
    inputs, kernels = _apply_transform(INPUT_TRANSFORM, tile_rows), _apply_transform(KERNEL_TRANSFORM, list(kernel))
    products = [
        jax.lax.conv_general_dilated(row, weights[None], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        for row, weights in zip(inputs, kernels, strict=True)
    ]
    outputs = _apply_transform(OUTPUT_TRANSFORM, products)
    return jnp.stack(outputs, 2).reshape(batch_size, rounded_rows, columns, -1)[:, :rows]
