"""The format-independent result of reading weights, and the check of their tensors against a model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from common.data.provenance import Provenance
from common.errors import UserError, format_list
from common.nn.variables import Variables
from common.spec import Classes


@dataclasses.dataclass(frozen=True)
class PretrainedWeights:
    """Variables and their metadata, not yet validated against a detector.

    `architecture` and `preprocessing` have only the fields that the weights determine: for a backbone, a few.
    """

    kind: str  # A detector's name, or "resnet" or "vit" for a backbone alone.
    architecture: dict[str, Any]
    preprocessing: dict[str, Any]
    variables: Variables
    classes: Classes = dataclasses.field(default_factory=lambda: Classes((), ()))
    class_rows: tuple[int, ...] = ()  # Each class's row in the output layer.
    decoding: dict[str, float] = dataclasses.field(default_factory=dict)
    threshold: float | None = None  # The default score threshold.
    provenance: Provenance | None = None
    config_path: str = ""  # Set for a model or run directory, in whose config an unknown field is an error.
    run_record: dict[str, Any] | None = None  # The config of the enclosing run, if the model has no `provenance`.


def require_matching_shapes(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    """Raises one `UserError` that lists the tensors that `actual` lacks, has in excess, or has in another shape."""
    mismatches = {
        "missing": sorted(expected.keys() - actual.keys()),
        "not used": sorted(actual.keys() - expected.keys()),
        "of another shape": [
            f"{name} is {np.shape(actual[name])}, not {expected[name].shape}"
            for name in expected
            if name in actual and np.shape(actual[name]) != expected[name].shape
        ],
    }
    lines = [f"  {len(names)} {kind}: {format_list(names, 3, '; ')}" for kind, names in mismatches.items() if names]
    if lines:
        hint = "Use the config and `method` that produced the weights. The `finetune` config adopts their architecture."
        raise UserError("\n".join(["The weights do not fit the model. Tensors:", *lines, hint]))
