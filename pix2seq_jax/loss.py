"""Pix2Seq's loss: weighted next-token cross-entropy, plus the dense losses for a primed model."""

from collections.abc import Mapping

import optax
from jax.sharding import Mesh
from jaxtyping import Array

from common.method import LossTerms, Task
from pix2seq_jax.dense_head import compute_dense_losses
from pix2seq_jax.model import Outputs


def compute_normalizers(task: Task, targets: Mapping[str, Array]) -> LossTerms:
    """Returns the total weight of the `tokens` and the number of `objects` in `targets`. Neither is ever zero."""
    return {"tokens": targets["weights"].sum() + 1e-9, "objects": targets["count"].sum().clip(1)}


def compute_loss(
    task: Task, outputs: Outputs, targets: Mapping[str, Array], normalizers: LossTerms, mesh: Mesh | None = None
) -> LossTerms:
    """Returns the term `tokens`, and for a primed model also `cell_classes` and `cell_boxes`.

    `normalizers` are those of the entire step, so the terms of shards and microbatches add up.
    """
    architecture = task.spec.architecture
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(outputs.logits, targets["targets"])
    terms = {"tokens": (targets["weights"] * cross_entropy).sum() / normalizers["tokens"]}
    if architecture.primed and outputs.dense_outputs is not None:
        dense_losses = compute_dense_losses(outputs.dense_outputs, targets, architecture.tokenizer.class_slots)
        terms |= {name: total / normalizers["objects"] for name, total in dense_losses.items()}
    return terms
