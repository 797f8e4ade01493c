"""The input pipeline's worker processes, and the memory that they share with the training process.

The memory comes from `memfd_create`, which the size of /dev/shm does not limit. This module is for Linux only.
"""

import contextlib
import ctypes
import math
import mmap
import os
import signal
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import cv2
import loky
import numpy as np

from common.data.loader import Example, ExampleLoader

_MFD_CLOEXEC = 1
_loader: ExampleLoader  # Set in each worker.


class SharedMemoryPool(contextlib.ExitStack):
    """Arrays that workers can map. A buffer is reused once nothing, JAX included, references its array.

    An array that is in use when the pool is closed stays valid.
    """

    def __init__(self, min_buffer_bytes: int) -> None:
        super().__init__()
        self._min_buffer_bytes = min_buffer_bytes
        self._free_buffers: list[tuple[int, mmap.mmap]] = []  # File descriptors and their mappings.
        self.callback(self._free_buffers.clear)

    def allocate(self, shape: tuple[int, ...]) -> tuple[np.ndarray, str]:
        """Returns an uninitialized uint8 array, and the path at which a worker opens its memory."""
        byte_count = math.prod(shape)
        if reusable := [entry for entry in self._free_buffers if len(entry[1]) >= byte_count]:
            self._free_buffers.remove(reusable[0])
            descriptor, buffer = reusable[0]
        else:
            self.callback(os.close, descriptor := _create_memory_file())
            os.ftruncate(descriptor, max(byte_count, self._min_buffer_bytes))
            buffer = mmap.mmap(descriptor, 0)
        array = np.ndarray(shape, np.uint8, buffer)
        weakref.finalize(array, self._free_buffers.append, (descriptor, buffer))
        return array, f"/proc/{os.getpid()}/fd/{descriptor}"


def _create_memory_file() -> int:
    """Returns a file descriptor. It calls libc, since Python builds for an old glibc lack `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"batch", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    return descriptor


def start_workers(loader: ExampleLoader, worker_count: int) -> loky.ProcessPoolExecutor:
    """Returns a pool of `worker_count` processes that can run `load_shared_rows` with `loader`.

    Unlike multiprocessing, loky does not run the user's script again, and can pickle a closure in `loader`.
    """
    environment = {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}  # `encode` must not open the accelerator.
    arguments = loader, os.getpid()
    return loky.ProcessPoolExecutor(worker_count, initializer=_initialize_worker, initargs=arguments, env=environment)


def block_stop_signals() -> None:
    """Blocks SIGINT and SIGTERM in this thread, and so in the workers that it spawns, even while they start.

    Terminals and Slurm signal every process, and the parent needs batches until it has saved a checkpoint.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))


def _initialize_worker(loader: ExampleLoader, parent_pid: int) -> None:
    """Stores `loader`, and starts a thread that exits the worker if its parent is killed."""
    global _loader
    _loader = loader
    cv2.setNumThreads(0)

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def load_shared_rows(
    path: str, first_row: int, row_shape: tuple[int, ...], examples: Sequence[Example | None]
) -> dict[str, Any]:
    """In a worker, runs `ExampleLoader.load_rows` on the pixels in the file `path`, starting at `first_row`."""
    pixels = np.memmap(path, np.uint8, "r+", first_row * math.prod(row_shape), (len(examples), *row_shape))
    return _loader.load_rows(np.asarray(pixels), examples)
