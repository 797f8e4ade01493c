"""Conversion between boxes and tokens."""

import numpy as np
import pytest

from pix2seq_jax.tokenizer import FIRST_CLASS, Tokenizer


@pytest.mark.parametrize("bins", [2, 7, 64, 2000])
def test_tokenizer_rounds_down_by_default(bins):
    tokenizer, corners = Tokenizer(bins), np.random.default_rng(bins).random((200, 4))
    corners[0] = 0, 0, 1, 1
    tokens = tokenizer.encode(corners, np.full(200, FIRST_CLASS))
    expected_bins = np.floor(corners * (bins - 1))
    np.testing.assert_array_equal(tokens[:, :4] - tokenizer.first_coordinate, expected_bins[:, [1, 0, 3, 2]])
    np.testing.assert_allclose(tokenizer.decode(tokens), expected_bins / (bins - 1))
