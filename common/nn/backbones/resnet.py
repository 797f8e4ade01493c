"""ResNet (arXiv 1512.03385) with the stride on each bottleneck's 3x3 convolution.

The padding is zeroed wherever a kernel could reach it, so an image's features do not depend on the padded shape.
"""

import dataclasses
import functools
import math
import re

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from common.nn.backbones.base import BackboneModule, Images, Sizes, downsample_sizes, zero_padding
from common.nn.variables import Variables
from common.ops.convolution import FeatureMap, convolve, max_pool, relu
from common.runtime import Runtime
from common.spec import Backbone

NORM_EPSILON = 1e-5
BATCH_NORM_MOMENTUM = 0.9
MAX_NORM_GROUPS = 8


class ConvNorm(nn.Module):
    """A convolution and its normalization. Constant statistics are folded into the kernel."""

    features: int
    kernel_size: int
    norm: str  # As `Backbone.norm`.
    runtime: Runtime
    stride: int = 1
    dilation: int = 1
    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, x: FeatureMap, sizes: Sizes) -> FeatureMap:
        channel_shape = (self.features,)
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), kernel_shape)
        bias = self.param("bias", nn.initializers.zeros, channel_shape)

        def apply_kernel(kernel: Array, shift: Array | float = 0.0) -> FeatureMap:
            y = convolve(x, kernel, self.stride, self.dilation, self.runtime)
            return y + jnp.asarray(shift, y.dtype)

        if self.norm == "folded":
            return apply_kernel(kernel, bias)
        scale = self.param("scale", nn.initializers.constant(self.initial_scale), channel_shape)
        if self.norm != "group":
            running_mean = self.variable("batch_stats", "mean", jnp.zeros, channel_shape)
            running_variance = self.variable("batch_stats", "variance", jnp.ones, channel_shape)
            if self.norm == "frozen" or not self.runtime.training:
                factor, shift = _compute_affine_transform(scale, bias, running_mean.value, running_variance.value)
                return apply_kernel(kernel * factor, shift)

        y = apply_kernel(kernel)
        mean, variance = self._compute_statistics(y.astype(jnp.float32), downsample_sizes(sizes, self.stride))
        if self.norm == "batch" and not self.is_initializing():
            for running, current in ((running_mean, mean), (running_variance, variance)):
                running.value = BATCH_NORM_MOMENTUM * running.value + (1 - BATCH_NORM_MOMENTUM) * current
        factor, shift = _compute_affine_transform(scale, bias, mean, variance)
        return (y * factor + shift).astype(y.dtype)

    def _compute_statistics(self, y: FeatureMap, sizes: Sizes) -> tuple[Array, Array]:
        """Returns the mean and variance without the padding. Under jit, a sum over the batch covers all devices."""
        y = zero_padding(y, sizes)
        sums, location_counts = jnp.stack([y.sum((1, 2)), (y * y).sum((1, 2))]), sizes.prod(-1)
        if self.norm == "batch":
            mean, mean_square = sums.sum(1) / location_counts.sum().clip(1)
        else:
            group_count = math.gcd(MAX_NORM_GROUPS, self.features)
            moments = sums.reshape(2, y.shape[0], group_count, -1).mean(-1) / location_counts.clip(1)[:, None]
            mean, mean_square = moments.repeat(self.features // group_count, -1)[:, :, None, None]
        return mean, (mean_square - mean * mean).clip(0)


class Bottleneck(nn.Module):
    """A residual block of a 1x1, a 3x3 and a 1x1 convolution, with 4 * `width` output channels."""

    width: int
    stride: int
    dilation: int
    has_projection: bool
    norm: str
    runtime: Runtime

    @nn.compact
    def __call__(self, x: FeatureMap, sizes: Sizes) -> FeatureMap:
        runtime = self.runtime
        conv = functools.partial(ConvNorm, norm=self.norm, runtime=runtime)
        y = relu(zero_padding(conv(self.width, 1, name="conv1")(x, sizes), sizes), runtime)
        y = relu(conv(self.width, 3, stride=self.stride, dilation=self.dilation, name="conv2")(y, sizes), runtime)
        y = conv(4 * self.width, 1, initial_scale=0, name="conv3")(y, downsample_sizes(sizes, self.stride))
        if self.has_projection:
            x = conv(4 * self.width, 1, stride=self.stride, name="shortcut")(x, sizes)
        return runtime.shard_batch(relu((x + y).astype(runtime.dtype), runtime))


class ResNet(BackboneModule):
    """The backbone of kind "resnet"."""

    config: Backbone

    @nn.compact
    def __call__(self, images: Images, sizes: Sizes | None = None) -> FeatureMap:
        """Returns the last stage's feature maps. `images` are zero outside `sizes`; None means no padding."""
        config, runtime = self.config, self.runtime
        if sizes is None:
            sizes = jnp.broadcast_to(jnp.array(images.shape[1:3]), (len(images), 2))
        x = nn.relu(ConvNorm(config.width, 7, config.norm, runtime, stride=2, name="stem")(images, sizes))
        x = max_pool(zero_padding(x, downsample_sizes(sizes, 2)), config.pool_padding == "symmetric", runtime)
        sizes = downsample_sizes(sizes, 4)
        self.sow("intermediates", "pooled", x)

        for stage, block_count in enumerate(config.blocks):
            is_dilated = config.dilated and stage == len(config.blocks) - 1
            for block in range(block_count):
                stride = 2 if stage > 0 and block == 0 and not is_dilated else 1
                x = runtime.wrap_remat(Bottleneck)(
                    width=config.width * 2**stage,
                    stride=stride,
                    dilation=2 if is_dilated and block > 0 else 1,
                    has_projection=block == 0,
                    norm=config.norm,
                    runtime=runtime,
                    name=f"stage{stage + 1}_block{block}",
                )(x, sizes)
                sizes = downsample_sizes(sizes, stride)
        return x

    def is_frozen_parameter(self, name: str) -> bool:
        if not (match := re.search(r"/backbone/(?:stem|stage(\d+)_)", name)):
            return False
        is_frozen_norm = self.config.norm == "frozen" and not name.endswith("kernel")
        return is_frozen_norm or int(match[1] or 1) <= self.config.frozen_stages

    def uses_batch_statistics(self) -> bool:
        return self.config.norm == "batch"

    def get_inference_config(self) -> Backbone:
        return self.config if self.config.norm == "group" else dataclasses.replace(self.config, norm="folded")

    def prepare_inference_variables(self, variables: Variables) -> Variables:
        """Returns `variables` with the batch norm of each `ConvNorm` folded into its kernel and bias."""
        folded = dict(variables)
        for name in variables:
            if match := re.fullmatch(r"batch_stats/(.*/(?:stem|stage\d+_block\d+/\w+))/variance", name):
                params, stats = f"params/{match[1]}", f"batch_stats/{match[1]}"
                names = (f"{params}/scale", f"{params}/bias", f"{stats}/mean", f"{stats}/variance")
                factor, folded[f"{params}/bias"] = _compute_affine_transform(*map(folded.pop, names))
                folded[f"{params}/kernel"] = variables[f"{params}/kernel"] * factor
        return folded


def _compute_affine_transform(scale: Array, bias: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Returns the factor and the shift that are equivalent to a normalization with these statistics."""
    factor = scale * (variance + NORM_EPSILON) ** -0.5
    return factor, bias - mean * factor
