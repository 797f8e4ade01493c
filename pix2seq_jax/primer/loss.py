"""The pretraining objective: next-token cross-entropy, and two auxiliary losses that speed up convergence."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from common.method import LossTerms
from pix2seq_jax.primer.model import CLASS_TOKENS, PretrainingOutputs, SceneBatch
from pix2seq_jax.primer.scenes import LOCATIONS_PER_OBJECT
from pix2seq_jax.tokenizer import CLASS_SLOT, NOISE, TOKENS_PER_OBJECT

_ATTENTION_LOSS_WEIGHT = 0.3
_PROBE_LOSS_WEIGHT = 0.5


def compute_pretraining_losses(outputs: PretrainingOutputs, batch: SceneBatch) -> LossTerms:
    """Returns the token losses `slot0` to `slot4`, the attention loss `pointing`, and the box loss `probe`."""
    return _compute_token_losses(outputs.logits, batch) | {
        "pointing": _ATTENTION_LOSS_WEIGHT * _compute_attention_loss(outputs.attention_weights, batch),
        "probe": _PROBE_LOSS_WEIGHT * _compute_probe_loss(outputs.probe_logits, batch),
    }


def _compute_token_losses(logits: Float[Array, "batch length vocabulary"], batch: SceneBatch) -> LossTerms:
    """Returns the weighted mean cross-entropy, split into one term for each of an object's five tokens."""
    object_shape = (len(logits), -1, TOKENS_PER_OBJECT)
    weights = batch["weights"].reshape(object_shape)
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).reshape(object_shape)

    # A class token has a soft target: the object's class probabilities, and the remaining probability on NOISE.
    log_probabilities = jax.nn.log_softmax(logits[:, CLASS_SLOT::TOKENS_PER_OBJECT])
    class_term = (batch["class_targets"] * log_probabilities[..., CLASS_TOKENS]).sum(-1)
    noise_term = (1 - batch["class_targets"].sum(-1)) * log_probabilities[..., NOISE]
    losses = weights * cross_entropy.at[..., CLASS_SLOT].set(-class_term - noise_term)
    return {f"slot{slot}": losses[..., slot].sum() / weights.sum() for slot in range(TOKENS_PER_OBJECT)}


def _compute_attention_loss(attention_weights: Float[Array, "batch length locations"], batch: SceneBatch) -> Array:
    """Returns the mean negative log of the attention that each token pays to the locations of its own object."""
    object_indices = jnp.arange(attention_weights.shape[1])[:, None] // TOKENS_PER_OBJECT
    is_own_location = batch["sequence_indices"][:, None] == object_indices
    return -jnp.log((attention_weights * is_own_location).sum(-1) + 1e-4).mean(where=is_own_location.any(-1))


def _compute_probe_loss(probe_logits: Float[Array, "batch locations 4 bins"], batch: SceneBatch) -> Array:
    """Returns the probe's cross-entropy at each object's nearest location.

    It trains the bridge to convert a location's center and box offsets to the decoder's coordinate encoding.
    """
    nearest = slice(None, None, LOCATIONS_PER_OBJECT)
    losses = optax.softmax_cross_entropy_with_integer_labels(probe_logits[:, nearest], batch["corner_bins"][:, nearest])
    return jnp.mean(losses, where=batch["sequence_indices"][:, nearest, None] >= 0)
