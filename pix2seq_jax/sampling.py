"""Selects the next token, greedily or by top-p (nucleus) sampling."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from common.ops.top_p import compute_top_p_mask


def sample_token(
    logits: Float[Array, "batch tokens"], key: Array, top_p: float, temperature: float
) -> Int[Array, " batch"]:
    """Returns an index into each row of `logits`: the argmax if `top_p` or `temperature` is 0, and otherwise a sample.

    All rows use the same Gumbel noise, so an image's token does not depend on its index in the batch.
    """
    if top_p == 0 or temperature == 0:
        return logits.argmax(-1)
    logits /= temperature
    perturbed_logits = logits + jax.random.gumbel(key, logits.shape[-1:])
    if top_p < 1:
        perturbed_logits = jnp.where(compute_top_p_mask(logits, top_p), perturbed_logits, -jnp.inf)
    return perturbed_logits.argmax(-1)
