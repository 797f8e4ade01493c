"""The autoregressive decoding loop, with random weights."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny

from common.nn.variables import unflatten_variables
from pix2seq_jax.decoder import Decoder
from pix2seq_jax.decoding import generate_tokens
from pix2seq_jax.model import Pix2Seq
from pix2seq_jax.tokenizer import EOS, NOISE

IMAGES = np.random.default_rng(1).normal(size=(3, 32, 32, 3)).astype(np.float32)
SIZES = np.array([[32, 32], [20, 32], [32, 9]])


def make_random_model(**overrides):
    spec = tiny.make_task("pix2seq", model__decoder__layers=2, **overrides).spec
    return spec, unflatten_variables(tiny.make_random_variables(spec))


def decode_images(spec, variables):
    """Returns the final `DecodingState` for IMAGES."""
    module = Pix2Seq(spec.architecture)
    decoder = Decoder(spec.architecture, module.runtime)

    def encode_and_decode(variables):
        memory = module.apply(variables, IMAGES, SIZES, method="encode")
        decoder_variables = {"params": variables["params"]["decoder"]}
        return generate_tokens(spec, decoder, decoder_variables, memory, np.zeros(3, bool), jax.random.key(0))

    return jax.device_get(jax.jit(encode_and_decode)(variables))


@pytest.mark.parametrize("encoder_kind", ["resnet", "detr"])
def test_cached_decoding_matches_causal_teacher_forcing(encoder_kind):
    # With 30 objects, the KV cache is extended once.
    spec, variables = make_random_model(
        model__encoder_kind=encoder_kind, model__ending="noise", model__max_objects=30, top_p=0.0
    )
    state = decode_images(spec, variables)

    @jax.jit
    def compute_logits(inputs):
        return Pix2Seq(spec.architecture).apply(variables, IMAGES, SIZES, {"inputs": inputs[:, None]}).logits[:, 0]

    logits = np.asarray(compute_logits(state.tokens[:, :-1]))
    object_logits, object_tokens = logits.reshape(3, 30, 5, -1), state.tokens[:, 1:].reshape(3, 30, 5)
    first_coordinate = spec.architecture.tokenizer.first_coordinate
    expected_coordinates = first_coordinate + object_logits[:, :, :4, first_coordinate:].argmax(-1)
    np.testing.assert_array_equal(object_tokens[..., :4], expected_coordinates)
    assert np.isin(object_tokens[..., 4], [NOISE, 100, 101, 102]).all()
    expected_scores = jax.nn.softmax(object_logits[:, :, 4])[..., 100:103].max(-1)
    np.testing.assert_allclose(state.scores, expected_scores, atol=1e-6)

    for position in (1, 17, 149):
        modified_inputs = state.tokens[:, :-1].copy()
        modified_inputs[:, position:] = EOS
        modified_logits = np.asarray(compute_logits(modified_inputs))
        np.testing.assert_array_equal(modified_logits[:, :position], logits[:, :position])
        assert np.abs(modified_logits[:, position] - logits[:, position]).max() > 0.01


def test_decoding_stops_at_eos_unless_eos_offset_suppresses_it():
    spec, variables = make_random_model(model__ending="eos", model__max_objects=20, top_p=1.0)
    variables["params"]["decoder"]["output_bias"][EOS] = 4.5
    state = decode_images(spec, variables)
    lengths = (state.tokens[:, 1:] != EOS).sum(1)
    assert (lengths % 5 == 0).all() and 0 < lengths.max() < 100
    assert state.position == lengths.max() + 1
    np.testing.assert_array_equal((state.scores >= 0).sum(1), lengths // 5)

    offset_spec = dataclasses.replace(spec, decoding={"top_p": 1.0, "eos_offset": 30.0})
    assert (decode_images(offset_spec, variables).scores >= 0).all()
