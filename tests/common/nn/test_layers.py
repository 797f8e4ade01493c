"""The dense and dropout layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from common.nn.layers import Dropout, DropPath, make_dense
from common.runtime import Runtime


@pytest.mark.parametrize(
    ("runtime", "expected_dtype", "tolerance"),
    [
        (Runtime(), jnp.float32, 1e-6),
        (Runtime(training=True, cpu=True), jnp.float32, 1e-6),
        (Runtime(dtype=jnp.bfloat16), jnp.bfloat16, 0.03),
        (Runtime(dtype=jnp.bfloat16, cpu=True), jnp.float32, 0.03),
    ],
)
def test_dense_matches_flax_in_the_runtime_dtype(runtime, expected_dtype, tolerance):
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)
    module = make_dense((2, 3), runtime, bias_init=nn.initializers.normal(1.0), axis_count=2)
    actual, variables = module.init_with_output(jax.random.key(0), x)
    expected = nn.DenseGeneral((2, 3), axis=(-2, -1)).apply(variables, x)
    assert actual.dtype == expected_dtype
    np.testing.assert_allclose(actual.astype(jnp.float32), expected, atol=tolerance)


@pytest.mark.parametrize("module_class", [Dropout, DropPath])
def test_dropout_is_active_only_in_training(module_class):
    x = np.ones((64, 4, 8), np.float32)
    np.testing.assert_array_equal(module_class(0.5, Runtime()).apply({}, x), x)
    actual = np.asarray(module_class(0.5, Runtime(training=True)).apply({}, x, rngs={"dropout": jax.random.key(0)}))
    assert set(actual.ravel()) == {0, 2}
    assert (actual == actual[:, :1, :1]).all() == (module_class is DropPath)
