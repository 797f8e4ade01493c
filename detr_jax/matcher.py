"""Bipartite matching of queries to objects (section 3.1 of the paper), solved by SciPy on the host."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from common.boxes import compute_giou, to_corners
from common.ops.callback import call_on_host
from common.runtime import Runtime
from detr_jax.model import Predictions


def matching_cost(
    predictions: Predictions,
    boxes: Float[Array, "batch objects 4"],
    labels: Int[Array, "batch objects"],
    weights: Mapping[str, float],
) -> Float[Array, "layers batch queries objects"]:
    """Returns the cost of each pair of query and object: equation 2, with the probability instead of its logarithm.

    `boxes` are normalized (cx, cy, w, h), `labels` are rows of the class head, and `weights` has the keys "classes",
    "l1" and "giou".
    """
    probabilities = jnp.take_along_axis(jax.nn.softmax(predictions.logits), labels[None, :, None], -1)
    predicted_boxes, target_boxes = predictions.boxes[:, :, :, None], boxes[:, None]
    l1 = jnp.abs(predicted_boxes - target_boxes).sum(-1)
    giou = compute_giou(to_corners(predicted_boxes), to_corners(target_boxes))
    return weights["l1"] * l1 - weights["giou"] * giou - weights["classes"] * probabilities


def match(
    cost: Float[Array, "layers batch queries objects"], counts: Int[Array, " batch"], mesh: Mesh | None = None
) -> Int[Array, "layers batch objects"]:
    """Returns the index of each object's query in the assignment of minimum `cost`, or -1 if the object has none.

    Only the first `counts` objects of each image are matched. `mesh` is the mesh over which the batch is sharded.
    """
    # SciPy raises on NaN. A non-finite prediction still makes the loss non-finite, and training skips that step.
    cost = jnp.nan_to_num(jax.lax.stop_gradient(cost), posinf=0, neginf=0)
    # Each device matches its own images. Otherwise the callback would gather the entire batch.
    return Runtime(mesh=mesh).map_shards(_match_shard, in_axes=(1, 0), out_axis=1)(cost, counts)


def _match_shard(cost: Array, counts: Array) -> Array:
    """Matches all layers and images of a shard in one callback."""
    layer_count, batch_size, _, object_count = cost.shape
    result_shape = jax.ShapeDtypeStruct((layer_count, batch_size, object_count), jnp.int32)
    return call_on_host(_solve_assignments, result_shape, cost, jnp.asarray(counts), caller_name="DETR's matcher")


def _solve_assignments(cost: np.ndarray, counts: np.ndarray) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment  # Slow to import, and inference never needs it.

    layer_count, batch_size, _, object_count = cost.shape
    matched_queries = np.full((layer_count, batch_size, object_count), -1, np.int32)
    for layer, image in np.ndindex(layer_count, batch_size):
        query_indices, object_indices = linear_sum_assignment(cost[layer, image, :, : counts[image]])
        matched_queries[layer, image, object_indices] = query_indices
    return matched_queries
