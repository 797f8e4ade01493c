"""DETR (arXiv 2005.12872): learned object queries decode a set of boxes from an encoded image."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from common.nn.attention import Tokens
from common.nn.backbones.base import Images, Sizes
from common.nn.detr_encoder import DetrEncoder, EncoderOutput, make_attention, make_feed_forward, make_layer_norm
from common.nn.layers import Dropout, apply_torch_dense
from common.runtime import Runtime
from common.spec import Architecture, Backbone, BackboneConfig, DropoutRate, PositiveInt


@dataclasses.dataclass(frozen=True)
class DetrArchitecture(Architecture):
    """The defaults are the published DETR-R50."""

    backbone: BackboneConfig = dataclasses.field(default_factory=lambda: Backbone(norm="frozen", frozen_stages=1))
    attention_dropout: DropoutRate = 0.1  # The dropout rate of attention weights.
    queries: PositiveInt = 100  # Object queries. Training raises it if an image has more objects.
    class_slots: PositiveInt = 91  # Outputs of the class head, besides its last, "no object". The dataset sets it.

    def __post_init__(self) -> None:
        if self.encoder.width != self.decoder.width:
            raise ValueError(f"encoder.width {self.encoder.width} must equal decoder.width {self.decoder.width}")


class Predictions(NamedTuple):
    """The predictions after every decoder layer. Inference uses the last; the others feed auxiliary losses."""

    logits: Float[Array, "layers batch queries classes+1"]
    boxes: Float[Array, "layers batch queries 4"]  # Center x, center y, width and height, normalized by the image size.


class DecoderLayer(nn.Module):
    """Self-attention among the queries, cross-attention to the image, and a feed-forward network."""

    architecture: DetrArchitecture
    runtime: Runtime

    @nn.compact
    def __call__(self, x: Tokens, queries: Float[Array, "queries width"], memory: EncoderOutput) -> Tokens:
        architecture, config, runtime = self.architecture, self.architecture.decoder, self.runtime
        self_attention = make_attention(config, architecture, runtime, "self_attention")
        cross_attention = make_attention(config, architecture, runtime, "cross_attention")
        dropout, x_with_position = Dropout(architecture.dropout, runtime), x + queries

        x = make_layer_norm("self_norm")(x + dropout(self_attention(x_with_position, x_with_position, x)))
        y = cross_attention(x + queries, memory.tokens + memory.positions, memory.tokens, memory.lengths)
        x = make_layer_norm("cross_norm")(x + dropout(y))
        x = make_layer_norm("mlp_norm")(x + dropout(make_feed_forward(config, architecture, runtime)(x)))
        return runtime.shard_batch(x)


class Decoder(nn.Module):
    """The object queries and the decoder layers. It returns the output of every layer."""

    architecture: DetrArchitecture
    runtime: Runtime

    @nn.compact
    def __call__(self, memory: EncoderOutput) -> Float[Array, "layers batch queries width"]:
        config = self.architecture.decoder
        queries = self.param("queries", nn.initializers.normal(1.0), (self.architecture.queries, config.width))
        x, outputs = jnp.zeros((memory.tokens.shape[0], *queries.shape)), []
        for index in range(config.layers):
            layer = self.runtime.wrap_remat(DecoderLayer)(self.architecture, self.runtime, name=f"layer{index}")
            x = layer(x, queries, memory)
            outputs.append(x)
        # The shared norm feeds only the heads: each layer receives the previous one's unnormalized output.
        return make_layer_norm("output_norm")(jnp.stack(outputs))


class Detr(nn.Module):
    """The encoder, the decoder, and the class and box heads."""

    architecture: DetrArchitecture = DetrArchitecture()
    runtime: Runtime = Runtime()

    @nn.compact
    def __call__(self, images: Images, sizes: Sizes, targets: Mapping[str, Array] | None = None) -> Predictions:
        """Returns the predictions for normalized `images`, which are zero outside `sizes`. `targets` is unused."""
        memory = DetrEncoder(self.architecture, self.runtime, name="encoder")(images, sizes)
        x = Decoder(self.architecture, self.runtime, name="decoder")(memory)
        float32_runtime = dataclasses.replace(self.runtime, dtype=jnp.float32)
        logits = apply_torch_dense(x, self.architecture.class_slots + 1, float32_runtime, "class_head")
        for index in range(2):
            x = nn.relu(apply_torch_dense(x, x.shape[-1], float32_runtime, f"box_head{index}"))
        return Predictions(logits, nn.sigmoid(apply_torch_dense(x, 4, float32_runtime, "box_head2")))
