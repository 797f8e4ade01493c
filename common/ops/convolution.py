"""Convolution, ReLU and max pooling: JAX's own operation as the reference, and the faster form on a CPU."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from common.ops.matmul import get_precision, project, tie_gradients
from common.ops.winograd import convolve_3x3
from common.runtime import Runtime

FeatureMap = Float[Array, "batch rows columns channels"]


def get_kernel_dtype(shape: tuple[int, ...], runtime: Runtime) -> Any:
    """Returns the dtype in which a dense or convolution kernel of this `shape` is applied.

    A CPU reaches bfloat16 hardware only in a matrix product, so its convolutions larger than 1x1 are float32.
    """
    return jnp.float32 if runtime.cpu and len(shape) == 4 and shape[0] > 1 else runtime.dtype


def convolve(
    x: FeatureMap, kernel: Float[Array, "size size inputs outputs"], stride: int, dilation: int, runtime: Runtime
) -> FeatureMap:
    """Returns the convolution of `x`, zero-padded equally on both sides. Flax's "SAME" is asymmetric at stride 2."""
    kernel_size = len(kernel)
    if runtime.cpu and kernel_size == 1:
        return project(x[:, ::stride, ::stride], kernel[0, 0], runtime)
    dtype = get_kernel_dtype(kernel.shape, runtime)
    x, kernel = (operand.astype(dtype) for operand in tie_gradients(x, kernel, runtime))
    # With few channels or few locations, transforming the features or the kernel costs more than it saves.
    if (
        runtime.cpu
        and (kernel_size, stride, dilation) == (3, 1, 1)
        and 64 <= x.shape[-1] <= math.prod(x.shape[:-1]) // 2
    ):
        return convolve_3x3(x, kernel)
    margin = dilation * (kernel_size // 2)
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(stride, stride),
        padding=[(margin, margin)] * 2,
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_precision(dtype, runtime),
    )


def relu(x: FeatureMap, runtime: Runtime) -> FeatureMap:
    """Returns `nn.relu(x)`."""
    return _materialize_relu(x) if runtime.cpu and runtime.training else nn.relu(x)


@jax.custom_jvp
def _materialize_relu(x: Array) -> Array:
    """Its gradient reads the output. Otherwise a CPU also keeps the input, and sums all earlier residuals again."""
    return jax.lax.optimization_barrier(jnp.maximum(x, 0))


_materialize_relu.defjvps(lambda tangent, y, _: jnp.where(y > 0, tangent, 0))


def max_pool(x: FeatureMap, is_symmetric: bool, runtime: Runtime) -> FeatureMap:
    """Returns the 3x3 max pool at stride 2 of a non-negative `x`.

    `is_symmetric` pads both ends of each side, as PyTorch does. TensorFlow pads an even side only at its end.
    """
    rows, columns = x.shape[1:3]
    padding = [(1 if is_symmetric else side % 2, 1) for side in (rows, columns)]
    if not runtime.cpu:
        return nn.max_pool(x, (3, 3), (2, 2), padding)
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])  # A CPU differentiates slices several times faster than windows.
    x = jnp.maximum(jnp.maximum(x[:, :rows:2], x[:, 1 : rows + 1 : 2]), x[:, 2 : rows + 2 : 2])
    return jnp.maximum(jnp.maximum(x[:, :, :columns:2], x[:, :, 1 : columns + 1 : 2]), x[:, :, 2 : columns + 2 : 2])
