"""The schedule and the update rule, against their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from common.config.training import OptimizerConfig, TrainingConfig
from common.training.optimizer import iterate_learning_rates, make_optimizer


@pytest.mark.parametrize("seed", range(8))
def test_learning_rates_match_piecewise_formula(seed):
    rng = np.random.default_rng(seed)
    warmup, hold, end = (rng.random(3) * (rng.random(3) < 0.8)).tolist()
    step_count, schedule = int(rng.integers(1, 10_000)), ("linear", "step")[seed % 2]
    config = OptimizerConfig(warmup=warmup, hold=hold, end=end, schedule=schedule)
    settings, completed_steps = TrainingConfig(steps=step_count, learning_rate=0.5, optimizer=config), step_count // 7
    progress, decay_start = np.arange(completed_steps, step_count) / step_count, max(warmup, hold)
    expected = np.interp(progress, (decay_start, 1), (1, end if schedule == "linear" else 1))
    expected = np.where((progress >= decay_start) & (schedule == "step"), end, expected)
    expected = np.where(progress < warmup, progress / (warmup or 1), expected)
    actual = list(iterate_learning_rates(settings, completed_steps))[: len(expected)]
    np.testing.assert_allclose(actual, 0.5 * expected, atol=1e-5)


def test_update_is_clipped_adamw_with_rate_factors():
    options = {"beta2": 0.9, "weight_decay": 0.3, "decay_kernels_only": True, "clip": 1.0, "factors": (("head", 4.0),)}
    task, rng = tiny.make_task("detr", optimizer=options), np.random.default_rng(0)
    names = ("params/head/kernel", "params/head/bias", "params/stem/kernel")
    params, optimizer = (
        dict(zip(names, rng.normal(size=3), strict=True)),
        make_optimizer(tiny.get_method("detr"), task, 0.1),
    )
    values, state = np.array(list(params.values())), optimizer.init(jax.tree.map(jnp.float32, params))
    first_moment = second_moment = 0
    for step, gradient in enumerate(rng.normal(size=(4, 3)), 1):
        updates, state = optimizer.update(dict(zip(names, jnp.asarray(gradient), strict=True)), state, params)
        gradient = gradient / max(1, np.linalg.norm(gradient))
        first_moment, second_moment = 0.9 * first_moment + 0.1 * gradient, 0.9 * second_moment + 0.1 * gradient**2
        direction = first_moment / (1 - 0.9**step) / np.sqrt(second_moment / (1 - 0.9**step))
        expected = -0.1 * np.array([4, 4, 1]) * (direction + 0.3 * np.array([1, 0, 1]) * values)
        np.testing.assert_allclose([updates[name] for name in names], expected, rtol=1e-4)
