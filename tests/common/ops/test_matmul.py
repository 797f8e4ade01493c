"""The CPU form of a bfloat16 product against float32."""

import jax
import jax.numpy as jnp
import numpy as np

from common.ops.matmul import matmul
from common.runtime import Runtime


def test_bfloat16_product_and_its_gradients_match_float32():
    rng = np.random.default_rng(0)
    a, b, cotangent = (rng.standard_normal(shape, np.float32) for shape in ((2, 5, 16), (2, 16, 7), (2, 5, 7)))

    def compute_value_and_gradients(runtime):
        function = jax.value_and_grad(lambda a, b: (matmul(a, b, runtime) * cotangent).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(function)(a, b))

    actual, expected = map(compute_value_and_gradients, (Runtime(dtype=jnp.bfloat16, cpu=True), Runtime()))
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=0.15)
