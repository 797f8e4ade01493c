"""Prepares batches ahead of the training step, within a byte budget.

This process samples the examples. Workers receive a few at a time, never the dataset, and write their pixels directly
into the batch.
"""

import collections
import contextlib
import math
from collections.abc import Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from common.data.pipeline import Batches, assemble_batch
from common.data.workers import SharedMemoryPool, block_stop_signals, load_shared_rows, start_workers
from common.errors import RunError
from common.ops.host_cores import SUPPORTS_WORKER_PROCESSES, count_spare_cores

PREFETCH_BYTES = 3 * 2**30
"""The limit on the pixel bytes of the prefetched batches. A larger batch is prepared alone."""
TASK_BYTES = 2**23
"""The pixel bytes that one task loads: enough to outweigh the cost of sending it to a worker."""
MAX_WORKER_COUNT = 24
"""A worker takes about 0.12 GB. This many, with three of Pix2Seq's 1.4 GB batches, keep the pipeline under 8 GB."""


def get_default_worker_count() -> int:
    """Returns one worker for each core that the model leaves idle: at least one, and at most 12 for each device."""
    return max(1, min(count_spare_cores(), 12 * jax.local_device_count()))


def prefetch_batches(batches: Batches, steps: Iterable[int], worker_count: int) -> Generator[dict[str, Any]]:
    """Yields `batches(step)` for each of `steps`. Workers are processes on Linux, unless there is only one."""
    worker_count = min(worker_count, MAX_WORKER_COUNT)
    max_batch_bytes = math.prod(batches.get_pixel_shape(batches.find_largest_shape()))
    prefetch_count = min(max(1, PREFETCH_BYTES // max_batch_bytes), worker_count + 2)
    has_worker_processes = worker_count > 1 and SUPPORTS_WORKER_PROCESSES
    pending: collections.deque[Future[tuple[np.ndarray, list[Future[Any]]]]] = collections.deque()

    def start_batch(step: int) -> tuple[np.ndarray, list[Future[Any]]]:
        shape, examples = batches.select_examples(step)
        pixels, path = pool.allocate(shape) if has_worker_processes else (np.empty(shape, np.uint8), "")
        rows, tasks = pixels.reshape(-1, *shape[2:]), []
        rows_per_task = max(1, TASK_BYTES // rows[0].nbytes)
        for first_row in range(0, len(rows), rows_per_task):
            row_slice = slice(first_row, first_row + rows_per_task)
            if has_worker_processes:
                tasks.append(workers.submit(load_shared_rows, path, first_row, shape[2:], examples[row_slice]))
            else:
                tasks.append(workers.submit(batches.loader.load_rows, rows[row_slice], examples[row_slice]))
        return pixels, tasks

    def finish_batch() -> dict[str, Any]:
        pixels, tasks = pending.popleft().result()
        return assemble_batch(pixels, [task.result() for task in tasks])

    with contextlib.ExitStack() as stack:
        if has_worker_processes:
            pool = stack.enter_context(SharedMemoryPool(max_batch_bytes))
            workers = start_workers(batches.loader, worker_count)
            stack.callback(workers.shutdown, kill_workers=True)
        else:
            workers = ThreadPoolExecutor(worker_count)
            stack.callback(workers.shutdown, cancel_futures=True)
        # Sampling a group of steps would delay the dispatch of the next one. This thread also spawns the workers.
        sampler = ThreadPoolExecutor(1, initializer=block_stop_signals if has_worker_processes else None)
        stack.callback(sampler.shutdown, cancel_futures=True)
        try:
            for step in steps:
                pending.append(sampler.submit(start_batch, step))
                if len(pending) == prefetch_count:
                    yield finish_batch()
            while pending:
                yield finish_batch()
        except BrokenExecutor as error:
            raise RunError(
                f"One of the {worker_count} input workers exited unexpectedly. If the host ran out of memory, resume "
                "with a lower --config.workers. With --config.workers=1, a thread does the work."
            ) from error
