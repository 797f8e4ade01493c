"""Calls a NumPy function on the host from compiled code."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from common.errors import UserError

_MAX_CPU_ARGUMENT_BYTES = 100_000
"""JAX copies a callback's argument of over 100 KiB in its CPU thread pool, and deadlocks if the step occupies it."""


def call_on_host(
    function: Callable[..., np.ndarray], result_shape: jax.ShapeDtypeStruct, *arrays: Array, caller_name: str
) -> Array:
    """Returns `function(*arrays)`, which a `jax.pure_callback` computes on NumPy arrays.

    `caller_name` is the subject of the `UserError` that is raised if JAX has no CPU backend.
    """
    _require_cpu_backend(caller_name)
    shapes = [array.shape for array in arrays]

    def call_with_joined_chunks(*chunked_arrays: Sequence[Array]) -> np.ndarray:
        return function(
            *(np.concatenate(chunks).reshape(shape) for chunks, shape in zip(chunked_arrays, shapes, strict=True))
        )

    return jax.pure_callback(call_with_joined_chunks, result_shape, *map(_split_argument, arrays))


def _split_argument(array: Array) -> list[Array]:
    """Returns the flattened array as chunks that are safe to pass to a callback on the default backend."""
    byte_count = array.size * array.dtype.itemsize
    chunk_count = math.ceil(byte_count / _MAX_CPU_ARGUMENT_BYTES) if jax.default_backend() == "cpu" else 1
    return jnp.array_split(array.ravel(), max(chunk_count, 1))


def _require_cpu_backend(caller_name: str) -> None:
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        raise UserError(
            f"{caller_name} needs JAX's CPU backend, and JAX was started without it. Add it to JAX_PLATFORMS, as in "
            "JAX_PLATFORMS=cuda,cpu."
        ) from None
