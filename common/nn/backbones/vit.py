"""The patch embedding of the Vision Transformer (arXiv 2010.11929). Its layers are in `common.nn.pre_norm`."""

from typing import Any

import flax.linen as nn

from common.nn.backbones.base import Images
from common.nn.layers import make_dense
from common.ops.convolution import FeatureMap
from common.runtime import Runtime


class PatchEmbedding(nn.Module):
    """A linear map of each square patch to `width` channels. Pixels past the last complete patch are dropped."""

    patch_size: int
    width: int
    runtime: Runtime = Runtime()

    @nn.compact
    def __call__(self, images: Images) -> FeatureMap:
        side = self.patch_size
        rows, columns = images.shape[1] // side, images.shape[2] // side
        patches = images[:, : rows * side, : columns * side].reshape(-1, rows, side, columns, side, 3)

        def initialize_kernel(key: Any, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Any:
            """Uses the fan-out of the equivalent convolution, instead of that of the flattened `shape`."""
            return nn.initializers.xavier_uniform()(key, (side, side, 3, self.width), dtype)

        projection = make_dense(self.width, self.runtime, initialize_kernel, axis_count=3, name="projection")
        return projection(patches.swapaxes(2, 3))
