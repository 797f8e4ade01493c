"""Adapts DETR to a dataset: the number of queries and classes, and the pretrained weights for them."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float

from common.errors import UserError
from common.nn.variables import Variables
from common.spec import Spec
from common.weights.pretrained import PretrainedWeights
from common.weights.transfer import find_shared_class_rows, load_matching_parameters
from detr_jax.model import Detr, DetrArchitecture


def fit_capacity(
    requested: PretrainedWeights, max_object_count: int, pretrained: PretrainedWeights | None
) -> PretrainedWeights:
    """Returns `requested` with a class slot for each class, and at least `max_object_count` queries.

    `requested` describes the configured model, and has no variables. `max_object_count` is per image.
    """
    if pretrained and pretrained.kind not in ("detr", "resnet"):
        raise UserError(f"DETR starts from DETR or ResNet weights, and these are {pretrained.kind} weights.")
    query_count = requested.architecture.get("queries", DetrArchitecture.queries)
    if query_count < max_object_count:
        query_count = math.ceil(1.25 * max_object_count)  # Without a surplus, no query could specialize.
    capacity = {"class_slots": len(requested.classes), "queries": query_count}
    return dataclasses.replace(requested, architecture=requested.architecture | capacity)


def transfer_weights(spec: Spec, initial_variables: Variables, pretrained: PretrainedWeights) -> Variables:
    """Returns `initial_variables` with the values of `pretrained`, whose queries and class head are resized to `spec`.

    ResNet weights replace only the backbone. Variables that a custom module adds to `Detr` keep their initial values.
    """
    variables = dict(pretrained.variables)
    for name, value in pretrained.variables.items():
        if name == "params/decoder/queries":
            variables[name] = _resize_queries(value, spec.architecture.queries)
        elif name in ("params/class_head/kernel", "params/class_head/bias"):
            variables[name] = _resize_class_head(value, spec, pretrained)
    prefix = "encoder/backbone/" if pretrained.kind == "resnet" else ""
    return load_matching_parameters(initial_variables, variables, [prefix], Detr(spec.architecture))


def _resize_queries(old_queries: Float[np.ndarray, "old width"], query_count: int) -> Float[np.ndarray, "new width"]:
    """Returns `query_count` queries. Added ones are perturbed copies, since random ones are out of distribution."""
    queries = old_queries[np.arange(query_count) % len(old_queries)]
    added_queries = queries[len(old_queries) :]
    added_queries += 0.1 * old_queries.std() * np.random.default_rng(0).standard_normal(added_queries.shape)
    return queries


def _resize_class_head(
    tensor: Float[np.ndarray, "*width old"], spec: Spec, pretrained: PretrainedWeights
) -> Float[np.ndarray, "*width new"]:
    """Returns the kernel or bias for the classes of `spec`.

    "No object" and the classes that `pretrained` has by name keep their rows. A new class gets the mean class row.
    """
    old_head = tensor.T
    mean_row = old_head[list(pretrained.class_rows)].mean(0, keepdims=True)
    new_head = np.repeat(mean_row, spec.architecture.class_slots + 1, 0)
    new_rows, old_rows = find_shared_class_rows(spec, pretrained)
    new_head[new_rows], new_head[-1] = old_head[old_rows], old_head[-1]
    return new_head.T
