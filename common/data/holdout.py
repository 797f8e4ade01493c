"""Holds out validation images from training data that has no usable `val` split."""

import collections
from collections.abc import Sequence

import numpy as np

from common.data.provenance import Provenance
from common.data.records import Record
from common.data.validation.duplicates import (
    compute_descriptors,
    compute_digest,
    find_similar,
    group_copies,
    group_similar,
)
from common.system.logging import logger

MIN_IMAGE_COUNT = 20


def hold_out_records(
    records: Sequence[Record], seed: int, inherited: Provenance | None = None
) -> tuple[list[Record], list[Record]]:
    """Returns training and validation records. The latter are about 10%, or empty if none can be held out.

    Every class stays in training, and copies and near-identical frames stay in the same split. Images that the
    pretrained weights were trained on, according to their provenance `inherited`, are the last to be held out.
    """
    if len(records) < MIN_IMAGE_COUNT:
        return list(records), []
    target_count = min(max(round(len(records) / 10), 4), 5000)
    descriptors = compute_descriptors(records)
    groups = _list_groups(group_similar(records, descriptors))
    groups.sort(key=lambda group: compute_digest(f"{seed}/{records[group[0]].file_name}"))
    if inherited:
        groups.sort(key=lambda group: any(inherited.was_trained_on(records[index]) for index in group))
    for max_count in (2 * target_count, len(records) // 2):
        if len(held_out := _select_groups(records, groups, target_count, max_count)) >= target_count / 2:
            break
    else:  # One video dominates the data. Its last frames have the fewest neighbors in training.
        held_out = _select_groups(records, _list_groups(group_copies(records))[::-1], target_count, len(records) // 2)
    if not held_out:
        return list(records), []

    remaining = sorted(set(range(len(records))).difference(held_out))
    is_similar = find_similar(descriptors[:, remaining], descriptors[:, held_out])
    train = [records[index] for index in remaining]
    distinct = [record for record, is_excluded in zip(train, is_similar, strict=True) if not is_excluded]
    if similar_count := len(train) - len(distinct):
        if similar_count <= len(train) / 2 and _count_labels(distinct).keys() == _count_labels(train).keys():
            logger.warning(f"{similar_count:,} images are near-identical to held-out images, and are not trained on.")
            train = distinct
        else:
            logger.warning(
                f"{similar_count:,} training images are near-identical to held-out images, which inflates the "
                "validation scores."
            )
    return train, [records[index] for index in held_out]


def _list_groups(group_ids: np.ndarray) -> list[list[int]]:
    """Returns the record indices of each group, in order of first occurrence."""
    groups = collections.defaultdict(list)
    for index, group_id in enumerate(group_ids.tolist()):
        groups[group_id].append(index)
    return list(groups.values())


def _select_groups(records: Sequence[Record], groups: list[list[int]], target_count: int, max_count: int) -> list[int]:
    """Returns the sorted record indices of the first groups that reach `target_count`, or none if they have no objects.

    A group is skipped if it would exceed `max_count`, or take the last object of a class out of training.
    """
    remaining_counts, has_objects = _count_labels(records), False
    selected: list[int] = []
    for group in groups:
        is_complete = len(selected) >= target_count
        if is_complete and has_objects:
            break
        label_counts = _count_labels([records[index] for index in group])
        is_within_limit = (0 if is_complete else len(selected)) + len(group) <= max_count
        is_needed = bool(label_counts) or not is_complete
        if (
            is_within_limit
            and is_needed
            and all(remaining_counts[label] > count for label, count in label_counts.items())
        ):
            selected += group
            remaining_counts.subtract(label_counts)
            has_objects |= bool(label_counts)
    return sorted(selected) if has_objects else []


def _count_labels(records: Sequence[Record]) -> collections.Counter[int]:
    return collections.Counter(label for record in records for label in record.labels[record.is_trainable].tolist())
