"""The checks of `benchmarks.accelerator`. Each runs in its own process, on every local device."""

import contextlib
import functools
import io
import itertools
import math
import platform
import statistics
import time
from typing import Any

import flax
import jax
import jax.numpy as jnp
import loky
import numpy as np
import optax

from benchmarks.accelerator import CheckResult, Workspace
from benchmarks.processes import get_peak_host_bytes
from common.api import Api
from common.cli import main
from common.config.overrides import apply_overrides
from common.data.pipeline import GROUPED_STEPS, Batches
from common.data.prefetch import get_default_worker_count, prefetch_batches
from common.data.shapes import CLASSES, Shapes
from common.data.sources import open_dataset
from common.model_factory import initialize_variables
from common.nn.attention import Attention
from common.nn.layers import make_uniform_initializer
from common.ops.memory import get_free_memory
from common.runtime import Runtime, choose_runtime
from common.spec import TransformerConfig
from common.training import sharding
from common.training.history import read_history
from common.training.memory import plan_step
from common.training.preparation import make_batches
from common.training.resolution import resolve_task
from common.training.state import initialize_state
from common.training.step import compute_gradients

RECIPE_DEVICE_COUNT = 8
# (query count, key count, is padded, is causal), as in DETR, a ViT and Pix2Seq.
ATTENTION_CASES = [(100, 1050, True, False), (101, 273, True, False), (197, 197, False, False), (35, 35, False, True)]
MAX_ATTENTION_ERROR = 0.02  # bfloat16's rounding error is 0.004. A wrong mask gives 0.1 or more.
MAX_LOSS_ERROR, MIN_GRADIENT_COSINE, MAX_AP_DIFFERENCE = 0.02, 0.95, 0.02
MIN_SHAPES_AP50, SHAPES_STEPS = 0.5, 3000


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def describe_system() -> str:
    runtime, device = choose_runtime(jax.devices()), jax.devices()[0]
    return (
        f"{jax.device_count()} x {device.device_kind}, {loky.cpu_count()} CPU cores, "
        f"Python {platform.python_version()}, JAX {jax.__version__}, Flax {flax.__version__}. "
        f"dtype=auto is {jnp.dtype(runtime.dtype).name}, {'with' if runtime.cudnn else 'without'} cuDNN attention."
    )


