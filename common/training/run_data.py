"""Records which examples a run uses, and finds them again when it resumes."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from common.data.provenance import decode_digests, encode_digests
from common.data.records import Dataset, GeneratedRecords, Record, get_representative_records
from common.data.splits import Splits
from common.data.validation.checks import has_objects
from common.data.validation.duplicates import compute_digest
from common.spec import Classes
from common.system.logging import logger
from common.weights.migrations import find_v1_splits


def describe_data(classes: Classes, data: Splits, splits: Splits) -> dict[str, Any]:
    """Returns the run config's fields for `splits`, which were chosen from `data`."""
    keys, examples = _compute_example_keys(data), None
    if not isinstance(data.train, GeneratedRecords):
        used = {*splits.train, *splits.val}
        records = splits._asdict() | {"unused": [record for record in keys if record not in used]}
        examples = {name: encode_digests(map(keys.__getitem__, part)) for name, part in records.items()}
    return {"data_fingerprint": _compute_fingerprint(classes, keys.values()), "examples": examples}


def restore_splits(record: dict[str, Any], dataset: Dataset, data: Splits, *, allow_missing: bool) -> Splits | None:
    """Returns the splits of the run `record` in their original order, or None if `data` is not that run's data.

    With `allow_missing`, the data may have lost examples since, but may not have gained or changed any.
    """
    if record["provenance"] is None:
        return find_v1_splits(record, dataset)
    keys = _compute_example_keys(data)
    if record["examples"] is None:
        return data if _compute_fingerprint(dataset.classes, keys.values()) == record["data_fingerprint"] else None
    stored = {name: decode_digests(text) for name, text in record["examples"].items()}
    stored_keys, by_key = set().union(*stored.values()), {key: example for example, key in keys.items()}
    if _compute_fingerprint(dataset.classes, stored_keys) != record["data_fingerprint"] or by_key.keys() - stored_keys:
        return None
    splits = Splits(*([by_key[key] for key in stored[name] if key in by_key] for name in Splits._fields))
    if missing_count := len(stored_keys) - len(by_key):
        if not (allow_missing and all(map(has_objects, splits))):
            return None
        logger.warning(
            f"{missing_count:,} of the run's {len(stored_keys):,} images are now missing or invalid, and are skipped."
        )
    return splits


def _compute_example_keys(data: Splits) -> dict[Record, bytes]:
    """Returns digests that change with pixels, labels, name and split, and not with the data's location."""
    keys = {}
    for split, records in data._asdict().items():
        for record in get_representative_records(records, 8):  # A few identify a generator.
            table = np.column_stack([record.boxes, record.labels, record.crowd, record.difficult]).astype("<f4")
            identity = json.dumps([split, record.image_id, record.file_name]).encode()
            keys[record] = compute_digest(identity + record.digest + table.tobytes())
    return keys


def _compute_fingerprint(classes: Classes, keys: Iterable[bytes]) -> str:
    return compute_digest(json.dumps([classes.ids, classes.names]).encode() + b"".join(sorted(keys))).hex()
