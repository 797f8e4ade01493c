"""Compares this package's speed and memory with PyTorch's, on the local CPU or GPU. Needs the `peers` extra.

    python -m benchmarks.speed [ROW ...] [--dtype float32] [--eager] [--together]

Nothing is downloaded: the weights are random and the images are generated. Each implementation runs in a new process,
once to compile and warm up, and then several times for the median. Ratios are to the fastest baseline.
"""

import argparse
import functools
import importlib
import os
import resource
import shutil
import statistics
import tempfile
import time
import traceback
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import inputs
from benchmarks.processes import create_executor, get_peak_host_bytes, run_in_new_process
from common.ops.huge_pages import HUGE_PAGES

HAS_GPU = shutil.which("nvidia-smi") is not None
JAX_WORKLOADS, TORCH_WORKLOADS = "benchmarks.jax_workloads", "benchmarks.torch_workloads"


class Row(NamedTuple):
    function_name: str  # In both JAX_WORKLOADS and TORCH_WORKLOADS.
    arguments: dict[str, Any]
    image_count: int  # In one iteration.
    torch_variants: tuple[str, ...] = ("eager", "compiled")
    baseline_step: dict[str, Any] | None = None  # The arguments of a JAX training step that is the baseline instead.


def make_rows(dtype: str) -> dict[str, Row]:
    """Returns the rows by name. A GPU gets larger workloads than a CPU."""
    batch_size, steps, decoding_size, file_count, pix2seq_size = (8, 8, 64, 256, 32) if HAS_GPU else (2, 1, 8, 9, 4)
    detr = {"dtype": dtype, "batch_size": batch_size, "steps": steps}
    pix2seq = {"dtype": dtype, "batch_size": pix2seq_size, "steps": max(steps, 2), "detector": "pix2seq"}
    return {
        "detr-step": Row("prepare_training_step", detr, batch_size * steps),
        "detr-step-dropout": Row("prepare_training_step", detr | {"dropout": 0.1}, batch_size * steps, (), detr),
        "detr-training": Row("prepare_file_training", detr | {"steps": 8}, batch_size * 8),
        "detr-batch-1": Row("prepare_inference", {"dtype": dtype, "batch_size": 1}, 1),
        "detr-batch-16": Row("prepare_inference", {"dtype": dtype, "batch_size": 16}, 16),
        "detr-files": Row("prepare_file_inference", {"dtype": dtype, "image_count": file_count}, file_count),
        "decoding-batch-1": Row("prepare_decoding", {"dtype": dtype, "batch_size": 1}, 1),
        "decoding-batch": Row("prepare_decoding", {"dtype": dtype, "batch_size": decoding_size}, decoding_size),
        "pix2seq-training": Row("prepare_file_training", pix2seq, pix2seq_size * max(steps, 2), (), pix2seq),
        "augmentation": Row("prepare_augmentation", {"image_count": 200}, 200, ("PIL", "tensors")),
        "predict-command": Row("prepare_predict_command", {}, 1, ("script",)),
    }


class Measurement(NamedTuple):
    median_seconds: float
    first_seconds: float
    peak_bytes: int
    output: Any  # Of the last iteration. A list holds the first image's sorted scores.


class Timer:
    """Prepares a workload and runs its first iteration."""

    def __init__(self, module_name: str, function_name: str, directory: Path, arguments: dict[str, Any]) -> None:
        self.module = importlib.import_module(module_name)
        self.workload = getattr(self.module, function_name)(directory, **arguments)
        self.is_subprocess = function_name == "prepare_predict_command"
        self.first_seconds = self.time_iteration()

    def time_iteration(self) -> float:
        start_time = time.perf_counter()
        self.output = self.workload()
        return time.perf_counter() - start_time

    def measure_iterations(self) -> Measurement:
        """Times 2 to 50 more iterations, for about 6 seconds."""
        times: list[float] = []
        while len(times) < 2 or (len(times) < 50 and sum(times) < 6):
            times.append(self.time_iteration())
        if self.is_subprocess:
            peak_bytes = get_peak_host_bytes(resource.getrusage(resource.RUSAGE_CHILDREN))
        else:
            peak_bytes = self.module.get_peak_device_bytes() or get_peak_host_bytes()
        return Measurement(statistics.median(times), self.first_seconds, peak_bytes, self.output)


_timer: Timer  # In a worker's process, this persists between the two calls below.


