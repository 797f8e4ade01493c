"""Each form of attention against JAX's own, and cuDNN's against the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulation

from common.nn.attention import Attention
from common.nn.layers import make_uniform_initializer
from common.ops.attention import compute_attention
from common.runtime import Runtime
from common.spec import TransformerConfig


@pytest.mark.parametrize("runtime", [Runtime(), Runtime(cpu=True), Runtime(training=True, cpu=True)])
@pytest.mark.parametrize(
    ("key_lengths", "mask_shape", "causal"),
    [([7, 3], None, False), (None, None, True), (None, (5, 7), False), ([7, 3], (2, 3, 5, 7), True)],
)
def test_attention_and_its_gradients_match_jax(runtime, key_lengths, mask_shape, causal):
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((2, count, 3, 4), np.float32) for count in (5, 7, 7))
    key_lengths = key_lengths and np.int32(key_lengths)
    mask = mask_shape and (rng.random(mask_shape) < 0.5) | (np.arange(7) == 0)  # Every query has at least one key.

    def compute_output_and_gradients(function, **options):
        output, backward = jax.vjp(functools.partial(function, mask=mask, **options), query, key, value)
        return output, *backward(query)

    actual = jax.jit(
        lambda: compute_output_and_gradients(compute_attention, runtime=runtime, key_lengths=key_lengths, causal=causal)
    )()
    expected = jax.jit(
        lambda: compute_output_and_gradients(
            jax.nn.dot_product_attention, key_value_seq_lengths=key_lengths, is_causal=causal
        )
    )()
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5)


@pytest.mark.parametrize("cpu", [False, True])
def test_query_without_any_key_has_a_finite_output(cpu):
    x, mask = np.ones((1, 2, 1, 4), np.float32), np.zeros((2, 2), bool)
    actual = compute_attention(x, x, x, Runtime(cpu=cpu), key_lengths=np.int32([0]), mask=mask, causal=True)
    assert np.isfinite(actual).all()


@pytest.mark.parametrize(
    ("query_count", "key_count", "key_lengths", "causal"),
    [
        (6, 8, [8, 3], False),
        (5, 8, [8, 1], False),
        (6, 7, [7, 2], False),
        (6, 7, None, False),
        (3, 3, None, False),
        (1, 1, None, False),
        (5, 5, None, True),
        (6, 6, None, True),
    ],
)
def test_cudnn_attention_matches_reference_at_any_length(query_count, key_count, key_lengths, causal):
    rng = np.random.default_rng(query_count * key_count)
    queries, keys = (rng.standard_normal((2, count, 16), np.float32) for count in (query_count, key_count))
    lengths = key_lengths and np.int32(key_lengths)
    make_module = functools.partial(
        Attention,
        TransformerConfig(1, 16, 16, 2),
        qkv_init=make_uniform_initializer(0.4),
        output_init=make_uniform_initializer(0.4),
    )

    def compute_output_and_gradients(runtime):
        module, variables = make_module(runtime), make_module(Runtime()).init(jax.random.key(0), queries, keys, keys)
        output, backward = jax.vjp(lambda q, k: module.apply(variables, q, k, k, lengths, causal=causal), queries, keys)
        return output.astype(jnp.float32), *backward(queries.astype(output.dtype))

    simulation.kernel_shapes.clear()
    with simulation.simulate("ampere"):
        runtime = simulation.choose_runtime("ampere", jax.devices(), training=True)
        actual = jax.jit(compute_output_and_gradients, static_argnums=0)(runtime)
    expected = jax.jit(compute_output_and_gradients, static_argnums=0)(Runtime(training=True))
    assert simulation.kernel_shapes
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert np.linalg.norm(actual_array - expected_array) <= 0.02 * np.linalg.norm(expected_array)


def test_heads_too_deep_for_cudnn_use_the_reference():
    heads = jnp.ones((1, 2, 1, 256), jnp.bfloat16)
    with simulation.simulate("ampere"):
        runtime = simulation.choose_runtime("ampere", jax.devices())
        output = jax.eval_shape(functools.partial(compute_attention, runtime=runtime), heads, heads, heads)
    assert output.shape == heads.shape
