"""Converts the output of DETR's last decoder layer to detections, with no score threshold and no NMS."""

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from common.boxes import to_corners
from common.method import BatchDetections, PyTree
from common.nn.detr_encoder import compute_grid
from common.spec import Spec
from detr_jax.model import Predictions


def select_best_classes(predictions: Predictions, class_rows: tuple[int, ...]) -> BatchDetections:
    """Returns each query's box and its most probable class among `class_rows`. The softmax includes "no object"."""
    probabilities = jax.nn.softmax(predictions.logits[-1])[..., np.array(class_rows)]
    return BatchDetections(to_corners(predictions.boxes[-1]), probabilities.max(-1), probabilities.argmax(-1))


def predict(
    spec: Spec,
    module: nn.Module,
    variables: PyTree,
    images: Float[Array, "batch height width 3"],
    sizes: Int[Array, "batch 2"],
    key: Array,
    attention: bool = False,
) -> BatchDetections:
    """Returns one detection per query for normalized `images`, whose unpadded heights and widths are `sizes`.

    With `attention`, the result includes the last decoder layer's cross-attention weights. `key` is unused.
    """
    predictions, collections = module.apply(variables, images, sizes, mutable=["attention"] if attention else [])
    detections = select_best_classes(predictions, spec.class_rows)
    if not attention:
        return detections
    last_layer = collections["attention"]["decoder"][f"layer{spec.architecture.decoder.layers - 1}"]
    [attention_weights] = last_layer["cross_attention"]["weights"]
    backbone = spec.architecture.backbone
    grid = compute_grid(backbone, sizes, images.shape[1:3])
    return detections._replace(attention=attention_weights[:, :, None], grid=grid, stride=backbone.stride)
