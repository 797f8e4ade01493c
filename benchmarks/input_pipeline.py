"""Measures the input pipeline's start-up time, speed and memory on a dataset of COCO train2017's size. Linux only.

    python -m benchmarks.input_pipeline [--detector pix2seq] [--workers 96] [--images 118000] [--batches 12]

It runs `coco_r50`'s pipeline without the model, and copies each batch out, as a transfer to the devices would.
Memory is the peak of the shared buffers plus the proportional set sizes of this process and its workers.
"""

import argparse
import collections
import contextlib
import pickle
import re
import tempfile
import threading
import time
from pathlib import Path

import loky
import numpy as np

from benchmarks.indexing import write_train2017
from benchmarks.processes import run_in_new_process
from common.api import Api
from common.data.prefetch import prefetch_batches
from common.data.sources import open_dataset
from common.data.validation.checks import validate_dataset
from common.training.preparation import make_batches
from common.training.resolution import resolve_task


def measure_resident_bytes() -> tuple[int, int, int]:
    """Returns the memory of this process, of its workers, and of the batch buffers that they share."""

    def read_private_bytes(pid: str) -> int:
        with contextlib.suppress(OSError, KeyError):  # The process has exited.
            fields = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text()))
            return 1024 * (int(fields["Pss"]) - int(fields["Pss_Shmem"]))
        return 0

    buffer_bytes = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # The descriptor was closed.
            if path.readlink().name.startswith("memfd:"):
                buffer_bytes[path.stat().st_ino] = 512 * path.stat().st_blocks
    children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    return read_private_bytes("self"), sum(map(read_private_bytes, children)), sum(buffer_bytes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--detector", choices=("detr", "pix2seq"), default="pix2seq")
    parser.add_argument("--workers", type=int, default=96)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--batches", type=int, default=12)
    flags = parser.parse_args()
    api, memory_samples, is_done = Api(flags.detector), [], threading.Event()
    method = api.get_default_method()

    def sample_memory() -> None:
        while not is_done.wait(1):
            memory_samples.append(measure_resident_bytes())

    with tempfile.TemporaryDirectory() as temporary:
        run_in_new_process(write_train2017, Path(temporary), flags.images)
        dataset = open_dataset(temporary)
        records = validate_dataset(dataset, ["train"]).splits["train"]
        indexed_time = time.perf_counter()
        threading.Thread(target=sample_memory, daemon=True).start()
        task = resolve_task(method, api.load_config("coco_r50"), None, dataset.classes, records)
        batches, times = make_batches(method, task, records), []
        row_copy = np.empty(batches.get_pixel_shape(batches.find_largest_shape())[2:], np.uint8).ravel()
        with contextlib.closing(prefetch_batches(batches, range(10**9), flags.workers)) as prefetched:
            transfers: collections.deque[np.ndarray] = collections.deque(maxlen=2)
            for _ in range(flags.batches):
                transfers.append(next(prefetched)["pixels"])
                times.append(time.perf_counter())
                for row in transfers[-1][0]:
                    row_copy[: row.size] = row.ravel()
                if len(transfers) == 2:  # Holding the previous batch until here simulates a slow transfer.
                    transfers.popleft()
            memory_samples.append(measure_resident_bytes())
            is_done.set()
        sampling_start_time = time.perf_counter()
        for step in range(32, 64):
            pickle.dumps(batches.select_examples(step))
        sampling_seconds = time.perf_counter() - sampling_start_time

    batch_size, midpoint = task.settings.batch_size, len(times) // 2
    image_count = batch_size * (len(times) - 1 - midpoint)
    main_bytes, worker_bytes, buffer_bytes = peak = max(memory_samples, key=sum)
    print(f"{flags.detector} coco_r50, {len(records):,} images, batch {batch_size}, {flags.workers} workers requested")
    print(f"First batch: {times[0] - indexed_time:.1f} s after indexing")
    print(f"Speed: {image_count / (times[-1] - times[midpoint]):,.0f} images/s on {loky.cpu_count()} cores")
    print(f"The main process alone samples and serializes {32 * batch_size / sampling_seconds:,.0f} images/s")
    print(
        f"Peak memory: {sum(peak) / 1e9:.2f} GB = {main_bytes / 1e9:.2f} in the main process + "
        f"{worker_bytes / 1e9:.2f} in workers + {buffer_bytes / 1e9:.2f} in batches"
    )


if __name__ == "__main__":
    main()
