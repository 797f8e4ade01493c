"""A run's metrics: metrics.jsonl, and the same values for TensorBoard."""

import json
from typing import Any

from etils import epath

from common import hosts
from common.system.files import append_bytes, write_atomic
from common.training.tensorboard import ScalarWriter

StepMetrics = dict[str, Any]
"""A line of metrics.jsonl: `step`, the mean loss terms, and `AP`, `AP50` and `AP75` if the step was evaluated."""


def read_history(path: epath.Path) -> list[StepMetrics]:
    """Returns the lines of the metrics.jsonl at `path`, without a last one that a killed process truncated."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class History:
    """The logged steps of a run. Every host holds them, and the primary one writes them."""

    def __init__(self, path: epath.Path, tensorboard_directory: epath.Path, first_step: int) -> None:
        """Removes the lines from `first_step` on, which the run is about to log again."""
        self._path = path
        self._lines = hosts.run_on_primary(lambda: [line for line in read_history(path) if line["step"] < first_step])
        hosts.run_on_primary(lambda: self._rewrite_files(tensorboard_directory))

    def _rewrite_files(self, tensorboard_directory: epath.Path) -> None:
        write_atomic(self._path, b"".join(map(_encode_line, self._lines)))
        self._scalar_writer = ScalarWriter(tensorboard_directory, self._lines)

    def append(self, metrics: StepMetrics) -> None:
        self._lines.append(metrics)
        if hosts.is_primary_process():
            append_bytes(self._path, _encode_line(metrics))
            self._scalar_writer.append(metrics)

    def count_evaluations_since_best(self) -> int:
        """Returns the number of evaluations after the one with the highest AP, or 0 while every AP is 0."""
        scores = [line["AP"] or 0 for line in self._lines if "AP" in line]
        return len(scores) - 1 - scores.index(max(scores)) if any(scores) else 0


def _encode_line(metrics: StepMetrics) -> bytes:
    return f"{json.dumps(metrics)}\n".encode()
