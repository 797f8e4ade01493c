"""DETR's encoder: a backbone, then post-norm layers that each add the position encoding. Pix2Seq can use it too."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from common.images.preprocessing import make_padding_mask
from common.nn.attention import Attention, Tokens
from common.nn.backbones.base import Images, Sizes, downsample_sizes
from common.nn.backbones.registry import apply_backbone
from common.nn.layers import Dropout, FeedForward, apply_torch_dense, make_uniform_initializer
from common.nn.positions import compute_detr_encoding
from common.runtime import Runtime
from common.spec import Architecture, BackboneConfig, TransformerConfig


class EncoderOutput(NamedTuple):
    """Each image's tokens in row-major order, followed by its padding.

    The padding comes last because a length is the only mask that fused attention kernels take cheaply.
    """

    tokens: Tokens
    positions: Float[Array, "#batch length width"]  # Each token's position encoding.
    grid: Int[Array, "batch 2"]  # The rows and columns of each image's feature map.
    lengths: Int[Array, " batch"] | None  # Each image's token count. None if there is no padding.


def compute_grid(backbone: BackboneConfig, sizes: Sizes, padded_size: tuple[int, ...]) -> Int[Array, "batch 2"]:
    """Returns the rows and columns of each image's features. A padding example gets one, so its softmax is finite."""
    if not backbone.convolves_padding:
        return downsample_sizes(sizes, backbone.stride).clip(1)
    padded = jnp.array(padded_size)  # The pixel mask is resampled as by PyTorch's nearest neighbor.
    return (-(-sizes * downsample_sizes(padded, backbone.stride) // padded)).clip(1)


def make_layer_norm(name: str) -> nn.LayerNorm:
    """Returns a layer norm with PyTorch's epsilon."""
    return nn.LayerNorm(epsilon=1e-5, name=name)


def make_attention(config: TransformerConfig, architecture: Architecture, runtime: Runtime, name: str) -> Attention:
    """Returns an attention layer that is initialized as in the official DETR."""
    # PyTorch samples query, key and value as one Xavier matrix, three times as tall, and the output as a square one.
    qkv_init, output_init = (
        make_uniform_initializer((6 / (4 * config.width)) ** 0.5),
        make_uniform_initializer((6 / (2 * config.width)) ** 0.5),
    )
    return Attention(config, runtime, qkv_init, output_init, architecture.attention_dropout, name=name)


def make_feed_forward(config: TransformerConfig, architecture: Architecture, runtime: Runtime) -> FeedForward:
    """Returns the feed-forward network "mlp" of a DETR layer."""
    return FeedForward(config.hidden, nn.relu, architecture.dropout, runtime, has_torch_biases=True, name="mlp")


class EncoderLayer(nn.Module):
    """Self-attention and a feed-forward network. The queries and keys get the position encoding; the values do not."""

    architecture: Architecture
    runtime: Runtime

    @nn.compact
    def __call__(self, x: Tokens, positions: Tokens, lengths: Int[Array, " batch"]) -> Tokens:
        architecture, config, runtime = self.architecture, self.architecture.encoder, self.runtime
        dropout, x_with_position = Dropout(architecture.dropout, runtime), x + positions
        self_attention = make_attention(config, architecture, runtime, "self_attention")
        x = make_layer_norm("self_norm")(x + dropout(self_attention(x_with_position, x_with_position, x, lengths)))
        x = make_layer_norm("mlp_norm")(x + dropout(make_feed_forward(config, architecture, runtime)(x)))
        return runtime.shard_batch(x)


class DetrEncoder(nn.Module):
    """The backbone, a projection to the encoder's width, and the encoder layers."""

    architecture: Architecture
    runtime: Runtime = Runtime()

    @nn.compact
    def __call__(self, images: Images, sizes: Sizes) -> EncoderOutput:
        backbone, config = self.architecture.backbone, self.architecture.encoder
        features = apply_backbone(backbone, self.runtime, images, sizes, include_padding=backbone.convolves_padding)
        features = apply_torch_dense(features, config.width, self.runtime, "projection").astype(jnp.float32)

        grid = compute_grid(backbone, sizes, images.shape[1:3])
        positions = compute_detr_encoding(make_padding_mask(grid, *features.shape[1:3]), config.width)
        x, positions, lengths = _pack_tokens(features, grid), _pack_tokens(positions, grid), grid.prod(-1)
        for index in range(config.layers):
            layer = self.runtime.wrap_remat(EncoderLayer)(self.architecture, self.runtime, name=f"layer{index}")
            x = layer(x, positions, lengths)
        return EncoderOutput(x, positions, grid, lengths)


def _pack_tokens(features: Float[Array, "batch rows columns width"], grid: Int[Array, "batch 2"]) -> Tokens:
    """Returns `features` as sequences that start with the locations inside each image's `grid`."""
    batch_size, rows, columns, width = features.shape
    row, column = jnp.divmod(jnp.arange(rows * columns), grid[:, 1:])
    indices = (row.clip(max=rows - 1) * columns + column)[..., None]
    tokens = features.reshape(batch_size, rows * columns, width)
    return jnp.take_along_axis(tokens, indices, 1, mode="promise_in_bounds")
