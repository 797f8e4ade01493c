"""The causal decoder: over complete sequences for training, and token by token with a cache for inference."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from common.nn.attention import Tokens
from common.nn.detr_encoder import EncoderOutput
from common.nn.layers import DropPath
from common.nn.pre_norm import make_attention, make_feed_forward
from common.ops.attention import make_attention_bias
from common.ops.matmul import get_precision, matmul, project
from common.runtime import Runtime
from pix2seq_jax.architecture import Pix2SeqArchitecture

HiddenState = Float[Array, "batch width"]
"""One token of each sequence."""

Heads = Float[Array, "batch heads depth"]


def _compute_prefix_softmax(
    logits: Float[Array, "*rows keys"], key_lengths: Int[Array, "..."] | None
) -> Float[Array, "*rows keys"]:
    """Returns the softmax over the first `key_lengths` logits of each row, or over all if that is None."""
    if key_lengths is not None:
        logits += make_attention_bias(jnp.arange(logits.shape[-1]) < key_lengths)
    return jax.nn.softmax(logits)


class KVCache(NamedTuple):
    """One self-attention layer's keys and values. With separate batch and head axes, XLA copies them at each step."""

    keys: Float[Array, "batch*heads capacity depth"]
    values: Float[Array, "batch*heads capacity depth"]

    def update(self, position: Int[Array, ""], key: Heads, value: Heads) -> "KVCache":
        """Returns the cache with `key` and `value` at `position`."""

        def insert_entry(cached: Array, entry: Heads) -> Array:
            entry = entry.reshape(cached.shape[0], -1).astype(cached.dtype)
            return jax.lax.dynamic_update_index_in_dim(cached, entry, position, 1)

        return KVCache(insert_entry(self.keys, key), insert_entry(self.values, value))

    def resize(self, capacity: int) -> "KVCache":
        """Returns the cache, zero-padded to `capacity` positions."""
        return KVCache(*(jnp.pad(x, ((0, 0), (0, capacity - x.shape[1]), (0, 0))) for x in self))

    def attend(self, query: Heads, key_length: Int[Array, ""], runtime: Runtime) -> Heads:
        """Returns one token's attention to the first `key_length` positions."""
        depth, dtype, precision = query.shape[-1], self.keys.dtype, get_precision(self.keys.dtype, runtime)
        scaled = (query * depth**-0.5).reshape(-1, depth).astype(dtype)
        logits = jnp.einsum("nd,ntd->nt", scaled, self.keys, precision=precision, preferred_element_type=jnp.float32)
        weights = _compute_prefix_softmax(logits, key_length).astype(dtype)
        return jnp.einsum("nt,ntd->nd", weights, self.values, precision=precision).reshape(query.shape)


class CrossAttentionCache(NamedTuple):
    """What one layer needs for a single token's cross-attention to the encoded image.

    Reading separate keys and values for each layer would take much of a step. So the key projection is applied to the
    query, and the value projection after the weighted sum, and all layers read the same tokens. The softmax cancels
    the key bias.
    """

    tokens: Float[Array, "batch length width"]
    transposed_tokens: Float[Array, "batch width length"]
    lengths: Int[Array, " batch"] | None
    key_kernel: Float[Array, "heads depth width"]
    value_kernel: Float[Array, "heads width depth"]
    value_bias: Float[Array, "heads depth"]

    def attend(self, query: Heads, runtime: Runtime) -> Heads:
        """Returns one token's attention to the first `lengths` encoder tokens."""

        def project_heads(x: Array, kernel: Array) -> Array:
            return matmul(x.swapaxes(0, 1), kernel, runtime).swapaxes(0, 1)

        projected_query = project_heads(query * query.shape[-1] ** -0.5, self.key_kernel)
        logits = matmul(projected_query, self.transposed_tokens, runtime, output_dtype=jnp.float32)
        weights = _compute_prefix_softmax(logits, None if self.lengths is None else self.lengths[:, None, None])
        context = matmul(weights, self.tokens, runtime)
        return project_heads(context, self.value_kernel) + self.value_bias


class OutputProjection(NamedTuple):
    """The output layer's parameters for a subset of the vocabulary."""

    kernel: Float[Array, "width tokens"]
    bias: Float[Array, " tokens"]


