"""A primed model's dense detection head, and the auxiliary losses that train it.

As in FCOS (arXiv 1904.01355), each feature-map location predicts the object nearest to it: an objectness logit, the
offsets from the location to the four box edges, and a class embedding. These dense predictions are the first
`DENSE_CHANNELS` channels of the bridge's projection, so inference has no layer that the Pix2Seq paper lacks.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from common.boxes import compute_giou, to_centred
from common.method import LossTerms

CLASS_EMBEDDING_WIDTH = 24
DENSE_CHANNELS = 5 + CLASS_EMBEDDING_WIDTH
OBJECTNESS_CHANNEL = 0
BOX_CHANNELS = slice(1, 5)  # The corners (x0, y0, x1, y1), minus the location's center.
CLASS_CHANNELS = slice(5, DENSE_CHANNELS)
LOGIT_SCALE = 4.0  # Converts the objectness and class channels to logits.
BOX_SCALE = 0.05  # Converts the box channels to fractions of the image size.

_BOX_LOSS_MARGIN = 0.3  # In center radii: how far the box loss extends beyond the positive objectness targets.


class DenseOutputs(NamedTuple):
    """The dense predictions, and the geometry of their locations as (x, y) in the units of the boxes."""

    predictions: Float[Array, "batch locations channels"]
    centers: Float[Array, "batch locations 2"]
    spacing: Float[Array, "batch 2"]  # The distance between adjacent locations.
    is_valid: Bool[Array, "batch locations"]  # False for padding.


def make_class_embeddings(class_count: int) -> Float[np.ndarray, "classes width"]:
    """Returns a fixed unit vector for each class: one-hot for the first `CLASS_EMBEDDING_WIDTH`, and then random."""
    embeddings = np.random.default_rng(0).standard_normal((class_count, CLASS_EMBEDDING_WIDTH))
    embeddings[:CLASS_EMBEDDING_WIDTH] = np.eye(CLASS_EMBEDDING_WIDTH)[:class_count]
    return (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)


def compute_center_radius[Lengths: (np.ndarray, Array)](box_sizes: Lengths, spacing: Lengths) -> Lengths:
    """Returns the unit of distance from a box's center along x and y.

    It is the `spacing` of the locations, or more for a large box, whose center is harder to localize.
    """
    return box_sizes.__array_namespace__().maximum(0.15 * box_sizes, spacing)


def compute_objectness_target[Distances: (np.ndarray, Array)](distances: Distances) -> Distances:
    """Returns the soft objectness target at `distances` center radii from an object's center.

    It falls linearly from 1 at 0.7 to 0 at 1.2. The location nearest to a center is never farther than 0.71.
    """
    return ((1.2 - distances) / 0.5).clip(0, 1)


def compute_dense_losses(outputs: DenseOutputs, targets: Mapping[str, Array], class_slots: int) -> LossTerms:
    """Returns the classification loss `cell_classes` and the box loss `cell_boxes`, summed over the batch.

    `targets` has the `boxes`, `labels` and `count` of `sequences.encode_targets`.
    """
    distances, object_indices = _assign_locations(outputs, targets["boxes"], targets["count"])
    target_boxes = jnp.take_along_axis(targets["boxes"], object_indices[..., None], 1)
    target_labels = jnp.take_along_axis(targets["labels"], object_indices, 1)

    outputs = outputs._replace(predictions=outputs.predictions.astype(jnp.float32))
    class_losses = _compute_class_losses(outputs, compute_objectness_target(distances), target_labels, class_slots)
    box_losses = _compute_box_losses(outputs, target_boxes)
    return {
        "cell_classes": class_losses.sum(where=outputs.is_valid),
        "cell_boxes": (compute_objectness_target(distances - _BOX_LOSS_MARGIN) * box_losses).sum(),
    }


def _assign_locations(
    outputs: DenseOutputs, boxes: Float[Array, "batch objects 4"], object_counts: Int[Array, " batch"]
) -> tuple[Float[Array, "batch locations"], Int[Array, "batch locations"]]:
    """Returns the distance in center radii from each location to the nearest object's center, and that object's index.

    The distance is infinite for padding, and in an image without objects.
    """
    centered_boxes = to_centred(boxes)[:, None]
    offsets = outputs.centers[:, :, None] - centered_boxes[..., :2]
    offsets /= compute_center_radius(centered_boxes[..., 2:], outputs.spacing[:, None, None])
    is_object = jnp.arange(boxes.shape[1]) < object_counts[:, None, None]
    distances = jnp.where(is_object & outputs.is_valid[..., None], jnp.linalg.norm(offsets, axis=-1), jnp.inf)
    return distances.min(-1), distances.argmin(-1)


def _compute_class_losses(
    outputs: DenseOutputs, objectness_targets: Array, target_labels: Array, class_slots: int
) -> Float[Array, "batch locations"]:
    """Returns the cross-entropy over the classes and the background, plus the binary cross-entropy of objectness."""
    objectness_logits = LOGIT_SCALE * outputs.predictions[..., OBJECTNESS_CHANNEL]
    class_embeddings = make_class_embeddings(class_slots)
    logits = objectness_logits[..., None] + LOGIT_SCALE * outputs.predictions[..., CLASS_CHANNELS] @ class_embeddings.T
    target_logits = jnp.take_along_axis(logits, target_labels[..., None], -1)[..., 0]
    # The background has logit 0 and target 1 - objectness. It corresponds to the decoder's NOISE token.
    cross_entropy = jnp.logaddexp(jax.nn.logsumexp(logits, -1), 0) - objectness_targets * target_logits
    return cross_entropy + optax.sigmoid_binary_cross_entropy(objectness_logits, objectness_targets)


def _compute_box_losses(outputs: DenseOutputs, target_boxes: Array) -> Float[Array, "batch locations"]:
    """Returns the GIoU loss, plus the L1 loss relative to the size of the target box."""
    boxes = jnp.tile(outputs.centers, 2) + BOX_SCALE * outputs.predictions[..., BOX_CHANNELS]
    target_sizes = jnp.tile(jnp.maximum(target_boxes[..., 2:] - target_boxes[..., :2], outputs.spacing[:, None]), 2)
    return 1 - compute_giou(boxes, target_boxes) + (jnp.abs(boxes - target_boxes) / target_sizes).mean(-1)
