"""Dropout with a hashed mask, which on a CPU costs less than a tenth of `nn.Dropout`'s with the default Threefry keys.

Every platform uses it, so that a run draws the same masks wherever it is resumed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

_GOLDEN_RATIO = 0x9E3779B9  # As a fraction of 2**32.
_HASH_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))  # The shifts and multipliers of Chris Wellons's lowbias32.


def make_keep_mask(key: Array, shape: tuple[int, ...], rate: float) -> Bool[Array, "..."]:
    """Returns a mask distributed as `jax.random.bernoulli(key, 1 - rate, shape)`, by hashing each element's index."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    bits = index * np.uint32(_GOLDEN_RATIO) + jax.random.bits(key, dtype=jnp.uint32)
    for shift, multiplier in _HASH_ROUNDS:
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits >= np.uint32(rate * 2**32)


def apply_dropout(
    x: Float[Array, "*shape"], key: Array | None, rate: float, mask_shape: tuple[int, ...] | None = None
) -> Float[Array, "*shape"]:
    """Returns `x` after inverted dropout, or unchanged if `key` is None. `mask_shape` broadcasts to that of `x`."""
    if key is None:
        return x
    return jnp.where(make_keep_mask(key, mask_shape or x.shape, rate), x / (1 - rate), 0)
