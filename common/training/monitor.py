"""Reads each step's results a few steps after its dispatch, so that the devices never wait for the host."""

import collections
import math
import time
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from common.config.training import TrainingConfig
from common.errors import RunError
from common.system.logging import logger

MAX_PENDING_STEPS = 2
MAX_SKIPPED_STEPS = 10


class StepMonitor:
    """Averages metrics, and reports non-finite steps and stop signals at the same step on every host."""

    def __init__(self, batch_size: int) -> None:
        self.signal_number = 0  # A signal that any host has received, or 0.
        self._batch_size = batch_size
        self._pending: collections.deque[tuple[int, Any, Any]] = collections.deque()
        self._window: list[dict[str, float]] = []  # Since the last summary. A skipped step's entry is empty.
        self._window_start = time.perf_counter()

    def add_step(self, step: int, metrics: dict[str, jax.Array], signal_number: jax.Array | int) -> None:
        """Queues the results of `step`, which the devices may still be computing."""
        self._pending.append((step, jax.copy_to_host_async(metrics), signal_number))
        self._read_pending(MAX_PENDING_STEPS)

    def _read_pending(self, remaining_count: int) -> None:
        while len(self._pending) > remaining_count:
            step, arrays, signal_number = self._pending.popleft()
            metrics = {name: np.asarray(value).item() for name, value in arrays.items()}
            self.signal_number = max(self.signal_number, int(signal_number))
            if skipped_count := metrics.pop("skipped"):
                names = ", ".join(name for name, value in metrics.items() if not math.isfinite(value))
                logger.warning(f"Step {step} was skipped, since these were not finite: {names}.")
            if skipped_count >= MAX_SKIPPED_STEPS:
                raise RunError(
                    f"{skipped_count} steps in a row had a NaN or infinite loss or gradient. None changed the weights "
                    "or a checkpoint. Try --config.dtype=float32, or a new run with a lower --config.learning_rate."
                )
            self._window.append({} if skipped_count else metrics)

    def summarize_window(self) -> dict[str, Any]:
        """Waits for the devices, and returns the mean metrics and the throughput since the last summary."""
        self._read_pending(0)
        step_count, finite_steps = len(self._window), [metrics for metrics in self._window if metrics]
        names = finite_steps[0] if finite_steps else ()
        means: dict[str, Any] = {name: float(np.mean([metrics[name] for metrics in finite_steps])) for name in names}
        throughput = self._batch_size * step_count / (time.perf_counter() - self._window_start)
        self._window = []
        self.restart_clock()
        counts = {"images_per_second": round(throughput, 2), "skipped_steps": step_count - len(finite_steps)}
        return (means or {"loss": None}) | counts

    def restart_clock(self) -> None:
        """Excludes the time since the last summary, such as an evaluation's, from the next throughput."""
        self._window_start = time.perf_counter()


class DurationEstimator:
    """Times a few steps after the first three, which include compilation, and logs the remaining time once."""

    def __init__(self, completed_steps: int, settings: TrainingConfig) -> None:
        self._start_step, self._timed_count = completed_steps + 3, min(settings.log_every, 20)
        self._last_step, self._start_time = settings.steps, 0.0

    def update(self, step: int, metrics: dict[str, jax.Array]) -> None:
        if step not in (self._start_step, self._start_step + self._timed_count):
            return
        jax.block_until_ready(metrics)  # The host runs a few steps ahead of the devices.
        if step == self._start_step:
            self._start_time = time.perf_counter()
            return
        seconds = (time.perf_counter() - self._start_time) / self._timed_count * (self._last_step - step)
        logger.info(f"At this speed, the remaining steps take about {tqdm.format_interval(seconds)}, plus evaluations.")
