"""Builds a model's bridge and decoder variables from the primer's parameters.

The parameters are the transformer layers, the bridge's MLP, and an embedding (`kind_rows`) and an output bias
(`kind_biases`) for each token type. The token and position embeddings are computed from fixed encodings, so one file
fits any number of classes, bins and positions.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, Float, Int

from common.nn.positions import compute_sinusoidal_encoding
from common.nn.variables import Variables
from common.spec import Spec, TransformerConfig
from common.weights.pretrained import PretrainedWeights
from common.weights.transfer import find_shared_class_rows
from pix2seq_jax.architecture import Pix2SeqArchitecture
from pix2seq_jax.dense_head import BOX_CHANNELS, CLASS_CHANNELS, LOGIT_SCALE, OBJECTNESS_CHANNEL, make_class_embeddings
from pix2seq_jax.tokenizer import EOS, FIRST_CLASS, NOISE, START, TOKENS_PER_OBJECT, Tokenizer

WEIGHTS_PATH = Path(__file__).with_name("primer.safetensors")
DECODER_CONFIG = TransformerConfig(layers=4, width=128, hidden=256, heads=4)
ARCHITECTURE_DEFAULTS = {
    "tokenizer": {"bins": 256, "rounding": "nearest"},
    "ending": "eos",
    "order": "reading",
    "primed": True,
}
DECODING_DEFAULTS = {"top_p": 0.0, "eos_offset": 2.0}

TOKEN_TYPE_COUNT = 6
_UNUSED_TYPE, _EOS_TYPE, _START_TYPE, _NOISE_TYPE, _CLASS_TYPE, _COORDINATE_TYPE = range(TOKEN_TYPE_COUNT)
_UNUSED_TOKEN_BIAS = -30

# The decoder's input has the coordinate encoding in its first channels, then the class embedding, then the position.
COORDINATE_ENCODING_WIDTH = 28
_FIRST_POSITION_CHANNEL = 64

# The bridge's projection has the dense predictions in its first channels, and large constants from this channel on.
_FIRST_CONSTANT_CHANNEL = 32
_CONSTANT_MAGNITUDE = 10.0


def load_variables(architecture: Pix2SeqArchitecture) -> Variables:
    """Returns the initial bridge and decoder variables of a primed model, from the shipped parameters."""
    parameters = {name: value.astype(np.float32) for name, value in safetensors.numpy.load_file(WEIGHTS_PATH).items()}
    variables = build_variables(parameters, architecture, architecture.encoder.width)
    # The decoder skips more objects as its sequence grows. Mapping the objectness logit x to 1.3 x - 0.7 keeps
    # low-confidence objects out of the sequence.
    variables["params/bridge/input_norm/scale"][OBJECTNESS_CHANNEL] *= 1.3
    variables["params/bridge/input_norm/bias"][OBJECTNESS_CHANNEL] -= 0.7 / LOGIT_SCALE
    return {name: np.asarray(value) for name, value in variables.items()}


def adapt_variables(spec: Spec, pretrained: PretrainedWeights) -> Variables:
    """Returns the variables of the primed model `pretrained`, adapted to the classes and sequence length of `spec`.

    In the dense head, a class that both have keeps its logit, and a new class starts at the mean logit.
    """
    primer_variables = load_variables(spec.architecture)
    table_names = [f"params/decoder/{name}" for name in ("embedding", "output_bias", "positions")]
    variables = pretrained.variables | {name: primer_variables[name] for name in table_names}

    old_embeddings = make_class_embeddings(pretrained.architecture["tokenizer"]["class_slots"])
    new_embeddings = make_class_embeddings(spec.architecture.tokenizer.class_slots)
    new_rows, old_rows = find_shared_class_rows(spec, pretrained)
    for name in ("params/bridge/projection/kernel", "params/bridge/projection/bias"):
        variables[name] = projection = variables[name].copy()
        old_class_weights = projection[..., CLASS_CHANNELS] @ old_embeddings.T
        new_class_weights = old_class_weights.mean(-1, keepdims=True).repeat(len(new_embeddings), -1)
        new_class_weights[..., new_rows] = old_class_weights[..., old_rows]
        projection[..., CLASS_CHANNELS] = new_class_weights @ np.linalg.pinv(new_embeddings.T)
    return variables


def build_variables(parameters: Variables, architecture: Pix2SeqArchitecture, encoder_width: int) -> Variables:
    """Returns all bridge and decoder variables, as a differentiable function of the primer's `parameters`.

    `encoder_width` is the number of input channels of the bridge.
    """
    layers = dict(parameters)
    type_embeddings, type_biases = jnp.asarray(layers.pop("kind_rows")), jnp.asarray(layers.pop("kind_biases"))
    return {
        **layers,
        **_build_token_tables(type_embeddings, type_biases, architecture.tokenizer),
        "params/decoder/positions": compute_position_embeddings(np.arange(architecture.positions)),
        **_build_bridge_input(encoder_width),
    }


def compute_position_embeddings(positions: Int[Array | np.ndarray, " length"]) -> Float[Array, "length width"]:
    """Returns, for each position, its one-hot slot within the object and a sinusoidal encoding of the object index."""
    object_indices, slots = jnp.divmod(positions, TOKENS_PER_OBJECT)
    slot_encoding = 2 * jnp.eye(TOKENS_PER_OBJECT)[slots]
    index_encoding = compute_sinusoidal_encoding(object_indices, 1 / 100, 1 / 3, 20)
    return _pad_channels(jnp.hstack([slot_encoding, index_encoding]), _FIRST_POSITION_CHANNEL)


def _build_token_tables(
    type_embeddings: Float[Array, "types width"], type_biases: Float[Array, " types"], tokenizer: Tokenizer
) -> Variables:
    """Returns the decoder's output bias and embedding: that of a token's type, plus an encoding of its bin or class."""
    class_tokens = slice(FIRST_CLASS, tokenizer.first_coordinate)
    coordinate_tokens = slice(tokenizer.first_coordinate, tokenizer.first_coordinate + tokenizer.bins)
    token_types = np.full(tokenizer.size, _UNUSED_TYPE)
    token_types[[EOS, START, NOISE]] = _EOS_TYPE, _START_TYPE, _NOISE_TYPE
    token_types[class_tokens] = _CLASS_TYPE
    token_types[coordinate_tokens] = _COORDINATE_TYPE

    output_bias = jnp.where(token_types != _UNUSED_TYPE, type_biases[token_types], _UNUSED_TOKEN_BIAS)
    bin_encoding = compute_sinusoidal_encoding(np.linspace(0, 1, tokenizer.bins), 0.5, 16, COORDINATE_ENCODING_WIDTH)
    class_encoding = make_class_embeddings(tokenizer.class_slots)
    embedding = type_embeddings[token_types].at[coordinate_tokens].add(_pad_channels(bin_encoding, 0))
    embedding = embedding.at[class_tokens].add(_pad_channels(class_encoding, COORDINATE_ENCODING_WIDTH))
    return {"params/decoder/embedding": embedding, "params/decoder/output_bias": output_bias}


def _build_bridge_input(encoder_width: int) -> Variables:
    """Returns the bridge's projection, which is the untrained dense head, and the layer norm that follows it.

    The norm must pass the dense predictions through unchanged. Large zero-mean constants in the other channels dominate
    its statistics, which makes it nearly linear. Its scale undoes the division, and its bias removes the constants.
    """
    width = DECODER_CONFIG.width
    constants = np.zeros(width, np.float32)
    constants[_FIRST_CONSTANT_CHANNEL:] = np.resize(
        [_CONSTANT_MAGNITUDE, -_CONSTANT_MAGNITUDE], width - _FIRST_CONSTANT_CHANNEL
    )
    # Initially, every location predicts the background (an objectness logit of -4) and a small box around itself.
    prior_bias = np.zeros(width, np.float32)
    prior_bias[OBJECTNESS_CHANNEL] = -4 / LOGIT_SCALE
    prior_bias[BOX_CHANNELS] = -1, -1, 1, 1
    return {
        "params/bridge/projection/kernel": np.zeros((encoder_width, width), np.float32),
        "params/bridge/projection/bias": constants + prior_bias,
        "params/bridge/input_norm/scale": np.full(width, constants.std(), np.float32),
        "params/bridge/input_norm/bias": -constants,
    }


def _pad_channels(values: Array | np.ndarray, first_channel: int) -> Array:
    """Returns the rows of `values`, zero-padded to the decoder's width so that they start at `first_channel`."""
    return jnp.pad(values, ((0, 0), (first_channel, DECODER_CONFIG.width - first_channel - values.shape[1])))
