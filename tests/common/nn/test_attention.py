"""The attention module against Flax's, and its choice of kernel."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from common.nn.attention import Attention
from common.nn.layers import make_uniform_initializer
from common.runtime import Runtime
from common.spec import TransformerConfig

CONFIG = TransformerConfig(1, 16, 16, 2)
TOKENS = np.random.default_rng(0).standard_normal((2, 6, 16), np.float32)
WINDOW_MASK = np.arange(6)[:, None] // 3 == np.arange(6) // 3


def test_masked_attention_and_its_weights_match_flax():
    module = Attention(CONFIG, Runtime())
    params = module.init(jax.random.key(0), TOKENS, TOKENS, TOKENS)["params"]
    actual, actual_state = module.apply(
        {"params": params}, TOKENS, TOKENS, TOKENS, mask=WINDOW_MASK, mutable=["attention"]
    )
    flax_params = {"out" if name == "output" else name: value for name, value in params.items()}
    expected, expected_state = nn.MultiHeadDotProductAttention(2).apply(
        {"params": flax_params}, TOKENS, mask=WINDOW_MASK, sow_weights=True, mutable=["intermediates"]
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    [expected_weights] = expected_state["intermediates"]["attention_weights"]
    np.testing.assert_allclose(actual_state["attention"]["weights"][0], expected_weights.mean(1), atol=1e-6)


@pytest.mark.parametrize(
    ("training", "dropout", "is_fused"), [(False, 0.1, True), (True, 0.0, True), (True, 0.1, False)]
)
def test_cudnn_is_used_unless_there_is_dropout_or_a_mask(monkeypatch, training, dropout, is_fused):
    """XLA's implementation of the same call replaces cuDNN's, and checks the arguments."""
    implementations, dot_product_attention = [], jax.nn.dot_product_attention

    def record_call(*arguments, implementation, **options):
        implementations.append(implementation)
        return dot_product_attention(*arguments, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_call)
    inputs, key = (TOKENS,) * 3, jax.random.key(0)
    modules = [
        Attention(
            CONFIG,
            Runtime(training, cudnn=cudnn),
            make_uniform_initializer(0.5),
            make_uniform_initializer(0.5),
            dropout,
        )
        for cudnn in (False, True)
    ]
    variables = modules[0].init(key, *inputs)
    for options in ({"key_lengths": np.array([6, 3])}, {"causal": True}, {"mask": WINDOW_MASK}):
        expected, actual = (module.apply(variables, *inputs, rngs={"dropout": key}, **options) for module in modules)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert implementations == (["cudnn", "cudnn"] if is_fused else [])
