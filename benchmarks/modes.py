"""Times every mode, from the command line and from Python, on inputs of very different sizes.

    python -m benchmarks.modes [detr] [pix2seq]

The models are the tiny ones of the `shapes` config, so most of the time goes to start-up and to reading and writing
files. Each entry is a new process: its time from start to exit, its peak memory, and how many batch shapes it compiled.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.processes import get_peak_host_bytes, run_in_new_process
from common.training.history import read_history

THUMBNAIL_SIZE, LARGE_SIZE = (160, 120), (4000, 3000)
STEPS = 40
CASES = {  # The image count, the image size and the objects per image.
    "1 thumbnail": (1, THUMBNAIL_SIZE, 1),
    "200 thumbnails": (200, THUMBNAIL_SIZE, 1),
    "2,000 thumbnails": (2000, THUMBNAIL_SIZE, 1),
    "200 thumbnails, 300 objects each": (200, THUMBNAIL_SIZE, 300),
    "1 image of 12 megapixels": (1, LARGE_SIZE, 1),
    "100 images of 12 megapixels": (100, LARGE_SIZE, 1),
}


def make_commands(detector: str) -> dict[str, list[str]]:
    """Returns the interpreter's arguments for each mode, in the order in which they must run."""
    module, load = ["-m", f"{detector}_jax.main"], f"import glob, {detector}_jax as api; detector = api.load('run')"
    overrides = {"data": "data", "steps": STEPS, "eval_every": STEPS, "batch_size": 4}
    override_flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    return {
        "check": [*module, "--mode=check", "--data=data"],
        "train": [*module, "--config=shapes", "--workdir=run", *override_flags],
        "eval": [*module, "--mode=eval", "--weights=run", "--data=data", "--split=all"],
        "predict": [*module, "--mode=predict", "--weights=run", "--input=data"],
        "export": [*module, "--mode=export", "--weights=run", "--output=export"],
        "train()": ["-c", f"import {detector}_jax as api; api.train('shapes', **{overrides})"],
        "evaluate()": ["-c", f"{load}; detector.evaluate('data', 'all')"],
        "detector()": ["-c", f"{load}; detector(glob.glob('data/*.jpg'))"],
    }


def measure_command(arguments: list[str], directory: Path) -> str:
    """Runs Python with `arguments` in `directory`, and returns its table entry."""
    environment = os.environ | {"JAX_LOG_COMPILES": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output[-3000:]
    entry = f"{time.perf_counter() - start_time:.1f} s, {get_peak_host_bytes(usage) / 1e9:.1f} GB"
    compilation_count = len(re.findall(r"Compiling jit\((?:detect_batch|train_step)\)", output))
    return f"{entry}, {compilation_count}x" if compilation_count else entry


def main() -> None:
    for detector in sys.argv[1:] or ("detr", "pix2seq"):
        commands = make_commands(detector)
        print(f"| {detector} | {' | '.join(commands)} | training images/s |", flush=True)
        for index, (case, (image_count, size, objects_per_image)) in enumerate(CASES.items()):
            with tempfile.TemporaryDirectory() as temporary:
                directory = Path(temporary)
                run_in_new_process(inputs.write_dataset, directory / "data", image_count, [size], objects_per_image)
                entries = [  # An export reads no data, so only the first case measures it.
                    "" if index and mode == "export" else measure_command(arguments, directory)
                    for mode, arguments in commands.items()
                ]
                history = read_history(directory / "run/metrics.jsonl")
            images_per_second = statistics.median(line["images_per_second"] for line in history)
            print(f"| {case} | {' | '.join(entries)} | {images_per_second:.0f} |", flush=True)


if __name__ == "__main__":
    main()
