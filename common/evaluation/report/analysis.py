"""Error analysis: the confusion matrix, and the images with the most false negatives and false positives."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from common.data.records import Record
from common.evaluation.matching import ImageMatches, get_scored_mask

_BACKGROUND = -1  # The true label of a false positive, and the predicted label of a false negative.


class ConfusionMatrix(NamedTuple):
    """Match counts, with true classes as rows and predicted classes as columns.

    Both axes list `labels`, then all other classes as one entry if there are any, then the background.
    """

    labels: list[int]
    other_class_count: int
    counts: Int[np.ndarray, "true predicted"]


class ImageErrors(NamedTuple):
    """The labels of one image's false negatives and false positives."""

    record: Record
    false_negatives: Int[np.ndarray, " false_negatives"]
    false_positives: Int[np.ndarray, " false_positives"]

    @property
    def error_count(self) -> int:
        return len(self.false_negatives) + len(self.false_positives)


def compute_confusion_matrix(matches: Sequence[ImageMatches], max_classes: int) -> ConfusionMatrix:
    """Returns the matrix of class-agnostic `matches`. It lists the `max_classes` classes with the most errors."""
    pair_counts = _count_label_pairs(matches)
    error_counts: collections.Counter[int] = collections.Counter()
    for pair, count in pair_counts.items():
        error_counts.update({label: count if pair[0] != pair[1] else 0 for label in pair if label != _BACKGROUND})
    labels = sorted(label for label, _ in error_counts.most_common(max_classes))
    other_class_count = len(error_counts) - len(labels)
    size = len(labels) + (2 if other_class_count else 1)
    indices = {label: index for index, label in enumerate(labels)} | {_BACKGROUND: size - 1}
    counts = np.zeros((size, size), int)
    for (true_label, predicted_label), count in pair_counts.items():
        counts[indices.get(true_label, len(labels)), indices.get(predicted_label, len(labels))] += count
    return ConfusionMatrix(labels, other_class_count, counts)


def list_image_errors(matches: Sequence[ImageMatches], threshold: float) -> list[ImageErrors]:
    """Returns the images that have errors at the score `threshold`, by descending error count."""
    image_errors = []
    for image in matches:
        is_kept = image.scores >= threshold
        object_indices, labels = image.object_indices[is_kept], image.labels[is_kept]
        false_negatives = _get_unmatched_labels(image.record, object_indices)
        image_errors.append(ImageErrors(image.record, false_negatives, labels[object_indices < 0]))
    return sorted((errors for errors in image_errors if errors.error_count), key=lambda errors: -errors.error_count)


def _count_label_pairs(matches: Sequence[ImageMatches]) -> collections.Counter[tuple[int, int]]:
    """Returns the count of each (true label, predicted label) pair."""
    counts: collections.Counter[tuple[int, int]] = collections.Counter()
    for image in matches:
        true_labels = np.append(image.record.labels, [_BACKGROUND])[image.object_indices]
        is_scored = ~image.is_ignored
        counts.update(zip(true_labels[is_scored].tolist(), image.labels[is_scored].tolist(), strict=True))
        false_negatives = _get_unmatched_labels(image.record, image.object_indices)
        counts.update((label, _BACKGROUND) for label in false_negatives.tolist())
    return counts


def _get_unmatched_labels(record: Record, object_indices: Int[np.ndarray, " detections"]) -> Int[np.ndarray, " labels"]:
    """Returns the labels of the scored objects that are not in `object_indices`."""
    return record.labels[get_scored_mask(record) & ~np.isin(np.arange(len(record.labels)), object_indices)]
