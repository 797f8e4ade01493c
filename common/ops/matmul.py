"""Matrix products in the runtime's dtype.

The reference is `jnp.matmul`. XLA's CPU backend reaches bfloat16 hardware only in a product with a float32 result, so
a CPU always computes one.
"""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from common.runtime import Runtime


def get_precision(dtype: Any, runtime: Runtime) -> jax.lax.Precision:
    """Returns the fastest precision that keeps every bit of `dtype`.

    By default, TPUs and GPUs round float32 operands. A CPU never does, and HIGHEST disables its fast kernels for
    matrix-vector products, which makes decoding five times as slow.
    """
    return jax.lax.Precision.DEFAULT if dtype == jnp.bfloat16 or runtime.cpu else jax.lax.Precision.HIGHEST


def use_full_precision(runtime: Runtime) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `get_precision` also holds for float32 products outside this package."""
    return jax.default_matmul_precision(get_precision(jnp.float32, runtime).name.lower())


def get_output_dtype(runtime: Runtime) -> Any:
    """Returns the default dtype of a product's result."""
    return jnp.float32 if runtime.cpu else runtime.dtype


def matmul(
    a: Float[Array, "*batch m k"], b: Float[Array, "*batch k n"], runtime: Runtime, *, output_dtype: Any = None
) -> Float[Array, "*batch m n"]:
    """Returns `a @ b` for operands cast to `runtime.dtype`. `output_dtype` is float32, or None for the default."""
    a, b = a.astype(runtime.dtype), b.astype(runtime.dtype)
    if (output_dtype or get_output_dtype(runtime)) != runtime.dtype:
        return _matmul_to_float32(a, b)
    return jnp.matmul(a, b, precision=get_precision(runtime.dtype, runtime))


def project(
    x: Float[Array, "..."],
    kernel: Float[Array, "..."],
    runtime: Runtime,
    *,
    axis_count: int = 1,
    output_dtype: Any = None,
) -> Float[Array, "..."]:
    """Returns `jnp.tensordot(x, kernel, axis_count)`, computed as one two-dimensional `matmul`."""
    batch_shape, input_size = x.shape[:-axis_count], math.prod(x.shape[-axis_count:])
    output_shape = batch_shape + kernel.shape[axis_count:]
    x, kernel = tie_gradients(x.reshape(*batch_shape, input_size), kernel.reshape(input_size, -1), runtime)
    y = matmul(x.reshape(math.prod(batch_shape), input_size), kernel, runtime, output_dtype=output_dtype)
    return y.reshape(output_shape)


def tie_gradients(x: Array, kernel: Array, runtime: Runtime) -> tuple[Array, Array]:
    """Returns its operands, so that the backward pass computes their gradients together.

    Otherwise a CPU schedules every kernel's gradient last, and keeps the activations that they need until then.
    """
    return jax.lax.optimization_barrier((x, kernel)) if runtime.cpu and runtime.training else (x, kernel)


@jax.custom_vjp
def _matmul_to_float32(a: Array, b: Array) -> Array:
    """For bfloat16 operands."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _compute_operand_gradients(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    a, b = operands
    cotangent = cotangent.astype(a.dtype)  # Left in float32, it would promote both products to float32.
    return _matmul_to_float32(cotangent, b.mT).astype(a.dtype), _matmul_to_float32(a.mT, cotangent).astype(b.dtype)


_matmul_to_float32.defvjp(lambda a, b: (_matmul_to_float32(a, b), (a, b)), _compute_operand_gradients)
