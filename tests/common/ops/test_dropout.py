"""The hashed dropout mask against the Bernoulli distribution, and against its definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from common.ops.dropout import make_keep_mask


def test_keep_mask_is_unbiased_and_uncorrelated():
    first, second = (np.asarray(make_keep_mask(jax.random.key(seed), (40, 64, 128), 0.1)) for seed in (0, 1))
    assert first.mean() == pytest.approx(0.9, abs=0.002)
    for other in (second, *(np.roll(first, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.007


def test_keep_mask_is_a_fixed_hash_of_the_flat_index():
    """Stored runs resume with these masks."""
    key = jax.random.key(0)
    bits = np.arange(105, dtype=np.uint32) * np.uint32(0x9E3779B9) + np.asarray(jax.random.bits(key, dtype=jnp.uint32))
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    np.testing.assert_array_equal(make_keep_mask(key, (3, 5, 7), 0.25).ravel(), bits >= 2**30)
