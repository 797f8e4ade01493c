"""What surrounds a method's optimizer: the learning-rate schedule, gradient clipping and per-parameter factors."""

import re
from collections.abc import Iterator

import numpy as np
import optax
from jaxtyping import Array, Float

from common.config.training import OptimizerConfig, TrainingConfig
from common.method import Method, Task
from common.nn.variables import Variables

_SCHEDULE_CHUNK_SIZE = 4096


def make_schedule(config: OptimizerConfig, peak_rate: float, step_count: int) -> optax.Schedule:
    """Returns the learning rate as a function of the number of earlier steps: warm-up, a constant rate, then decay."""
    warmup_end, decay_start = config.warmup * step_count, max(config.warmup, config.hold) * step_count
    end_rate = config.end * peak_rate
    warmup = optax.linear_schedule(0, peak_rate, warmup_end)
    if config.schedule == "step":
        decay = optax.constant_schedule(end_rate)
    else:
        decay = optax.linear_schedule(peak_rate, end_rate, step_count - decay_start)
    boundaries: list = [warmup_end, decay_start]  # Optax declares integers, and needs none.
    return optax.join_schedules([warmup, optax.constant_schedule(peak_rate), decay], boundaries)


def iterate_learning_rates(settings: TrainingConfig, completed_steps: int) -> Iterator[float]:
    """Yields the rate of each step after `completed_steps`.

    The rate is an argument of the step, so that runs of any length share a compiled program. It is computed in chunks,
    since reading it waits for the device.
    """
    schedule = make_schedule(settings.optimizer, settings.learning_rate, settings.steps)
    for start in range(completed_steps, settings.steps, _SCHEDULE_CHUNK_SIZE):
        yield from np.asarray(schedule(start + np.arange(_SCHEDULE_CHUNK_SIZE))).tolist()


def get_rate_factor(config: OptimizerConfig, parameter_name: str) -> float:
    """Returns the factor of the first pattern in `config.factors` that matches `parameter_name`, or 1."""
    return next((factor for pattern, factor in config.factors if re.search(pattern, parameter_name)), 1.0)


def make_optimizer(method: Method, task: Task, learning_rate: Float[Array, ""]) -> optax.GradientTransformation:
    """Returns the method's optimizer for one step, between clipping and the per-parameter factors."""
    config: OptimizerConfig = task.settings.optimizer

    def scale_updates(updates: Variables, params: Variables) -> Variables:
        return {name: get_rate_factor(config, name) * update for name, update in updates.items()}

    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        method.build_optimizer(task, learning_rate),
        optax.stateless(scale_updates),
    )
