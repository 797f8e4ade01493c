"""All knowledge of older formats of run and model directories. Files are migrated in memory and never rewritten."""

import collections
import copy
import hashlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from etils import epath

from common.data.provenance import Provenance
from common.data.records import Dataset, Record, get_representative_records
from common.data.splits import Splits, list_training_splits
from common.data.validation.checks import inspect_dataset
from common.errors import UserError, format_list
from common.spec import Classes

FORMAT_VERSION = 3
_SPEC_FIELDS = ("detector", "architecture", "preprocessing", "classes", "class_rows", "decoding")
_MODEL_FIELDS = ("format_version", *_SPEC_FIELDS, "threshold", "validation", "provenance")
_RUN_FIELDS = ("format_version", "config", "spec", "request", "data_fingerprint", "versions", "provenance", "examples")

# Version 1 omitted these at their defaults, or did not have them.
_V1_PREPROCESSING = {
    "resize": "short_side",
    "size": 800,
    "max_aspect": 1333 / 800,
    "antialias": True,
    "mean": [0.485, 0.456, 0.406],
    "deviation": [0.229, 0.224, 0.225],
    "padding": 0.3,
    "boxes_relative_to": "picture",
    "sixteen_bit": "divide",
}


# The (old, new) defaults of DETR's `finetune` that changed after release 0.1.0.
_V1_FINETUNE_DEFAULTS = {
    "learning_rate": (2e-4, 1e-4),
    "optimizer.factors": ([["backbone", 0.25], ["class_head", 10.0]], [["class_head", 20.0]]),
    "loss.classes": (1.0, 4.0),
}
_V2_OPTIMIZER_NAMES = {"count": "updates", "mu": "first_moments", "nu": "second_moments"}


def migrate_model(config: dict[str, Any], path: epath.Path) -> dict[str, Any]:
    """Returns the content of the model config at `path` in the current format."""
    version = _get_version(config, path)
    if version < 2:
        config = {"validation": None, **_migrate_v1_spec(config), "provenance": None}
    if version < 3:
        config = _migrate_v2_spec(config)
    require_fields(config, _MODEL_FIELDS, path)
    return config


def migrate_run(record: dict[str, Any], path: epath.Path) -> dict[str, Any]:
    """Returns the content of the run config at `path` in the current format. Version 1 has no `provenance`."""
    version, record = _get_version(record, path), copy.deepcopy(record)
    if version < 2:
        record |= {"spec": _migrate_v1_spec(record["spec"]), "provenance": None, "examples": None}
        _migrate_v1_configs(record)
    if version < 3:
        record["spec"] = _migrate_v2_spec(record["spec"])
        for name in ("config", "request"):
            record[name].pop("revised", None)
    require_fields(record, _RUN_FIELDS, path)
    require_fields(record["spec"], _SPEC_FIELDS, path)
    return record


def migrate_checkpoint_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's metadata with every field. Versions 1 and 2 do not differ, and state no version."""
    return {"format_version": 2, "notes_checksum": None} | metadata


def get_stored_array_name(name: str, format_version: int) -> str:
    """Returns the name that a checkpoint of `format_version` has for an array of the training state."""
    if format_version >= 3:
        return name
    return re.sub(r"^optimizer[.\d]+(count|mu|nu)\b", lambda match: _V2_OPTIMIZER_NAMES[match[1]], name)


def require_fields(actual: Collection[str], expected: Collection[str], path: object) -> None:
    """Raises `UserError` if the file at `path` has unknown fields, or lacks any of `expected`."""
    if unknown := sorted(set(actual).difference(expected)):
        raise UserError(
            f"{path} has fields that this release or `method` does not know, and would ignore: {format_list(unknown)}. "
            "Correct them, upgrade the package, or pass the `method` that wrote the file."
        )
    if missing := sorted(set(expected).difference(actual)):
        raise UserError(f"{path} is incomplete: it lacks {format_list(missing)}.")


def _get_version(config: dict[str, Any], path: epath.Path) -> int:
    if (version := config.get("format_version", 0)) not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade the package."
        )
    return int(version)


def _migrate_v1_spec(spec: dict[str, Any]) -> dict[str, Any]:
    architecture = spec["architecture"]
    architecture = architecture | {"backbone": {"convolves_padding": False} | architecture["backbone"]}
    if "tokenizer" in architecture:
        architecture = {"primed": False} | architecture
    return spec | {"architecture": architecture, "preprocessing": _V1_PREPROCESSING | spec["preprocessing"]}


