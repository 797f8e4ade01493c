"""Chooses the microbatch count and rematerialization with which a training step fits in device memory."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from common import hosts
from common.data.pipeline import Batches
from common.method import Method, Task
from common.nn.backbones.registry import uses_batch_statistics
from common.ops.memory import measure_program_memory
from common.runtime import Runtime
from common.training import sharding
from common.training.state import TrainState
from common.training.step import compile_step, compute_loss

MIN_BATCH_NORM_EXAMPLES = 16
"""Remat is preferred to microbatches of fewer examples, over all devices, when batch norm computes statistics."""
RESIDUAL_FRACTION = 1 / 3
"""A low first estimate of a step's memory, as a fraction of its traced residuals. XLA fuses many of them away."""
BATCHES_ON_DEVICE = 4
"""The current batch, and those of the steps that the host dispatches ahead."""


class StepPlan(NamedTuple):
    """A way to run the training step. `batches` has its microbatch count."""

    train_step: jax.stages.Wrapped
    batches: Batches
    remat: bool
    required_bytes: float | None = None  # On each device, beyond the state. None if it was not measured.

    def describe_memory(self, free_bytes: int) -> str:
        count, size = self.batches.microbatches, self.batches.microbatch_size
        return (
            f"Memory: microbatches={count} ({size} images each) and remat={self.remat} need "
            f"{(self.required_bytes or 0) / 1e9:.1f} GB of the {free_bytes / 1e9:.1f} GB free on each device."
        )


def plan_step(
    method: Method, task: Task, runtime: Runtime, state: TrainState, batches: Batches, free_bytes: int | None
) -> StepPlan:
    """Returns the fastest plan that fits in `free_bytes` on each device, or else the smallest.

    The config's `microbatches` and `remat` are kept unless they are None. `state` may be abstract, with shardings.
    A traced estimate skips the plans that cannot fit, and the compiler's own figure decides.
    """

    def make_plan(microbatches: int, remat: bool) -> StepPlan:
        rows = sharding.get_host_rows(batches.batch_size, microbatches)
        train_step = compile_step(method, task, dataclasses.replace(runtime, remat=remat), state)
        return StepPlan(train_step, dataclasses.replace(batches, microbatches=microbatches, rows=rows), remat)

    candidates = _list_candidates(task, runtime, state)
    if free_bytes is None or len(candidates) == 1:
        return make_plan(*candidates[0])

    example = _make_abstract_example(batches)
    assert runtime.mesh is not None
    device_count, batch_sharding = runtime.mesh.size, sharding.make_batch_sharding(runtime.mesh)
    input_bytes = BATCHES_ON_DEVICE * count_bytes(example) * math.ceil(batches.batch_size / device_count)

    def make_abstract_batch(microbatches: int) -> dict[str, Any]:
        shape = microbatches, device_count * math.ceil(batches.batch_size / (microbatches * device_count))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape + x.shape, x.dtype, sharding=batch_sharding), example)

    @functools.cache
    def estimate_example_bytes(remat: bool) -> float:
        batch = make_abstract_batch(1)
        residuals = _trace_residuals(method, task, dataclasses.replace(runtime, remat=remat), state, batch)
        return RESIDUAL_FRACTION * count_bytes(residuals) / batch["sizes"].shape[1]

    measured_example_bytes: dict[bool, float] = {}
    for microbatches, remat in candidates:
        batch = make_abstract_batch(microbatches)
        row_count = batch["sizes"].shape[1] // device_count
        estimate = input_bytes + row_count * (measured_example_bytes.get(remat) or estimate_example_bytes(remat))
        if estimate > free_bytes and (microbatches, remat) != candidates[-1]:
            continue
        plan = make_plan(microbatches, remat)
        step_bytes = max(hosts.all_gather(measure_program_memory(plan.train_step.lower(state, batch, 0, 1, 0.0))))
        if input_bytes + step_bytes <= free_bytes:
            break
        if math.isfinite(step_bytes):
            measured_example_bytes[remat] = step_bytes / row_count
    return plan._replace(required_bytes=input_bytes + step_bytes)


def _list_candidates(task: Task, runtime: Runtime, state: TrainState) -> list[tuple[int, bool]]:
    """Returns the (microbatches, remat) pairs that the config allows, the preferred one first."""
    config = task.settings
    assert runtime.mesh is not None
    device_batch_size = math.ceil(config.batch_size / runtime.mesh.size)
    # Halving the rows, and not doubling the count, leaves no microbatch empty.
    row_counts = [math.ceil(device_batch_size / 2**power) for power in range(device_batch_size.bit_length() + 1)]
    counts = sorted({math.ceil(device_batch_size / row_count) for row_count in row_counts})
    counts = [config.microbatches] if config.microbatches else counts
    if config.remat is not None:
        return [(count, config.remat) for count in counts]
    has_batch_norm = uses_batch_statistics(task.spec.architecture) and any(
        name.startswith("batch_stats/") for name in state.fixed
    )
    max_count = max(counts[0], config.batch_size // MIN_BATCH_NORM_EXAMPLES if has_batch_norm else counts[-1])
    return [(count, False) for count in counts if count <= max_count] + [(count, True) for count in counts]


def _make_abstract_example(batches: Batches) -> dict[str, Any]:
    """Returns the shapes and dtypes of one row of the largest batch."""
    annotations = batches.loader.make_padding(1)
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), annotations) | {
        "pixels": jax.ShapeDtypeStruct((*batches.find_largest_shape(), 3), np.uint8),
    }


def _trace_residuals(method: Method, task: Task, runtime: Runtime, state: TrainState, batch: dict[str, Any]) -> Any:
    """Returns the shapes of what the forward pass on `batch`, one microbatch, saves for the backward pass."""

    def run_forward(state: TrainState, batch: dict[str, Any]) -> Any:
        microbatch = jax.tree.map(lambda array: array[0], batch)
        arguments = state.fixed, microbatch, method.normalisers(task, microbatch["targets"]), jax.random.key(0)
        return jax.vjp(lambda params: compute_loss(method, task, runtime, params, *arguments)[0], state.params)[1]

    return jax.eval_shape(run_forward, state, batch)


def count_bytes(tree: Any) -> int:
    """Returns the size of all arrays in `tree`, which may be abstract."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
