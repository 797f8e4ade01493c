"""The pre-norm transformer encoder of Pix2Seq and of the Vision Transformer (arXiv 2010.11929)."""

import dataclasses
import functools

import cv2
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from common.nn.attention import Attention, Tokens
from common.nn.layers import DropPath, FeedForward, make_uniform_initializer
from common.nn.positions import compute_pix2seq_encoding
from common.runtime import Runtime
from common.spec import Architecture, DropoutRate, PositiveInt, TransformerConfig


@dataclasses.dataclass(frozen=True)
class PreNormArchitecture(Architecture):
    """The defaults are the official Pix2Seq's. An ImageNet ViT's weights set `encoder_epsilon` and `learned_grid`."""

    drop_path: DropoutRate = 0.1  # The stochastic depth rate of every residual branch.
    patch_size: PositiveInt = 16  # The side of a ViT's patches in pixels.
    encoder_epsilon: float = 1e-6  # The epsilon of the encoder's layer norms.
    # The side of a learned grid of position embeddings, which comes with a class token. 0 is the sinusoidal encoding.
    learned_grid: int = 0


def make_attention(config: TransformerConfig, architecture: Architecture, runtime: Runtime, name: str) -> Attention:
    """Returns an attention layer that is initialized as in the official Pix2Seq."""
    # Keras treats the first axis of a 3-D kernel as a receptive field, which narrows the Xavier range.
    depth = config.width // config.heads
    qkv_init = make_uniform_initializer((6 / (config.width * (config.heads + depth))) ** 0.5)
    output_init = make_uniform_initializer((6 / (config.heads * (depth + config.width))) ** 0.5)
    return Attention(config, runtime, qkv_init, output_init, architecture.attention_dropout, name=name)


def make_feed_forward(hidden_width: int, architecture: Architecture, runtime: Runtime) -> FeedForward:
    """Returns the feed-forward network "mlp" of a pre-norm layer."""
    gelu = functools.partial(nn.gelu, approximate=False)
    return FeedForward(hidden_width, gelu, architecture.dropout, runtime, name="mlp")


def make_drop_path(architecture: PreNormArchitecture, runtime: Runtime) -> DropPath:
    """Returns the stochastic depth of a compact module, under the name that the masks of stored runs derive from."""
    return DropPath(architecture.drop_path, runtime, name="Dropout_0")


class EncoderLayer(nn.Module):
    """Self-attention and a feed-forward network, each after a layer norm."""

    architecture: PreNormArchitecture
    runtime: Runtime

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        architecture, config, runtime = self.architecture, self.architecture.encoder, self.runtime
        drop_path = make_drop_path(architecture, runtime)
        y = nn.LayerNorm(architecture.encoder_epsilon, name="self_norm")(x)
        x += drop_path(make_attention(config, architecture, runtime, "self_attention")(y, y, y))
        y = nn.LayerNorm(architecture.encoder_epsilon, name="mlp_norm")(x)
        x += drop_path(make_feed_forward(config.hidden, architecture, runtime)(y))
        return runtime.shard_batch(x)


class Transformer(nn.Module):
    """Adds positions to a feature map, once, and encodes it."""

    architecture: PreNormArchitecture
    runtime: Runtime = Runtime()

    @nn.compact
    def __call__(self, features: Float[Array, "batch rows columns width"]) -> Tokens:
        """Returns a token for each location, in row-major order and without the class token."""
        architecture = self.architecture
        batch_size, rows, columns, width = features.shape
        x = features.reshape(batch_size, rows * columns, width).astype(jnp.float32)
        if side := architecture.learned_grid:
            initializer = nn.initializers.truncated_normal(0.02)
            embeddings = self.param("positions", initializer, (1 + side * side, width))
            class_token = self.param("class_token", initializer, (width,)) + embeddings[0]
            x += _resize_bicubic(embeddings[1:].reshape(side, side, width), rows, columns).reshape(-1, width)
            x = jnp.concatenate([jnp.broadcast_to(class_token, (batch_size, 1, width)), x], 1)
        else:
            x = nn.LayerNorm(architecture.encoder_epsilon, name="input_norm")(x)
            x += compute_pix2seq_encoding(rows, columns, width)
        for index in range(architecture.encoder.layers):
            x = self.runtime.wrap_remat(EncoderLayer)(architecture, self.runtime, name=f"layer{index}")(x)
        return nn.LayerNorm(architecture.encoder_epsilon, name="output_norm")(x)[:, -rows * columns :]


def _resize_bicubic(
    grid: Float[Array, "side side width"], rows: int, columns: int
) -> Float[Array, "rows columns width"]:
    """Returns `grid` resized as by PyTorch. OpenCV has the same cubic kernel; `jax.image.resize` has another."""
    identity = np.eye(len(grid), dtype=np.float32)
    matrices = (cv2.resize(identity, (len(grid), size), interpolation=cv2.INTER_CUBIC) for size in (rows, columns))
    return jnp.einsum("ry,cx,yxw->rcw", *matrices, grid)
