"""Scaled dot-product attention: the reference, cuDNN's fused kernel, and two savings on a CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from common.ops.dropout import apply_dropout
from common.ops.matmul import matmul
from common.runtime import Runtime

Queries = Float[Array, "batch queries heads depth"]
Keys = Float[Array, "batch keys heads depth"]
KeyLengths = Int[Array, " batch"]
"""How many of each example's keys are valid. The others are padding."""

AttentionMask = Bool[Array, "#batch #heads #queries #keys"]
"""True where a query may attend to a key, as in Flax. Leading axes may be omitted."""

CUDNN_HEAD_DEPTHS = range(8, 129, 8)


def compute_attention(
    query: Queries,
    key: Keys,
    value: Keys,
    runtime: Runtime,
    *,
    key_lengths: KeyLengths | None = None,
    mask: AttentionMask | None = None,
    causal: bool = False,
    dropout_key: Array | None = None,
    dropout_rate: float = 0.0,
) -> Queries:
    """Returns the sum of `value` under `compute_attention_weights`, after dropout if `dropout_key` is given.

    cuDNN handles `key_lengths` and `causal` without materializing the weights. A `mask` or dropout rules it out.
    """
    if runtime.cudnn and mask is None and dropout_key is None and query.shape[-1] in CUDNN_HEAD_DEPTHS:
        return _compute_cudnn_attention(query, key, value, runtime, key_lengths, causal)

    def compute_reference(query: Queries, key: Keys, value: Keys) -> Queries:
        weights = compute_attention_weights(query, key, runtime, key_lengths=key_lengths, mask=mask, causal=causal)
        return matmul(apply_dropout(weights, dropout_key, dropout_rate), value.swapaxes(1, 2), runtime).swapaxes(1, 2)

    if runtime.cpu and runtime.training:  # Recomputing the weights is as fast as reading them back from memory.
        return jax.checkpoint(compute_reference)(query, key, value)
    return compute_reference(query, key, value)


def compute_attention_weights(
    query: Queries,
    key: Keys,
    runtime: Runtime,
    *,
    key_lengths: KeyLengths | None = None,
    mask: AttentionMask | None = None,
    causal: bool = False,
) -> Float[Array, "batch heads queries keys"]:
    """Returns float32 softmax weights over the keys that `key_lengths`, `mask` and `causal` all allow.

    With `causal`, a query attends to no key with a higher index. A query with no allowed key gets finite weights.
    """
    query, key = (query * query.shape[-1] ** -0.5).swapaxes(1, 2), key.swapaxes(1, 2)
    key_indices, biases = jnp.arange(key.shape[2]), []
    if key_lengths is not None:
        padding_bias = make_attention_bias(key_indices < key_lengths[:, None, None, None])
        if runtime.cpu:
            query, key = _append_bias_channel(query, key, padding_bias)
        else:
            biases.append(padding_bias)
    if causal:
        biases.append(make_attention_bias(key_indices <= jnp.arange(query.shape[2])[:, None]))
    if mask is not None:
        biases.append(make_attention_bias(mask))
    return jax.nn.softmax(sum(biases, start=matmul(query, key.mT, runtime, output_dtype=jnp.float32)))


def make_attention_bias(mask: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the term to add to attention logits so that their softmax is zero wherever `mask` is false."""
    return jnp.where(mask, 0, -1e30)


def _append_bias_channel(query: Array, key: Array, bias: Float[Array, "batch 1 1 keys"]) -> tuple[Array, Array]:
    """Returns operands whose product includes `bias`, so that a CPU never broadcasts it to the size of the logits."""
    query = jnp.concatenate([query, jnp.ones_like(query[..., :1])], -1)
    return query, jnp.concatenate([key, jnp.broadcast_to(bias.mT, key[..., :1].shape)], -1)


def _compute_cudnn_attention(
    query: Queries, key: Keys, value: Keys, runtime: Runtime, key_lengths: KeyLengths | None, causal: bool
) -> Queries:
    query_count, key_count = query.shape[1], key.shape[1]
    if query_count % 2 or key_count % 2:  # The backward kernel requires even lengths, with or without a mask.
        query, key, value = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value))
    if key_count % 2 and key_lengths is None and not causal:  # The causal mask already hides a padding key.
        key_lengths = jnp.full(len(key), key_count, jnp.int32)

    def attend_shard(query: Queries, key: Keys, value: Keys, key_lengths: KeyLengths | None) -> Queries:
        return jax.nn.dot_product_attention(
            query, key, value, key_value_seq_lengths=key_lengths, is_causal=causal, implementation="cudnn"
        )

    # cuDNN's partitioner does not propagate the batch sharding to the keys, the values or the lengths.
    return runtime.map_shards(attend_shard)(query, key, value, key_lengths)[:, :query_count]
