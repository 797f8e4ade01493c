"""DETR's set loss: class, L1 and GIoU terms on the matched queries of every decoder layer."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from common.boxes import compute_giou, to_corners
from common.method import LossTerms, Task
from detr_jax.matcher import match, matching_cost
from detr_jax.model import Predictions


def compute_normalizers(task: Task, targets: Mapping[str, Array]) -> LossTerms:
    """Returns the divisors of the loss: "classes", the sum of the queries' class weights, and "boxes", the box count.

    The sum needs no matching, since each matched object changes one query's weight from `no_object` to 1.
    """
    query_count, no_object_weight = task.spec.architecture.queries, task.settings.loss.no_object
    match_count = targets["count"].clip(max=query_count).sum()
    image_count = targets["example_mask"].sum()
    return {
        "classes": no_object_weight * query_count * image_count + (1 - no_object_weight) * match_count,
        "boxes": targets["count"].sum().clip(1),
    }


def compute_layer_losses(
    predictions: Predictions,
    targets: Mapping[str, Array],
    matched_queries: Int[Array, "layers batch objects"],
    no_object_weight: float,
) -> dict[str, Float[Array, " layers"]]:
    """Returns the terms "classes", "l1" and "giou" of each decoder layer, unweighted and summed over the batch.

    `matched_queries` is the result of `match`. `no_object_weight` scales the cross-entropy of unmatched queries.
    """
    query_count, no_object_label = predictions.logits.shape[2], predictions.logits.shape[3] - 1
    assignment = matched_queries[:, :, None] == jnp.arange(query_count)[:, None]  # layers, batch, queries, objects
    is_matched = assignment.any(-1)
    labels = jnp.where(is_matched, (assignment * targets["labels"][:, None]).sum(-1), no_object_label)
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(predictions.logits, labels)
    class_weights = jnp.where(is_matched, 1, no_object_weight) * targets["example_mask"][:, None]

    matched_boxes = jnp.take_along_axis(predictions.boxes, matched_queries.clip(0)[..., None], 2)
    l1_loss = jnp.abs(matched_boxes - targets["boxes"]).sum(-1)
    giou_loss = 1 - compute_giou(to_corners(matched_boxes), to_corners(targets["boxes"]))
    return {
        "classes": (class_weights * cross_entropy).sum((1, 2)),
        "l1": l1_loss.sum((1, 2), where=matched_queries >= 0),
        "giou": giou_loss.sum((1, 2), where=matched_queries >= 0),
    }


def compute_loss(
    task: Task, outputs: Predictions, targets: Mapping[str, Array], normalizers: LossTerms, mesh: Mesh | None = None
) -> LossTerms:
    """Returns the terms "classes", "l1" and "giou", each weighted, normalized and summed over the decoder layers.

    `targets` is a batch of results of `encode_targets`. `normalizers` cover the entire step, of which it may be a part.
    """
    weights = dataclasses.asdict(task.settings.loss)
    cost = matching_cost(outputs, targets["boxes"], targets["labels"], weights)
    layer_losses = compute_layer_losses(outputs, targets, match(cost, targets["count"], mesh), weights["no_object"])
    return {
        name: weights[name] * losses.sum() / normalizers["classes" if name == "classes" else "boxes"]
        for name, losses in layer_losses.items()
    }
