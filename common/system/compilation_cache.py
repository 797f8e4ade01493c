"""Selects the directory of JAX's persistent compilation cache."""

import contextlib
import functools
import os
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from common.system.directories import get_cache_directory


@functools.cache
def enable_compilation_cache() -> None:
    """Enables the cache in this package's cache directory, unless the user has configured a directory."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        _set_cache_directory(get_cache_directory("compiled"))


@contextlib.contextmanager
def share_compilation_cache(directory: os.PathLike[str]) -> Iterator[None]:
    """Replaces the default cache directory by `directory`, which all hosts can read, during a multi-process job.

    Only process 0 writes the cache, and the other hosts may have no access to its home directory.
    """
    default_directory = get_cache_directory("compiled")
    if jax.process_count() == 1 or jax.config.values["jax_compilation_cache_dir"] != os.fspath(default_directory):
        yield
        return
    _set_cache_directory(directory)
    try:
        yield
    finally:
        _set_cache_directory(default_directory)


def _set_cache_directory(directory: os.PathLike[str]) -> None:
    compilation_cache.set_cache_dir(os.fspath(directory))
    compilation_cache.reset_cache()  # JAX reads the setting only once, and may have read it already.
