"""The interface of a backbone, and helpers for feature maps of padded images."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from common.images.preprocessing import make_padding_mask
from common.nn.variables import Variables
from common.ops.convolution import FeatureMap
from common.runtime import Runtime
from common.spec import BackboneConfig

Images = Float[Array, "batch height width 3"]
"""Normalized images, each in the top left corner of the padded shape."""

Sizes = Int[Array, "batch 2"]
"""The height and width of each example without its padding. Both are 0 for a padding example."""


class BackboneModule(nn.Module):
    """The base of every backbone's module. A subclass defines `__call__`; the other methods are optional.

    They receive only the backbone's own variables, by full name, such as "params/encoder/backbone/stem/kernel".
    """

    config: Any  # An instance of the `BackboneConfig` subclass that the module is registered with.
    runtime: Runtime = Runtime()

    def __call__(self, images: Images, sizes: Sizes) -> FeatureMap:
        """Returns each image's feature map, with one location for every `config.stride` pixels, rounded up.

        For the features not to depend on the padded shape, call `zero_padding` before each spatial operation.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`.")

    def is_frozen_parameter(self, name: str) -> bool:
        """Returns whether training leaves the parameter `name` unchanged."""
        return False

    def uses_batch_statistics(self) -> bool:
        """Returns whether training normalizes over the batch. It is ignored in a model without "batch_stats"."""
        return True

    def get_inference_config(self) -> BackboneConfig:
        """Returns the config of the module that takes the result of `prepare_inference_variables`."""
        return self.config

    def prepare_inference_variables(self, variables: Variables) -> Variables:
        """Returns `variables` after the work that each inference call would otherwise repeat."""
        return variables


def downsample_sizes(sizes: Sizes, stride: int) -> Sizes:
    """Returns `sizes` after an operation with this `stride`, rounded up."""
    return -(-sizes // stride)


def zero_padding(x: FeatureMap, sizes: Sizes) -> FeatureMap:
    """Returns `x` with zeros outside each example's `sizes`, which count feature-map locations."""
    return jnp.where(make_padding_mask(sizes, *x.shape[1:3])[..., None], x, 0)
