"""The top-p mask, against its sort-based reference and the official Pix2Seq code."""

import numpy as np
import pytest

from common.ops.top_p import compute_reference_top_p_mask, compute_top_p_mask


@pytest.mark.parametrize("top_p", [0.05, 0.41, 0.9])
def test_top_p_mask_matches_reference(top_p):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(300, 50)) * rng.choice([0.1, 1, 10], (300, 1))
    logits = logits.round(1).astype(np.float32)  # Rounding creates ties.
    np.testing.assert_array_equal(compute_top_p_mask(logits, top_p), compute_reference_top_p_mask(logits, top_p))


@pytest.mark.parametrize("compute_mask", [compute_top_p_mask, compute_reference_top_p_mask])
def test_top_p_mask_matches_official(reference, compute_mask):
    official = np.load(reference / "pix2seq_official/preprocess.npz")
    for top_p, expected in zip(official["top_p_values"], official["top_p_keep"], strict=True):
        np.testing.assert_array_equal(compute_mask(official["top_p_logits"], top_p), expected)
    np.testing.assert_array_equal(compute_mask(official["top_p_wide_logits"], 0.4), official["top_p_wide_keep"])
