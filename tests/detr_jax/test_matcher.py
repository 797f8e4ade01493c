"""The matcher, independent of a model."""

import itertools

import numpy as np
import tiny

from detr_jax.matcher import match

# The matrix product occupies the only thread of JAX's CPU pool, and the cost is larger than 100 KiB.
MATCH_ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np
from detr_jax.matcher import match
match_product = jax.jit(lambda x: match((x @ x).ravel()[:98400].reshape(6, 4, 100, 41), np.full(4, 41)))
for seed in range(20):
    actual = match_product(jax.random.normal(jax.random.key(seed), (1201, 1201)))
    assert all(len(set(row)) == 41 for row in np.asarray(actual).reshape(24, 41).tolist())
"""


def test_match_finds_minimum_cost_assignment():
    cost, counts = np.random.default_rng(0).random((2, 5, 5, 4), np.float32), np.arange(5)
    actual = np.asarray(match(cost, counts))
    for layer, image in np.ndindex(2, 5):
        assignments = itertools.permutations(range(5), int(counts[image]))
        expected = min(assignments, key=lambda queries: cost[layer, image, list(queries), range(len(queries))].sum())
        assert actual[layer, image].tolist() == [*expected, *[-1] * (4 - len(expected))]


def test_match_does_not_deadlock_on_one_core():
    tiny.wait_for_exit(tiny.start_process(["-c", MATCH_ON_ONE_CORE]))
