"""Restarts the command line with transparent huge pages when it will compute on a CPU. Does not import JAX.

XLA's CPU backend maps its scratch memory again for each call, and faulting it in as small pages costs 10% or more.
"""

import importlib.metadata
import importlib.util
import os
import sys

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""The environment that makes `malloc` request huge pages. glibc reads it only when a process starts."""


def may_use_accelerator() -> bool:
    """Returns whether JAX's default backend can be other than the CPU, from the sources that JAX finds backends in."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] != "cpu"
    return bool(
        any(os.environ.get(name) for name in ("PJRT_NAMES_AND_LIBRARY_PATHS", "TPU_LIBRARY_PATH"))
        or any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
        or importlib.metadata.entry_points(group="jax_plugins")
    )


def restart_with_huge_pages(module_name: str) -> None:
    """Replaces a process that was started as `python -m module_name` by the same command with `HUGE_PAGES`.

    Does nothing under a debugger or in a notebook, if the user has set GLIBC_TUNABLES, or with an accelerator.
    """
    is_direct = sys.orig_argv[1:3] == ["-m", module_name]
    if is_direct and sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ and not may_use_accelerator():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | HUGE_PAGES)
