"""Pix2Seq (arXiv 2109.10852): a causal decoder generates an image's objects as a sequence of tokens."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from common.nn.attention import Tokens
from common.nn.backbones.base import Images, Sizes
from common.nn.backbones.registry import apply_backbone
from common.nn.backbones.vit import PatchEmbedding
from common.nn.detr_encoder import DetrEncoder, EncoderOutput
from common.nn.layers import Dropout, make_dense
from common.nn.positions import compute_pix2seq_encoding, compute_sinusoidal_encoding
from common.nn.pre_norm import Transformer, make_drop_path, make_feed_forward
from common.runtime import Runtime
from pix2seq_jax.architecture import Pix2SeqArchitecture
from pix2seq_jax.decoder import Decoder
from pix2seq_jax.dense_head import DENSE_CHANNELS, DenseOutputs


class Outputs(NamedTuple):
    """The result of a teacher-forced forward pass."""

    logits: Float[Array, "batch sequences length vocabulary"]
    dense_outputs: DenseOutputs | None  # The input of the dense loss. Only DETR's encoder has it.


class SquareEncoder(nn.Module):
    """The official encoder: a backbone or patches, then a transformer over the square image and its padding."""

    architecture: Pix2SeqArchitecture
    runtime: Runtime = Runtime()

    @nn.compact
    def __call__(self, images: Images, sizes: Sizes) -> EncoderOutput:
        architecture, runtime = self.architecture, self.runtime
        if architecture.encoder_kind == "vit":
            x = PatchEmbedding(architecture.patch_size, architecture.encoder.width, runtime, name="patches")(images)
        else:
            x = apply_backbone(architecture.backbone, runtime, images, sizes, include_padding=True)
            x = Dropout(architecture.dropout, runtime)(x)
            x = make_dense(architecture.encoder.width, runtime, name="projection")(x)
        batch_size, rows, columns, _ = x.shape
        return EncoderOutput(
            tokens=Transformer(architecture, runtime, name="transformer")(x),
            positions=jnp.asarray(compute_pix2seq_encoding(rows, columns, architecture.decoder.width))[None],
            grid=jnp.broadcast_to(jnp.array([rows, columns]), (batch_size, 2)),
            lengths=None,
        )


class Bridge(nn.Module):
    """Projects the encoder's output to the decoder's width, adds the position encoding again, and applies an MLP."""

    architecture: Pix2SeqArchitecture
    runtime: Runtime

    @nn.compact
    def __call__(self, encoded: EncoderOutput) -> tuple[EncoderOutput, Tokens]:
        """Returns the memory that the decoder attends to, and the output of the projection."""
        architecture, width = self.architecture, self.architecture.decoder.width
        projected = make_dense(width, self.runtime, name="projection")(encoded.tokens)
        # The token loss's gradient would change the channels that the primer expects to be constant.
        x = jax.lax.stop_gradient(projected) if architecture.primed else projected
        x = nn.LayerNorm(name="input_norm")(x) + encoded.positions
        # The official MLP has the expansion ratio of the encoder's layers.
        expansion = 8 if architecture.primed else architecture.encoder.hidden // architecture.encoder.width
        y = make_feed_forward(expansion * width, architecture, self.runtime)(nn.LayerNorm(name="mlp_norm")(x))
        x += make_drop_path(architecture, self.runtime)(y)
        return encoded._replace(tokens=x), projected


def compute_center_encoding(centers: Float[Array, "batch length 2"], width: int) -> Tokens:
    """Returns the bridge's position encoding of the tokens' `centers`: x and y, normalized by the image size.

    It replaces DETR's encoding, whose highest frequency is too low to distinguish adjacent tokens.
    """
    encoding = compute_sinusoidal_encoding(centers, 0.25, 12, width // 4).reshape(*centers.shape[:2], -1)
    return jnp.pad(encoding, ((0, 0), (0, 0), (width - encoding.shape[-1], 0)))


class Pix2Seq(nn.Module):
    """The encoder, the bridge and the decoder."""

    architecture: Pix2SeqArchitecture = Pix2SeqArchitecture()
    runtime: Runtime = Runtime()

    def setup(self) -> None:
        encoder_class = DetrEncoder if self.architecture.encoder_kind == "detr" else SquareEncoder
        self.encoder = encoder_class(self.architecture, self.runtime)
        self.bridge = Bridge(self.architecture, self.runtime)
        self.decoder = Decoder(self.architecture, self.runtime)

    def __call__(self, images: Images, sizes: Sizes, targets: Mapping[str, Array] | None = None) -> Outputs:
        """Returns the logits for `targets["inputs"]`, of shape (batch, sequences, length). `init` needs no targets."""
        inputs = jnp.zeros((len(images), 1, 1), jnp.int32) if targets is None else targets["inputs"]
        memory, dense_outputs = self._encode_with_dense_outputs(images, sizes)
        return Outputs(self.decoder(inputs, memory), dense_outputs)

    def encode(self, images: Images, sizes: Sizes) -> EncoderOutput:
        """Returns the memory that the decoder attends to."""
        return self._encode_with_dense_outputs(images, sizes)[0]

    def _encode_with_dense_outputs(self, images: Images, sizes: Sizes) -> tuple[EncoderOutput, DenseOutputs | None]:
        encoded = self.encoder(images, sizes)
        if self.architecture.encoder_kind != "detr":
            return self.bridge(encoded)[0], None
        indices, spacing = jnp.arange(encoded.tokens.shape[1]), self.architecture.stride / sizes[:, ::-1].clip(1)
        row, column = jnp.divmod(indices, encoded.grid[:, 1:])
        centers = (jnp.stack([column, row], -1) + 0.5) * spacing[:, None]
        positions = compute_center_encoding(centers, self.architecture.decoder.width)
        memory, projected = self.bridge(encoded._replace(positions=positions))
        is_valid = (indices < encoded.grid.prod(-1, keepdims=True)) & (sizes[:, :1] > 0)
        return memory, DenseOutputs(projected[..., :DENSE_CHANNELS], centers, spacing, is_valid)
