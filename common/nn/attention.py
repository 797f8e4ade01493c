"""Multi-head attention."""

import flax.linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from common.nn.layers import Dropout, make_dense
from common.ops.attention import AttentionMask, KeyLengths, compute_attention, compute_attention_weights
from common.runtime import Runtime
from common.spec import TransformerConfig

Tokens = Float[Array, "batch length width"]


class Attention(nn.Module):
    """Multi-head attention. If the collection "attention" is mutable, it sows its "weights", averaged over heads."""

    config: TransformerConfig
    runtime: Runtime
    qkv_init: Initializer = nn.initializers.xavier_uniform()
    output_init: Initializer = nn.initializers.xavier_uniform()
    dropout: float = 0.0  # The dropout rate of the attention weights.

    def setup(self) -> None:
        head_shape = (self.config.heads, self.config.width // self.config.heads)
        self.query, self.key, self.value = (make_dense(head_shape, self.runtime, self.qkv_init) for _ in range(3))
        self.output = make_dense(self.config.width, self.runtime, self.output_init, axis_count=2)
        self.drop = Dropout(self.dropout, self.runtime)

    def __call__(
        self,
        queries: Float[Array, "batch queries width"],
        keys: Float[Array, "batch keys key_width"],
        values: Float[Array, "batch keys value_width"],
        key_lengths: KeyLengths | None = None,
        *,
        mask: AttentionMask | None = None,
        causal: bool = False,
    ) -> Float[Array, "batch queries width"]:
        """Returns each query's attention to the keys that `key_lengths`, `mask` and `causal` all allow.

        `mask` is true where a query may attend to a key, and broadcasts to (batch, heads, queries, keys). Prefer
        `key_lengths` and `causal` where they suffice, since fused kernels take only those.
        """
        query, key, value = self.query(queries), self.key(keys), self.value(values)
        if self.is_mutable_collection("attention") and not self.is_initializing():
            weights = compute_attention_weights(
                query, key, self.runtime, key_lengths=key_lengths, mask=mask, causal=causal
            )
            self.sow("attention", "weights", weights.mean(1))
        context = compute_attention(
            query,
            key,
            value,
            self.runtime,
            key_lengths=key_lengths,
            mask=mask,
            causal=causal,
            dropout_key=self.drop.make_key(),
            dropout_rate=self.dropout,
        )
        return self.output(context)
