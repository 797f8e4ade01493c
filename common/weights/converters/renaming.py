"""Converts another library's tensors to Flax variables, with a table of rename rules."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from common.errors import UserError, format_list
from common.nn.variables import Variables

RenameRules = Sequence[tuple[str, str]]
"""Regular expressions and their replacements, applied in order to a tensor's name."""

_TORCH_RULES: RenameRules = [
    (r"\.", "/"),
    ("running_mean$", "mean"),
    ("running_var$", "variance"),
    (".*num_batches_tracked", ""),
]


def rename_tensors(tensors: Mapping[str, np.ndarray], rules: RenameRules) -> Variables:
    """Returns `tensors` in float32, renamed by `rules` and prefixed with their Flax collection.

    A tensor whose name becomes empty is dropped.
    """
    variables, duplicate_names = {}, []
    for original_name, tensor in tensors.items():
        name = original_name
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if name:
            name = ("batch_stats/" if name.endswith(("/mean", "/variance")) else "params/") + name
            if name in variables:
                duplicate_names.append(original_name)
            variables[name] = np.asarray(tensor, np.float32)
    if duplicate_names:
        raise UserError(
            f"The weights hold these tensors under two names: {format_list(duplicate_names)}. Remove the duplicates."
        )
    return variables


def convert_torch_tensors(
    tensors: Mapping[str, np.ndarray], rules: RenameRules, head_counts: Mapping[str, int]
) -> Variables:
    """Returns a PyTorch state dict as variables in Flax's layout.

    `rules` produce dotted module paths. `head_counts` has the number of attention heads of "encoder" and "decoder".
    """
    # A convolution and its norm become one module, so the norm's `weight` needs its own name first.
    tensors = {
        re.sub("weight$", "scale", name) if tensor.ndim == 1 else name: tensor for name, tensor in tensors.items()
    }
    variables = {}
    for name, tensor in rename_tensors(tensors, [*rules, *_TORCH_RULES]).items():
        if name.endswith("/weight"):
            name = name.removesuffix("weight") + "kernel"
            tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if name == "params/encoder/projection/kernel":  # A 1x1 convolution becomes a dense layer.
            tensor = tensor[0, 0]
        elif re.search("attention/(query|key|value)/", name):
            tensor = tensor.reshape(*tensor.shape[:-1], head_counts[name.split("/")[1]], -1)
        elif name.endswith("attention/output/kernel"):
            tensor = tensor.reshape(head_counts[name.split("/")[1]], -1, tensor.shape[-1])
        variables[name] = tensor
    return variables
