"""Initializes a new model from pretrained weights, whose classes, capacity or set of parameters may differ."""

from collections.abc import Collection

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Int

from common.data.class_names import join_classes
from common.errors import UserError, format_list
from common.nn.variables import Variables, flatten_variables, make_init_inputs
from common.spec import Spec
from common.system.logging import logger
from common.weights.pretrained import PretrainedWeights, require_matching_shapes


def find_shared_class_rows(
    spec: Spec, pretrained: PretrainedWeights
) -> tuple[Int[np.ndarray, " classes"], Int[np.ndarray, " classes"]]:
    """Returns the output rows, in `spec` and in `pretrained`, of the classes whose names both have."""
    try:
        old_labels = join_classes(spec.classes, pretrained.classes)
    except UserError:  # No name matches, which is an error only in evaluation.
        old_labels = []
    row_pairs = [
        (spec.class_rows[new_label], pretrained.class_rows[old_label])
        for new_label, old_label in enumerate(old_labels)
        if old_label is not None
    ]
    new_rows, old_rows = np.array(row_pairs, int).reshape(-1, 2).T
    return new_rows, old_rows


def load_matching_parameters(
    initial_variables: Variables,
    pretrained_variables: Variables,
    prefixes: Collection[str],
    stock_module: nn.Module | None = None,
) -> Variables:
    """Returns `initial_variables` with the pretrained values under the module paths `prefixes`, such as "encoder/".

    Under those paths, both must have the same names and shapes, or a `UserError` lists the differences.

    `stock_module` is the detector's own module for the same architecture. A variable that neither it nor the weights
    have was added by a custom `Method.build`, and keeps its initial value. Without `stock_module`, none may be added.
    """
    expected = _select_variables(initial_variables, prefixes)
    actual = {
        name: value
        for name, value in _select_variables(pretrained_variables, prefixes).items()
        if name in expected or not _is_optional(name)
    }
    missing_names = expected.keys() - actual.keys()
    added_names = missing_names - list_variable_names(stock_module) if missing_names and stock_module else set()
    require_matching_shapes({name: value for name, value in expected.items() if name not in added_names}, actual)
    if added_names:
        names = format_list(sorted(added_names), len(added_names))
        logger.info(f"These variables are not in the pretrained weights, and start from their initial values: {names}.")
    return initial_variables | actual


def list_variable_names(module: nn.Module) -> set[str]:
    """Returns the flat names of the variables of `module`, which takes (images, sizes). Nothing is compiled."""
    return set(flatten_variables(jax.eval_shape(module.init, jax.random.key(0), *make_init_inputs())))


def _select_variables(variables: Variables, prefixes: Collection[str]) -> Variables:
    """Returns the variables of any collection whose module path starts with one of `prefixes`."""
    return {name: value for name, value in variables.items() if name.partition("/")[2].startswith(tuple(prefixes))}


def _is_optional(name: str) -> bool:
    """Returns whether a model may leave this variable unused: group norm has no statistics, and C4 no last stage."""
    return name.startswith("batch_stats/") or "/stage4_" in name
