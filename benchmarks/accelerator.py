"""Checks and times this package on the local GPUs or TPUs, and prints a Markdown table.

    python -m benchmarks.accelerator [CHECK ...] [--steps N]

Nothing is downloaded. Each check runs in a new process, since a TPU serves one process at a time. On a CPU the
checks are smaller. The exit status is 1 if a check fails.
"""

import argparse
import importlib
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import inputs
from benchmarks.processes import run_in_new_process

CHECKS = {  # The name of a function in accelerator_checks.py, and its detector.
    "attention": ("check_attention",),
    "detr-shapes": ("check_shapes_training", "detr"),
    "detr-bfloat16": ("check_bfloat16", "detr"),
    "pix2seq-shapes": ("check_shapes_training", "pix2seq"),
    "pix2seq-bfloat16": ("check_bfloat16", "pix2seq"),
    "detr-coco": ("check_coco_steps", "detr"),
    "pix2seq-coco": ("check_coco_steps", "pix2seq"),
}


class Workspace(NamedTuple):
    directory: Path  # Holds the dataset in `data/`, and the runs that the checks share.
    shapes_steps: int | None  # None selects the default for the device.


class CheckResult(NamedTuple):
    has_passed: bool
    details: str
    images_per_second: float | None = None
    peak_bytes: int | None = None


def call_check(function_name: str, *arguments: Any) -> Any:
    """Calls a function of `accelerator_checks`. This runs in a child process, so the parent never imports JAX."""
    checks = importlib.import_module("benchmarks.accelerator_checks")
    result = getattr(checks, function_name)(*arguments)
    return result if isinstance(result, str) else tuple(result._replace(peak_bytes=checks.get_peak_bytes()))


def run_check(name: str, workspace: Workspace) -> CheckResult:
    function_name, *arguments = CHECKS[name]
    try:
        return CheckResult(*run_in_new_process(call_check, function_name, workspace, *arguments))
    except Exception as error:  # One failure should not cancel the other checks.
        traceback.print_exc()
        return CheckResult(False, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", help=f"default: all of {', '.join(CHECKS)}")
    parser.add_argument("--steps", type=int, help="training steps on shapes (default: 3000, or 300 on a CPU)")
    flags = parser.parse_args()
    if unknown := set(flags.checks) - set(CHECKS):
        parser.error(f"unknown check {min(unknown)!r}; choose from {', '.join(CHECKS)}")
    start_time, have_all_passed = time.perf_counter(), True
    print(run_in_new_process(call_check, "describe_system"), end="\n\n")
    print("| Check | Result | Images/s | Peak memory | Time | Details |\n|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        workspace = Workspace(Path(temporary), flags.steps)
        inputs.write_dataset(workspace.directory / "data", 256)
        for name in flags.checks or CHECKS:
            check_start_time = time.perf_counter()
            result = run_check(name, workspace)
            have_all_passed &= result.has_passed
            columns = [
                name,
                "pass" if result.has_passed else "FAIL",
                f"{result.images_per_second:,.1f}" if result.images_per_second else "",
                f"{result.peak_bytes / 1e9:.2f} GB" if result.peak_bytes else "",
                f"{time.perf_counter() - check_start_time:.0f} s",
                result.details,
            ]
            print(f"| {' | '.join(columns)} |", flush=True)
    print(f"\nTotal: {time.perf_counter() - start_time:.0f} s")
    parser.exit(0 if have_all_passed else 1)


if __name__ == "__main__":
    main()
