"""Refuses the parts of a new run's config that would have no effect."""

import difflib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from common.config.overrides import flatten_keys
from common.config.training import make_base_config
from common.errors import UserError, format_list
from common.method import Method, Task
from common.nn.variables import Variables
from common.runtime import Runtime
from common.training.step import compute_loss
from common.weights.model_directory import serialize_spec


class _RecordingConfig(Mapping[str, Any]):
    """A read-only proxy for a ConfigDict that adds each dotted key that is read to `read_keys`."""

    def __init__(self, values: dict[str, Any], read_keys: set[str], prefix: str = "") -> None:
        self._values, self._read_keys, self._prefix = values, read_keys, prefix

    def __getitem__(self, key: str) -> Any:
        value = functools.reduce(dict.__getitem__, key.split("."), self._values)
        self._read_keys.add(self._prefix + key)
        return _RecordingConfig(value, self._read_keys, f"{self._prefix}{key}.") if isinstance(value, dict) else value

    def __getattr__(self, key: str) -> Any:
        if key not in self._values:
            raise AttributeError(key)
        return self[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def to_dict(self) -> dict[str, Any]:
        self._read_keys.update(flatten_keys(self._values, self._prefix))
        return self._values


def require_matching_factors(task: Task, variables: Variables) -> None:
    """Raises `UserError` for a pattern in `optimizer.factors` that is invalid or matches no parameter."""
    names = [name for name in variables if name.startswith("params/")]
    for pattern, _ in task.settings.optimizer.factors:
        try:
            if not any(re.search(pattern, name) for name in names):
                modules = list(dict.fromkeys("/".join(name.split("/")[:-1][:3]) for name in names))
                raise UserError(
                    f"config.optimizer.factors has the pattern {pattern!r}, which matches no parameter. "
                    f"Parameter names start with: {format_list(modules, 20)}."
                )
        except re.error as error:
            raise UserError(
                f"config.optimizer.factors has the invalid regular expression {pattern!r}: {error}"
            ) from None


def require_read_keys(method: Method, task: Task, variables: Variables) -> None:
    """Raises `UserError` for an undeclared config key, unless a function of `method` reads it from `task.config`."""
    spec = serialize_spec(task.spec)
    known = {*method.decoding, *flatten_keys(make_base_config(method.config_type, method.architecture).to_dict())}
    known.update(flatten_keys({"model": spec["architecture"], "preprocessing": spec["preprocessing"]}))
    added = flatten_keys(task.config.to_dict()).keys() - known
    if unread := sorted(added and added - _trace_read_keys(method, task, variables)):
        similar = difflib.get_close_matches(unread[0], known, 3)
        hint = f"Did you mean {' or '.join(similar)}?" if similar else "Remove it."
        raise UserError(f"Nothing reads the config key {format_list(unread)}. {hint}")


def _trace_read_keys(method: Method, task: Task, variables: Variables) -> set[str]:
    """Returns the keys that `encode`, `normalisers`, `loss` and `build_optimizer` read, without compiling."""
    read_keys: set[str] = set()
    task = task._replace(config=_RecordingConfig(task.config.to_dict(), read_keys))  # type: ignore[arg-type]
    rng, side = np.random.default_rng(0), task.spec.preprocessing.size
    for _ in range(100):  # `encode` may read a key only in a random branch.
        targets = method.encode(task, np.array([[0.25, 0.25, 0.75, 0.75]]), np.zeros(1, int), (1, 1), rng)
    batch = {
        "pixels": np.zeros((1, side, side, 3), np.uint8),
        "sizes": np.full((1, 2), side, np.int32),
        "targets": {name: value[None] for name, value in targets.items()},
    }

    def compute_batch_loss(variables: Variables, batch: dict[str, Any]) -> Any:
        normalizers = method.normalisers(task, batch["targets"])
        return compute_loss(method, task, Runtime(training=True), variables, {}, batch, normalizers, jax.random.key(0))

    jax.eval_shape(compute_batch_loss, variables, batch)
    method.build_optimizer(task, jax.numpy.zeros(()))
    return read_keys