def _create_timer(*arguments: Any) -> None:
    global _timer
    _timer = Timer(*arguments)


def _measure_iterations() -> Measurement:
    return _timer.measure_iterations()


class Worker:
    """Runs a `Timer` in its own process, which starts on the first use of `warmup`."""

    def __init__(self, *timer_arguments: Any) -> None:
        self.timer_arguments, self.executor = timer_arguments, create_executor()

    @functools.cached_property
    def warmup(self) -> Future[None]:
        return self.executor.submit(_create_timer, *self.timer_arguments)

    def measure_workload(self) -> Measurement:
        """Waits for the warm-up, returns the measurement, and ends the process."""
        with self.executor:
            self.warmup.result()
            return self.executor.submit(_measure_iterations).result()


def create_workers(row: Row, directory: Path, is_eager_only: bool) -> dict[str, Worker]:
    """Returns a worker for this package, labeled "jax", and one for each baseline."""
    workers = {"jax": Worker(JAX_WORKLOADS, row.function_name, directory, row.arguments)}
    for variant in row.torch_variants:
        if not (is_eager_only and variant == "compiled"):
            workers[variant] = Worker(
                TORCH_WORKLOADS, row.function_name, directory, row.arguments | {"variant": variant}
            )
    if row.baseline_step:
        workers["jax step"] = Worker(JAX_WORKLOADS, "prepare_training_step", directory, row.baseline_step)
    return workers


def run_row(name: str, row: Row, workers: dict[str, Worker]) -> bool:
    """Prints each worker's measurement and the ratios. Returns False, and prints no ratios, if a worker failed."""
    print(f"{name} {row.arguments}", flush=True)
    results = {}
    for label, worker in workers.items():
        try:
            result = results[label] = worker.measure_workload()
        except Exception:  # Running out of memory, for example, should not cancel the other rows.
            traceback.print_exc()
            continue
        print(
            f"  {label:9}{row.image_count / result.median_seconds:9.2f} images/s, "
            f"first iteration {result.first_seconds:6.1f} s, peak {result.peak_bytes / 1e9:5.2f} GB",
            flush=True,
        )
    if len(results) < len(workers):
        return False
    result = results.pop("jax")
    if results:
        label, baseline = min(results.items(), key=lambda item: item[1].median_seconds)
        speedup, memory_ratio = baseline.median_seconds / result.median_seconds, result.peak_bytes / baseline.peak_bytes
        print(f"  {speedup:.2f}x the speed of {label}, in {memory_ratio:.2f}x its memory")
        if isinstance(result.output, list):
            print(
                f"  The first image's scores differ by {np.abs(np.subtract(result.output, baseline.output)).max():.1e}"
            )
    return True


def _write_training_sizes(directory: Path, batch_size: int, steps: int) -> None:
    """Runs in a child process, so that this one never imports JAX."""
    importlib.import_module(JAX_WORKLOADS).write_training_sizes(directory, batch_size, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(make_rows(''))}")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="bfloat16" if HAS_GPU else "float32")
    parser.add_argument("--eager", action="store_true", help="skip torch.compile, which takes minutes per row")
    parser.add_argument("--together", action="store_true", help="compile in parallel; needs many cores and much memory")
    flags = parser.parse_args()
    rows = make_rows(flags.dtype)
    if unknown := set(flags.rows) - set(rows):
        parser.error(f"unknown row {min(unknown)!r}; choose from {', '.join(rows)}")
    os.environ.update(HUGE_PAGES)  # The command line sets this for itself, and PyTorch benefits from it too.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    selected_rows = {name: rows[name] for name in flags.rows or rows}
    with tempfile.TemporaryDirectory() as temporary:
        directory, training = Path(temporary), rows["detr-training"].arguments
        inputs.write_dataset(directory / "data", 256)
        run_in_new_process(inputs.write_detr, directory / "detr")
        run_in_new_process(_write_training_sizes, directory, training["batch_size"], training["steps"])
        workers = {name: create_workers(row, directory, flags.eager) for name, row in selected_rows.items()}
        if flags.together:  # They are still timed one at a time.
            wait([worker.warmup for row_workers in workers.values() for worker in row_workers.values()])
        successes = [run_row(name, row, workers[name]) for name, row in selected_rows.items()]
    if not all(successes):
        parser.exit(1, "Some rows failed. Their tracebacks are above.\n")


if __name__ == "__main__":
    main()
