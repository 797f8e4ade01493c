"""The CPU forms of convolution and pooling against their references."""

import flax.linen as nn
import numpy as np
import pytest
import scipy.signal

from common.ops.convolution import convolve, max_pool
from common.ops.winograd import convolve_3x3
from common.runtime import Runtime

SIZES = [(8, 8), (7, 10), (1, 1)]


def sample_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("is_symmetric", "padding"), [(True, ((1, 1), (1, 1))), (False, "SAME")])
def test_max_pool_matches_flax(size, is_symmetric, padding):
    x = np.abs(sample_normal(2, *size, 3))
    expected = nn.max_pool(x, (3, 3), (2, 2), padding)
    for cpu in (True, False):
        np.testing.assert_array_equal(max_pool(x, is_symmetric, Runtime(cpu=cpu)), expected)


@pytest.mark.parametrize("size", SIZES)
def test_pointwise_convolution_on_a_cpu_matches_reference(size):
    x, kernel = sample_normal(2, *size, 3), sample_normal(1, 1, 3, 5)
    actual, expected = (convolve(x, kernel, 2, 1, Runtime(cpu=cpu)) for cpu in (True, False))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 8, 5), (1, 9, 4), (3, 6, 1), (1, 7, 7), (1, 1, 1)])
def test_winograd_convolution_matches_scipy(shape):
    x, kernel = sample_normal(*shape, 4), sample_normal(3, 3, 4, 2) / 6
    padded = np.pad(x.astype(float), ((0, 0), (1, 1), (1, 1), (0, 0)))
    expected = [scipy.signal.correlate(padded, kernel[None, ..., output], "valid") for output in range(2)]
    np.testing.assert_allclose(convolve_3x3(x, kernel), np.concatenate(expected, -1), atol=1e-5)
