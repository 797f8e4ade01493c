"""Sinusoidal position encodings."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float


def compute_detr_encoding(
    is_valid: Bool[Array, "batch rows columns"], width: int
) -> Float[Array, "batch rows columns width"]:
    """Returns DETR's encoding of each location's position in its unpadded image, which `is_valid` marks.

    The channels hold y, then x, each with sines and cosines interleaved.
    """
    frequencies = 10000 ** (-np.arange(width // 4, dtype=np.float32) / (width // 4))
    encodings = []
    for axis in (1, 2):
        position = jnp.cumsum(is_valid, axis, jnp.float32) / (is_valid.sum(axis, jnp.float32, keepdims=True) + 1e-6)
        angles = 2 * np.pi * position[..., None] * frequencies
        encodings.append(jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(*is_valid.shape, -1))
    return jnp.concatenate(encodings, -1)


def compute_pix2seq_encoding(rows: int, columns: int, width: int) -> Float[np.ndarray, "rows*columns width"]:
    """Returns Pix2Seq's encoding of each location's position in the padded image: sin y, cos y, sin x, cos x."""
    frequencies = 10000 ** (-np.arange(width // 4) / (width // 4))
    y, x = np.meshgrid(np.linspace(0, 2 * np.pi, rows), np.linspace(0, 2 * np.pi, columns), indexing="ij")
    blocks = [function(position.reshape(-1, 1) * frequencies) for position in (y, x) for function in (np.sin, np.cos)]
    return np.concatenate(blocks, -1).astype(np.float32)


def compute_sinusoidal_encoding(
    values: Float[Array, "*shape"] | np.ndarray, min_frequency: float, max_frequency: float, width: int
) -> Float[Array, "*shape width"]:
    """Returns the sines, then the cosines, of `values` at geometrically spaced frequencies, in cycles per unit."""
    angles = 2 * np.pi * values[..., None] * np.geomspace(min_frequency, max_frequency, width // 2, dtype=np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
