"""Device memory: how much is free, how much a program needs, and the error when it runs out."""

import contextlib
import math
from collections.abc import Iterator

import jax

from common.errors import RunError

USABLE_MEMORY_FRACTION = 0.9
"""Of a device's memory pool. The rest allows for fragmentation and compiled code."""


def get_free_memory() -> int | None:
    """Returns the bytes that a program may use on each of this host's devices, or None on a CPU, which reports none."""
    statistics = [device.memory_stats() or {} for device in jax.local_devices()]
    if not all("bytes_limit" in entry for entry in statistics):
        return None
    return min(int(USABLE_MEMORY_FRACTION * entry["bytes_limit"]) - entry["bytes_in_use"] for entry in statistics)


def measure_program_memory(program: jax.stages.Lowered) -> float:
    """Compiles `program`, and returns the bytes that it allocates on each device beyond its arguments.

    The result is infinite if the compiler reports that the program does not fit, as a TPU's does.
    """
    try:
        analysis = program.compile().memory_analysis()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _is_out_of_memory(error):
            raise
        return math.inf
    assert analysis is not None
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes


def _is_out_of_memory(error: Exception) -> bool:
    """XLA has no exception type or attribute for this: its status code is only in the message."""
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


@contextlib.contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Converts a device's out-of-memory error in this block to a `RunError` that ends with `advice`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _is_out_of_memory(error):
            raise
        raise RunError(f"The device ran out of memory. {advice}") from error
