"""Pretraining of the primer."""

import jax
import numpy as np
import pytest
import safetensors.numpy

from pix2seq_jax.primer.train import pretrain_primer
from pix2seq_jax.primer.weights import WEIGHTS_PATH


@pytest.mark.long
def test_pretraining_returns_finite_tensors_with_shipped_names_and_shapes():
    actual, expected = pretrain_primer(step_count=1), safetensors.numpy.load_file(WEIGHTS_PATH)
    assert jax.tree.map(np.shape, actual) == jax.tree.map(np.shape, expected)
    assert all(np.isfinite(tensor).all() for tensor in actual.values())