class DecoderLayer(nn.Module):
    """Causal self-attention, cross-attention to the image, and a feed-forward network, each after a layer norm."""

    architecture: Pix2SeqArchitecture
    runtime: Runtime

    def setup(self) -> None:
        architecture, config, runtime = self.architecture, self.architecture.decoder, self.runtime
        self.self_norm, self.cross_norm, self.mlp_norm = nn.LayerNorm(), nn.LayerNorm(), nn.LayerNorm()
        self.self_attention = make_attention(config, architecture, runtime, "self_attention")
        self.cross_attention = make_attention(config, architecture, runtime, "cross_attention")
        self.mlp = make_feed_forward(config.hidden, architecture, runtime)
        self.drop = DropPath(architecture.drop_path, runtime)

    def __call__(self, x: Float[Array, "batch*sequences length width"], memory: EncoderOutput) -> Tokens:
        """Returns the layer's output for complete sequences. Those of one image are adjacent in `x`."""

        def attend_to_memory(y: Tokens) -> Tokens:
            queries = y.reshape(memory.tokens.shape[0], -1, y.shape[-1])
            return self.cross_attention(queries, memory.tokens, memory.tokens, memory.lengths).reshape(y.shape)

        return self._apply_sublayers(x, lambda y: self.self_attention(y, y, y, causal=True), attend_to_memory)

    def precompute_cross_attention(self, memory: EncoderOutput) -> CrossAttentionCache:
        key, value = (self.cross_attention.variables["params"][name] for name in ("key", "value"))
        tokens = memory.tokens.astype(self.runtime.dtype)
        kernels = key["kernel"].transpose(1, 2, 0), value["kernel"].swapaxes(0, 1)
        return CrossAttentionCache(tokens, tokens.mT, memory.lengths, *kernels, value["bias"])

    def decode_step(
        self, x: HiddenState, position: Int[Array, ""], kv_cache: KVCache, cross_cache: CrossAttentionCache
    ) -> tuple[HiddenState, KVCache]:
        """Returns the layer's output for the token at `position`, and `kv_cache` with that token's key and value."""

        def attend_to_self(y: HiddenState) -> HiddenState:
            nonlocal kv_cache
            kv_cache = kv_cache.update(position, self.self_attention.key(y), self.self_attention.value(y))
            return self.self_attention.output(kv_cache.attend(self.self_attention.query(y), position + 1, self.runtime))

        def attend_to_memory(y: HiddenState) -> HiddenState:
            return self.cross_attention.output(cross_cache.attend(self.cross_attention.query(y), self.runtime))

        x = self._apply_sublayers(x, attend_to_self, attend_to_memory)
        return x, kv_cache

    def _apply_sublayers(
        self, x: Array, attend_to_self: Callable[[Array], Array], attend_to_memory: Callable[[Array], Array]
    ) -> Array:
        x += self.drop(attend_to_self(self.self_norm(x)))
        x += self.drop(attend_to_memory(self.cross_norm(x)))
        x += self.drop(self.mlp(self.mlp_norm(x)))
        return self.runtime.shard_batch(x)


class Decoder(nn.Module):
    """The token and position embeddings, the decoder layers, and an output layer tied to the token embedding."""

    architecture: Pix2SeqArchitecture
    runtime: Runtime

    def setup(self) -> None:
        architecture, config = self.architecture, self.architecture.decoder
        initializer, vocabulary_size = nn.initializers.truncated_normal(0.02), architecture.tokenizer.size
        self.embedding = self.param("embedding", initializer, (vocabulary_size, config.width))
        self.positions = self.param("positions", initializer, (architecture.positions, config.width))
        self.output_bias = self.param("output_bias", initializer, (vocabulary_size,))
        layer_class = self.runtime.wrap_remat(DecoderLayer)
        self.layers = [layer_class(architecture, self.runtime, name=f"layer{index}") for index in range(config.layers)]
        self.output_norm = nn.LayerNorm()

    def __call__(
        self, tokens: Int[Array, "batch sequences length"], memory: EncoderOutput
    ) -> Float[Array, "batch sequences length vocabulary"]:
        """Returns the logits of the token that follows each of `tokens`."""
        length = tokens.shape[-1]
        x = jnp.asarray(self.embedding)[tokens.reshape(-1, length)] + self.positions[:length]
        for layer in self.layers:
            x = layer(x, memory)
        return self.compute_logits(x, self.get_output_projection()).reshape(*tokens.shape, -1)

    def get_output_projection(self, tokens: slice | Int[np.ndarray, " tokens"] = slice(None)) -> OutputProjection:
        """Returns the output layer for `tokens`. Call it outside a loop, or XLA transposes in every iteration."""
        return OutputProjection(self.embedding[tokens].T, self.output_bias[tokens])

    def compute_logits(
        self, x: Float[Array, "*batch width"], projection: OutputProjection
    ) -> Float[Array, "*batch tokens"]:
        """Returns the float32 logits of the tokens in `projection`, from the last layer's output `x`."""
        return project(self.output_norm(x), projection.kernel, self.runtime, output_dtype=jnp.float32) + projection.bias

    def precompute_cross_attention(self, memory: EncoderOutput) -> list[CrossAttentionCache]:
        """Returns each layer's cross-attention inputs, which are the same at every decoding step."""
        return [layer.precompute_cross_attention(memory) for layer in self.layers]

    def decode_step(
        self,
        token: Int[Array, " batch"],
        position: Int[Array, ""],
        kv_caches: list[KVCache],
        cross_caches: list[CrossAttentionCache],
    ) -> tuple[HiddenState, list[KVCache]]:
        """Returns the last layer's output for `token` at `position`, and `kv_caches` updated with that token."""
        x, updated_caches = jnp.asarray(self.embedding)[token] + jnp.asarray(self.positions)[position], []
        for layer, kv_cache, cross_cache in zip(self.layers, kv_caches, cross_caches, strict=True):
            x, kv_cache = layer.decode_step(x, position, kv_cache, cross_cache)
            updated_caches.append(kv_cache)
        return x, updated_caches