def _migrate_v1_configs(record: dict[str, Any]) -> None:
    request = record["request"]
    # Only 0.1.0 has no `length`, and only `finetune` has a `patience`. The request becomes what the same command gives
    # today, while the resolved config keeps the values that the run trains with.
    if record["spec"]["detector"] == "detr" and "length" not in request and request["patience"]:
        for dotted_key, (old_value, new_value) in _V1_FINETUNE_DEFAULTS.items():
            section_name, _, key = dotted_key.rpartition(".")
            if (section := request[section_name] if section_name else request)[key] == old_value:
                section[key] = new_value
    record["config"] = {"data_format": "", "length": 1.0} | record["config"]
    for config in (record["config"], request):
        config["preprocessing"].setdefault("sixteen_bit", None)
        if "primed" in record["spec"]["architecture"]:
            config["model"].setdefault("primed", None)


def _migrate_v2_spec(spec: dict[str, Any]) -> dict[str, Any]:
    architecture = spec["architecture"]
    return spec | {"architecture": architecture | {"backbone": {"kind": "resnet"} | architecture["backbone"]}}


def recover_provenance(record: dict[str, Any], dataset: Dataset) -> Provenance | None:
    """Returns what a version 1 run did not store, if `dataset` is its data and consists of image files."""
    has_files = dataset.training_split and not dataset.is_generated and dataset.format != "tfds"
    could_match = has_files and list(dataset.classes.names) == record["spec"]["classes"]["names"]
    splits = find_v1_splits(record, dataset) if could_match else None
    return Provenance.from_splits(*splits) if splits else None


def find_v1_splits(record: dict[str, Any], dataset: Dataset) -> Splits | None:
    """Returns the records that a version 1 run trained and validated on, or None if `dataset` is not its data.

    Version 1 stored only a fingerprint of the labels, so this repeats its choice of images and compares the result.
    Its checks missed corruption in the middle of an image. Such an image is dropped after the comparison.
    """
    names, request = list_training_splits(dataset), record["request"]
    dataset = inspect_dataset(dataset, names, merge_duplicates=False)
    if dataset.is_generated:
        splits = Splits(*(dataset.splits[name] for name in names))
        return splits if _compute_v1_fingerprint(dataset.classes, splits) == record["data_fingerprint"] else None
    invalid_ids = {(problem.split, problem.image_id) for problem in dataset.problems if problem.fatal}
    invalid = {example for name in names for example in dataset.splits[name] if (name, example.image_id) in invalid_ids}
    for excluded in (invalid, {example for example in invalid if example.digest}):
        train, *others = ([example for example in dataset.splits[name] if example not in excluded] for name in names)
        val = others[0] if others else []
        if not any(len(example.boxes) for example in val):
            train, val = _hold_out_v1(train, request["seed"])
        train = [example for example in train if len(example.boxes) or not request["skip_empty"]]
        if _compute_v1_fingerprint(dataset.classes, (train, val)) == record["data_fingerprint"]:
            return Splits(*([example for example in records if example not in invalid] for records in (train, val)))
    return None


def _compute_v1_fingerprint(classes: Classes, splits: Sequence[Sequence[Record]]) -> str:
    digest = hashlib.sha256(json.dumps([classes.ids, classes.names]).encode())
    for records in splits:
        digest.update(f"split of {len(records)}".encode())
        for record in get_representative_records(records, 8):
            identity = f"{record.image_id}/{record.file_name}/{record.height}/{record.width}"
            table = np.column_stack([record.boxes, record.labels, record.crowd, record.difficult]).astype("<f4")
            digest.update(identity.encode(errors="replace") + table.tobytes())
    return digest.hexdigest()[:16]


def _hold_out_v1(records: list[Record], seed: int) -> tuple[list[Record], list[Record]]:
    groups = collections.defaultdict(list)
    for record in records:
        groups[record.file_name.partition(".rf.")[0]].append(record)
    if len(groups) < 10:
        groups = collections.defaultdict(list, {str(index): [record] for index, record in enumerate(records)})
    remaining = collections.Counter(label for record in records for label in record.labels.tolist())
    target_count, has_objects = min(max(round(len(records) / 10), 4), 5000), False
    held_out: set[Record] = set()
    for name in sorted(groups, key=lambda name: hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest()):
        labels = collections.Counter(label for record in groups[name] for label in record.labels.tolist())
        is_needed = len(held_out) < target_count or (labels and not has_objects)
        if is_needed and all(remaining[label] > count for label, count in labels.items()):
            held_out.update(groups[name])
            remaining.subtract(labels)
            has_objects |= bool(labels)
    if len(records) < 20 or not has_objects:
        return records, records
    train = [record for record in records if record not in held_out]
    return train, [record for record in records if record in held_out]
