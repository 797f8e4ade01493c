"""The model that is pretrained: Pix2Seq's bridge and decoder, with synthetic dense predictions as the encoder."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from common.nn.detr_encoder import EncoderOutput
from common.nn.variables import Variables, flatten_variables, unflatten_variables
from common.runtime import Runtime
from common.spec import TransformerConfig
from pix2seq_jax.architecture import Pix2SeqArchitecture
from pix2seq_jax.decoder import Decoder
from pix2seq_jax.dense_head import DENSE_CHANNELS
from pix2seq_jax.model import Bridge, compute_center_encoding
from pix2seq_jax.primer.scenes import CLASS_COUNT
from pix2seq_jax.primer.weights import (
    COORDINATE_ENCODING_WIDTH,
    DECODER_CONFIG,
    TOKEN_TYPE_COUNT,
    build_variables,
    compute_position_embeddings,
)
from pix2seq_jax.tokenizer import FIRST_CLASS, Tokenizer

TOKENIZER = Tokenizer(bins=256, rounding="nearest", class_slots=CLASS_COUNT)
CLASS_TOKENS = slice(FIRST_CLASS, TOKENIZER.first_coordinate)
_ARCHITECTURE = Pix2SeqArchitecture(
    encoder=TransformerConfig(),
    decoder=DECODER_CONFIG,
    tokenizer=TOKENIZER,
    ending="eos",
    dropout=0,
    drop_path=0,
    positions=1,  # `apply_model` computes the position embeddings for each batch.
)
_SUPERVISED_LAYERS = ("layer2", "layer3")  # The layers whose cross-attention has an auxiliary loss.

SceneBatch = Mapping[str, Any]
"""The arrays of `scenes.generate_scene`, with a leading batch axis."""


class PretrainingOutputs(NamedTuple):
    logits: Float[Array, "batch length vocabulary"]
    attention_weights: Float[Array, "batch length locations"]  # The mean cross-attention of the last two layers.
    probe_logits: Float[Array, "batch locations 4 bins"]  # Each location's box, as a linear probe reads it.


def initialize_parameters(batch: SceneBatch, runtime: Runtime) -> Variables:
    """Returns random values for the parameters of primer.safetensors, and zeros for the linear `probe`."""
    key, width = jax.random.key(0), DECODER_CONFIG.width
    encoder_output = _make_encoder_output(batch["dense_predictions"], batch["centers"])
    (memory, _), bridge = Bridge(_ARCHITECTURE, runtime).init_with_output(key, encoder_output)
    decoder = Decoder(_ARCHITECTURE, runtime).init(key, batch["inputs"][:, None, :1], memory)
    variables = flatten_variables({"params": {"bridge": bridge["params"], "decoder": decoder["params"]}})
    # `build_variables` computes the other variables.
    layers = {name: value for name, value in variables.items() if re.search("/(layer|mlp|output_norm)", name)}
    return layers | {
        "kind_rows": 0.1 * jax.random.normal(key, (TOKEN_TYPE_COUNT, width)),
        "kind_biases": jnp.zeros(TOKEN_TYPE_COUNT),
        "probe": jnp.zeros((width, width)),
    }


def apply_model(
    parameters: Variables, batch: SceneBatch, first_position: Int[Array, ""], runtime: Runtime
) -> PretrainingOutputs:
    """Returns the outputs of a teacher-forced pass over `batch`.

    The position embeddings start at `first_position`, so that short sequences also train the later positions.
    """
    variables = build_variables(parameters, _ARCHITECTURE, DENSE_CHANNELS)
    memory = compute_memory(variables, _ARCHITECTURE, batch["dense_predictions"], batch["centers"], runtime)

    length = batch["inputs"].shape[1]
    variables["params/decoder/positions"] = compute_position_embeddings(first_position + jnp.arange(length))
    decoder = Decoder(dataclasses.replace(_ARCHITECTURE, positions=length), runtime)
    decoder_variables = {"params": unflatten_variables(variables)["params"]["decoder"]}
    logits, collections = decoder.apply(decoder_variables, batch["inputs"][:, None], memory, mutable=["attention"])
    layer_weights = [collections["attention"][name]["cross_attention"]["weights"][0] for name in _SUPERVISED_LAYERS]

    bin_embeddings = variables["params/decoder/embedding"][TOKENIZER.first_coordinate :]
    return PretrainingOutputs(
        logits=logits[:, 0].at[..., CLASS_TOKENS].add(jnp.where(batch["class_mask"], 0, -1e4)[:, None]),
        attention_weights=jnp.stack(layer_weights).mean(0),
        probe_logits=_apply_probe(parameters["probe"], memory.tokens, bin_embeddings),
    )


def compute_memory(
    variables: Variables,
    architecture: Pix2SeqArchitecture,
    dense_predictions: Float[Array, "batch locations channels"],
    centers: Float[Array, "batch locations 2"],
    runtime: Runtime,
) -> EncoderOutput:
    """Returns the decoder's memory for given `dense_predictions`, with an identity in place of the dense head."""
    identity_projection = {
        "params/bridge/projection/kernel": np.eye(DENSE_CHANNELS, DECODER_CONFIG.width, dtype=np.float32),
        "params/bridge/projection/bias": -variables["params/bridge/input_norm/bias"],
    }
    bridge_variables = {"params": unflatten_variables(variables | identity_projection)["params"]["bridge"]}
    outputs: Any = Bridge(architecture, runtime).apply(
        bridge_variables, _make_encoder_output(dense_predictions, centers)
    )
    return outputs[0]


def _make_encoder_output(dense_predictions: Array, centers: Array) -> EncoderOutput:
    """Returns the bridge's input. A scene's locations do not form a grid, and have no padding."""
    positions = compute_center_encoding(centers, DECODER_CONFIG.width)
    return EncoderOutput(dense_predictions, positions, None, None)  # type: ignore[arg-type]


def _apply_probe(
    kernel: Float[Array, "width width"],
    memory: Float[Array, "batch locations width"],
    bin_embeddings: Float[Array, "bins width"],
) -> Float[Array, "batch locations 4 bins"]:
    """Returns logits for four coordinates: a linear map of `memory`, compared with each bin's coordinate encoding."""
    encodings = (memory @ kernel).reshape(*memory.shape[:2], 4, -1)
    return encodings[..., :COORDINATE_ENCODING_WIDTH] @ bin_embeddings[:, :COORDINATE_ENCODING_WIDTH].T