def get_peak_bytes() -> int:
    """Returns the first device's peak memory, or on a CPU this process's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or get_peak_host_bytes()


def _compute_relative_error(actual: Any, expected: Any) -> float:
    difference = jax.tree.map(lambda a, b: a.astype(jnp.float32) - b, actual, expected)
    return float(optax.tree.norm(difference) / optax.tree.norm(expected))


def check_attention(workspace: Workspace) -> CheckResult:
    """Compares the output and the gradients of the default runtime's attention with plain float32."""
    runtime, rng = choose_runtime(jax.devices(), training=True), np.random.default_rng(0)
    batch_size = 2 * jax.device_count()
    errors: list[float] = []

    def run_attention(runtime: Runtime, is_causal: bool, queries: Any, keys: Any, lengths: Any, cotangent: Any) -> Any:
        module = Attention(TransformerConfig(), runtime, make_uniform_initializer(0.15), make_uniform_initializer(0.1))
        variables = module.init(jax.random.key(0), queries, keys, keys)
        output, backward = jax.vjp(
            lambda q, k: module.apply(variables, q, k, k, lengths, causal=is_causal), queries, keys
        )
        return output, *backward(cotangent.astype(jnp.result_type(output)))

    for query_count, key_count, is_padded, is_causal in ATTENTION_CASES:
        queries, keys, cotangent = (
            rng.standard_normal((batch_size, count, TransformerConfig().width), np.float32)
            for count in (query_count, key_count, query_count)
        )
        lengths = np.resize(np.int32([key_count, key_count // 3]), batch_size) if is_padded else None
        actual, expected = (
            jax.jit(functools.partial(run_attention, tested_runtime, is_causal))(queries, keys, lengths, cotangent)
            for tested_runtime in (runtime, Runtime(training=True))
        )
        errors += map(_compute_relative_error, actual, expected)
    details = f"relative error {np.max(errors):.1e}, at odd and even lengths, padded and causal"
    return CheckResult(bool(np.max(errors) < MAX_ATTENTION_ERROR), details)


def _train_on_shapes(workspace: Workspace, detector: str) -> list[dict[str, Any]]:
    """Trains unless an earlier check has, and returns the lines of the run's metrics.jsonl."""
    steps, run_directory = workspace.shapes_steps or (300 if is_cpu() else SHAPES_STEPS), workspace.directory / detector
    if not (run_directory / "report.html").exists():
        flags = [f"--config.{key}={steps}" for key in ("steps", "eval_every", "checkpoint_every")]
        with contextlib.redirect_stdout(io.StringIO()):
            status = main.main(detector, ["--config=shapes", f"--workdir={run_directory}", *flags])
        if status:
            raise RuntimeError(f"the training command exited with status {status}")
    return read_history(run_directory / "metrics.jsonl")


def check_shapes_training(workspace: Workspace, detector: str) -> CheckResult:
    """Trains through the command line. A run that is too short to detect anything must only lower its loss."""
    history = _train_on_shapes(workspace, detector)
    first, last = history[0], history[-1]
    has_passed = last["loss"] < first["loss"] and not any(line["skipped_steps"] for line in history)
    has_passed &= last["step"] < SHAPES_STEPS or last["AP50"] >= MIN_SHAPES_AP50
    details = f"{last['step']:,} steps, loss {first['loss']:.2f} to {last['loss']:.2f}, AP50 {last['AP50']:.3f}"
    return CheckResult(has_passed, details, statistics.median(line["images_per_second"] for line in history))


def check_bfloat16(workspace: Workspace, detector: str) -> CheckResult:
    """Compares bfloat16 with float32 on the trained `shapes` model: a batch's loss and gradient, and the AP."""
    _train_on_shapes(workspace, detector)
    api, results = Api(detector), {}
    method, records = api.get_default_method(), Shapes(0, 64)[:]
    task = resolve_task(method, apply_overrides(api.load_config("shapes"), {"batch_size": 64}), None, CLASSES, records)
    for dtype in ("float32", "bfloat16"):
        model = api.load(workspace.directory / detector, dtype=dtype)
        task, runtime = task._replace(spec=model.spec), choose_runtime(jax.devices(), dtype, training=True)
        assert runtime.mesh is not None
        state = initialize_state(method, task, runtime.mesh, model.variables)
        compute_jitted_gradients = jax.jit(functools.partial(compute_gradients, method, task, runtime))
        batch = sharding.put_batch(make_batches(method, task, records)(0), runtime.mesh)
        gradient, terms, _ = compute_jitted_gradients(state.params, state.fixed, batch, jax.random.key(0))
        flat_gradient = np.concatenate([np.ravel(leaf) for leaf in jax.device_get(gradient).values()])
        results[dtype] = float(sum(terms.values())), flat_gradient, model.evaluate("shapes")["AP"]
    (expected_loss, expected_gradient, expected_ap), (loss, gradient, ap) = results.values()
    loss_error = abs(loss / expected_loss - 1)
    cosine = float(gradient @ expected_gradient / (np.linalg.norm(gradient) * np.linalg.norm(expected_gradient)))
    has_passed = (
        loss_error < MAX_LOSS_ERROR and cosine > MIN_GRADIENT_COSINE and abs(ap - expected_ap) < MAX_AP_DIFFERENCE
    )
    details = f"loss error {loss_error:.2%}, gradient cosine {cosine:.3f}, AP {ap:.3f} against {expected_ap:.3f}"
    return CheckResult(has_passed, details)


def check_coco_steps(workspace: Workspace, detector: str) -> CheckResult:
    """Takes steps of `coco_r50` from JPEG files, with the batch that each of 8 devices would get."""
    api, dataset = Api(detector), open_dataset(workspace.directory / "data")
    method, records, request = api.get_default_method(), dataset.splits["all"], api.load_config("coco_r50")
    batch_size = request.batch_size // RECIPE_DEVICE_COUNT * jax.device_count()
    overrides = {"batch_size": 2, "image_size": 192} if is_cpu() else {"batch_size": batch_size}
    task = resolve_task(method, apply_overrides(request, overrides), None, dataset.classes, records)
    runtime = choose_runtime(jax.devices(), training=True)
    mesh = runtime.mesh
    assert mesh is not None
    state = initialize_state(method, task, mesh, initialize_variables(method, task.spec, 0))
    plan = plan_step(method, task, runtime, state, make_batches(method, task, records), get_free_memory())

    # DETR's recipe compiles about 20 shapes. The steps with the largest one reuse the program of `plan_step`.
    shape = plan.batches.get_pixel_shape(plan.batches.find_largest_shape())
    steps = _find_steps_with_shape(plan.batches, shape)
    losses: list[jax.Array] = []
    batches = prefetch_batches(plan.batches, itertools.cycle(steps), get_default_worker_count())

    def run_steps(min_count: int, min_seconds: float) -> float:
        """Returns the steps per second."""
        nonlocal state
        start_time, count = time.perf_counter(), 0
        while count < min_count or time.perf_counter() - start_time < min_seconds:
            state, metrics = plan.train_step(state, sharding.put_batch(next(batches), mesh), 0, count, 1e-6)
            losses.append(metrics["loss"])
            jax.block_until_ready(losses[max(0, len(losses) - 3)])  # Stay two steps ahead, like the training loop.
            count += 1
        jax.block_until_ready(state)
        return count / (time.perf_counter() - start_time)

    with contextlib.closing(batches):
        run_steps(2, 0)  # Compiles.
        run_steps(1, 0 if is_cpu() else 2)  # Consumes the batches that were prefetched during compilation.
        steps_per_second = run_steps(2, 0 if is_cpu() else 8)
    details = (
        f"batch {task.settings.batch_size} at {shape[2]}x{shape[3]}, microbatches={plan.batches.microbatches}, "
        f"remat={plan.remat}, {len(losses)} steps"
    )
    return CheckResult(all(map(math.isfinite, losses)), details, steps_per_second * task.settings.batch_size)


def _find_steps_with_shape(batches: Batches, shape: tuple[int, ...]) -> list[int]:
    """Returns steps whose batches have `shape`. They are from one group, whose transforms are sampled once."""
    groups = (range(first, first + GROUPED_STEPS) for first in range(0, 100 * GROUPED_STEPS, GROUPED_STEPS))
    return next(
        filter(None, ([step for step in group if batches.select_examples(step)[0] == shape] for group in groups))
    )
