"""Pix2Seq in JAX: `load` a detector, or `train` one."""

import importlib.util
import os

# A user's module named `common` may shadow ours, so this check cannot live there.
_common_origin = getattr(importlib.util.find_spec("common"), "origin", None) or ""
if not os.path.exists(os.path.join(os.path.dirname(_common_origin), "method.py")):
    raise ImportError(f"{_common_origin} shadows this package's `common`. Rename it, or run from another directory.")

from common.api import Api  # noqa: E402

_api = Api("pix2seq")
load, train, load_config = _api.load, _api.train, _api.load_config

__all__ = ["load", "load_config", "train"]
