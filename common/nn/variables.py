"""A model's variables as a flat dictionary, and as the nested one that Flax takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util
from jaxtyping import Float, Int

Variables = dict[str, Any]
"""Arrays by path, such as "params/encoder/backbone/stem/kernel"."""


def flatten_variables(tree: Any) -> Variables:
    """Returns the arrays of the nested dictionary `tree` by path."""
    return traverse_util.flatten_dict(tree, sep="/")


def unflatten_variables(variables: Mapping[str, Any]) -> Any:
    """Returns `variables` as the nested dictionary that a Flax module's `apply` takes."""
    return traverse_util.unflatten_dict(dict(variables), sep="/")


def make_init_inputs() -> tuple[Float[np.ndarray, "1 64 64 3"], Int[np.ndarray, "1 2"]]:
    """Returns `images` and `sizes` for a detector module's `init`. No variable's shape depends on them."""
    return np.zeros((1, 64, 64, 3), np.float32), np.full((1, 2), 64, np.int32)
