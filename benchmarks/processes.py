"""Runs measurements in new processes, so that they share neither memory nor compiled programs."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def create_executor() -> ProcessPoolExecutor:
    """Returns an executor with a single spawned process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Returns `function(*arguments)`, computed in a process that then exits."""
    with create_executor() as executor:
        return executor.submit(function, *arguments).result()


def get_peak_host_bytes(usage: resource.struct_rusage | None = None) -> int:
    """Returns the peak resident memory in `usage`, by default that of this process.

    A child's peak starts from its parent's, so the parent of a measured process must stay small.
    """
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
