"""The dtype of single-token decoding on each platform."""

import jax.numpy as jnp
import pytest

from common.ops.decoding_dtype import choose_decoding_runtime
from common.runtime import Runtime


@pytest.mark.parametrize(("is_cpu", "expected_dtype"), [(True, jnp.float32), (False, jnp.bfloat16)])
def test_decoding_runtime_switches_to_float32_only_on_cpu(is_cpu, expected_dtype):
    actual = choose_decoding_runtime(Runtime(dtype=jnp.bfloat16, cpu=is_cpu))
    assert actual == Runtime(dtype=expected_dtype, cpu=is_cpu)
