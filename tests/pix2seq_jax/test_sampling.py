"""Sampling of the next token."""

import jax
import numpy as np

from pix2seq_jax.sampling import sample_token


def test_sample_token_follows_renormalized_top_p_distribution():
    logits, keys = np.log([[0.1, 0.4, 0.3, 0.2]]), jax.random.split(jax.random.key(0), 4000)
    tokens = jax.vmap(lambda key: sample_token(logits, key, top_p=0.75, temperature=1.0))(keys)
    np.testing.assert_allclose(np.bincount(tokens.ravel(), minlength=4) / len(keys), [0, 4 / 7, 3 / 7, 0], atol=0.03)
