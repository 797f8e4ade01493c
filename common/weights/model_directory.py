"""Reads and encodes model directories: config.json and model.safetensors, in float32 with batch norm unfolded."""

import dataclasses
import json
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from etils import epath

from common.data.provenance import Provenance
from common.nn.variables import Variables
from common.spec import Classes, Preprocessing, Spec
from common.system.files import encode_json, read_json
from common.system.outputs import is_run_directory
from common.weights.migrations import FORMAT_VERSION, migrate_model, migrate_run, require_fields
from common.weights.pretrained import PretrainedWeights
from common.weights.tensors import TENSOR_FILE, read_tensors


def read_model_directory(directory: epath.Path, config: dict[str, Any]) -> PretrainedWeights:
    """Returns the model in `directory`. `config` is the content of its config.json, in any format version."""
    config_path, run_config_path = directory / "config.json", directory.parent / "config.json"
    config = migrate_model(config, config_path)
    needs_run_config = not config["provenance"] and directory.name == "model" and is_run_directory(directory.parent)
    return dataclasses.replace(
        parse_spec(config, config_path),
        variables=read_tensors(directory),
        threshold=config["threshold"],
        provenance=Provenance.from_json(config["provenance"]) if config["provenance"] else None,
        run_record=migrate_run(read_json(run_config_path), run_config_path) if needs_run_config else None,
    )


def parse_spec(fields: dict[str, Any], path: epath.Path) -> PretrainedWeights:
    """Returns weights without variables for `fields`, a result of `serialize_spec` that was read from `path`."""
    for section, section_type in (("preprocessing", Preprocessing), ("classes", Classes)):
        expected_names = [field.name for field in dataclasses.fields(section_type)]
        require_fields(fields[section], expected_names, f"{path}, in {section},")
    return PretrainedWeights(
        kind=fields["detector"],
        architecture=fields["architecture"],
        preprocessing=fields["preprocessing"],
        variables={},
        classes=msgspec.convert(fields["classes"], Classes),
        class_rows=tuple(fields["class_rows"]),
        decoding=fields["decoding"],
        config_path=str(path),
    )


def serialize_spec(spec: Spec) -> dict[str, Any]:
    """Returns every field of `spec` in JSON's types, so that it compares equal to a stored spec."""
    return json.loads(msgspec.json.encode(dataclasses.asdict(spec)))  # On a dataclass, msgspec may omit defaults.


def encode_model_files(
    spec: Spec,
    variables: Variables,
    threshold: float | None = None,
    provenance: Provenance | None = None,
    validation: dict[str, Any] | None = None,
) -> dict[str, bytes]:
    """Returns the files of a model directory by name. config.json is last, since it marks the directory as complete.

    `threshold` is the default score threshold. `validation` has the step and score at which training kept the weights.
    """
    tensors = {name: np.asarray(value, np.float32, order="C") for name, value in variables.items()}
    config = {
        "format_version": FORMAT_VERSION,
        **serialize_spec(spec),
        "threshold": threshold,
        "validation": validation,
        "provenance": provenance.to_json() if provenance else None,
    }
    return {TENSOR_FILE: safetensors.numpy.save(tensors), "config.json": encode_json(config)}
