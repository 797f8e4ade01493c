"""How many of the host's CPU cores are available for work other than the model's."""

import sys

import jax
import loky

SUPPORTS_WORKER_PROCESSES = sys.platform == "linux"
"""Input workers share batches through `memfd_create`, which only Linux has."""


def count_spare_cores() -> int:
    """Returns the number of cores that the model leaves idle: none if it runs on the CPU, otherwise all of them.

    The count respects affinity masks and container quotas.
    """
    return 0 if jax.default_backend() == "cpu" else loky.cpu_count()
