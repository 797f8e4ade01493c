"""The top-p (nucleus) mask of arXiv 1904.09751, by the rule of the official Pix2Seq code.

The mask keeps the most probable tokens whose probabilities sum to at most `top_p`, and always the most probable token.
Tokens of equal probability are kept or dropped together.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_PROBABILITY_BITS = 30  # A float32 in 0..1 has its two highest bits clear.
_BITS_PER_ROUND = 3


def compute_reference_top_p_mask(logits: Float[Array, "*batch tokens"], top_p: float) -> Bool[Array, "*batch tokens"]:
    """Returns the top-p mask, computed by sorting. `compute_top_p_mask` is tested against it."""
    sorted_logits = jnp.sort(logits, descending=True)
    kept_count = (jax.nn.softmax(sorted_logits).cumsum(-1) <= top_p).sum(-1, keepdims=True).clip(1)
    return logits >= jnp.take_along_axis(sorted_logits, kept_count - 1, -1)


def compute_top_p_mask(logits: Float[Array, "*batch tokens"], top_p: float) -> Bool[Array, "*batch tokens"]:
    """Returns the top-p mask of float32 `logits`, at a tenth of the cost of a sort.

    A radix search finds the threshold: the probability at which the cumulative sum exceeds `top_p`. It compares bit
    patterns, since non-negative floats are ordered like the integers with the same bits.
    """
    probabilities = jax.nn.softmax(logits)
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)
    threshold = jnp.zeros((*logits.shape[:-1], 1), jnp.int32)
    for shift in reversed(range(0, _PROBABILITY_BITS, _BITS_PER_ROUND)):
        candidates = threshold + (jnp.arange(1, 2**_BITS_PER_ROUND) << shift)
        mass = jnp.where(bits[..., None, :] >= candidates[..., None], probabilities[..., None, :], 0).sum(-1)
        threshold += (mass > top_p).sum(-1, keepdims=True) << shift
    mass_above = probabilities.sum(-1, keepdims=True, where=bits > threshold)
    # Tokens at the threshold are kept if the first of them fits in `top_p`, or if no token is more probable.
    return (bits > threshold) | ((bits == threshold) & ((mass_above + probabilities <= top_p) | (mass_above == 0)))
