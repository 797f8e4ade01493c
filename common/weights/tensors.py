"""Reads the safetensors of a model directory: one file, or the shards that an index lists."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from etils import epath

from common.errors import UserError
from common.system.files import read_json

TENSOR_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# `safetensors.numpy` has no bfloat16. The integer tensors are batch norm's step counters.
_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "I64": np.int64,
    "I32": np.int32,
}


def list_shards(index_path: epath.Path) -> list[str]:
    """Returns the names of the files that a sharded checkpoint's index refers to."""
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{index_path} has no weight_map, so its shards are unknown.")
    return sorted({epath.Path(name).name for name in weight_map.values()})


def read_tensors(directory: epath.Path) -> dict[str, np.ndarray]:
    """Returns every tensor in `directory` by name, in its stored dtype."""
    is_sharded = not (directory / TENSOR_FILE).exists() and (directory / INDEX_FILE).exists()
    file_names = list_shards(directory / INDEX_FILE) if is_sharded else [TENSOR_FILE]
    return {name: tensor for file_name in file_names for name, tensor in _read_file(directory / file_name).items()}


def _read_file(path: epath.Path) -> dict[str, np.ndarray]:
    try:
        entries = safetensors.deserialize(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: it is missing or corrupt ({error}).") from None
    if unsupported := {entry["dtype"] for _, entry in entries} - _DTYPES.keys():
        raise UserError(
            f"{path} has tensors of dtype {min(unsupported)}. Save the model in float32, float16 or bfloat16."
        )
    return {
        name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"]) for name, entry in entries
    }
