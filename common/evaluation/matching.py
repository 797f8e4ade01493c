"""Matches detections to labeled objects, and derives precision, recall and the best score threshold.

Crowds and difficult objects are not scored: they count neither as true positives nor as false negatives.
"""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
from faster_coco_eval.core import mask
from jaxtyping import Bool, Float, Int

from common.data.records import Record
from common.evaluation.coco_metrics import CocoDetection, get_xywh_boxes, group_detections_by_image
from common.spec import Classes

DEFAULT_THRESHOLD = 0.5
"""The score threshold of a model for which `find_best_threshold` gave none."""


@dataclasses.dataclass(frozen=True)
class ImageMatches:
    """One image's detections by descending score, and the objects that they match."""

    record: Record
    scores: Float[np.ndarray, " detections"]
    labels: Int[np.ndarray, " detections"]
    object_indices: Int[np.ndarray, " detections"]  # Into the record's boxes, or -1 for a false positive.
    is_ignored: Bool[np.ndarray, " detections"]  # Matches a crowd or a difficult object.


@dataclasses.dataclass(frozen=True)
class Ranking:
    """Detections from all images by descending score, and the number of scored objects in those images."""

    scores: Float[np.ndarray, " detections"]
    is_true_positive: Bool[np.ndarray, " detections"]
    object_count: int

    def compute_precision_recall_f1(
        self, thresholds: Float[np.ndarray, " points"] | float
    ) -> Float[np.ndarray, "3 *points"]:
        """Returns precision, recall and F1 of the detections that score at least `thresholds`, NaN where undefined."""
        positives = np.searchsorted(-self.scores, -np.asarray(thresholds), side="right")
        true_positives = np.append(0, np.cumsum(self.is_true_positive))[positives]
        with np.errstate(invalid="ignore"):
            f1 = 2 * true_positives / (positives + self.object_count)
            return np.array([true_positives / positives, true_positives / self.object_count, f1])

    def interpolate_precision(self, recalls: Float[np.ndarray, " points"]) -> Float[np.ndarray, " points"]:
        """Returns COCO's interpolated precision: the maximum at or above each recall, or 0 if it is never reached."""
        true_positives = np.cumsum(self.is_true_positive)
        precisions = true_positives / np.arange(1, len(true_positives) + 1)
        envelope = np.maximum.accumulate(precisions[::-1])[::-1]
        return np.append(envelope, 0)[np.searchsorted(true_positives / max(self.object_count, 1), recalls)]


def get_scored_mask(record: Record) -> Bool[np.ndarray, " objects"]:
    """Returns True for each object that is neither a crowd nor difficult."""
    return ~(record.crowd | record.difficult)


def match_detections(
    records: Sequence[Record],
    classes: Classes,
    detections: list[CocoDetection],
    *,
    min_iou: float = 0.5,
    is_class_agnostic: bool = False,
) -> list[ImageMatches]:
    """Returns COCO's greedy matching for each record.

    With `is_class_agnostic`, a detection can match an object of any class, as a confusion matrix requires.
    """
    image_detections = group_detections_by_image(records, classes, detections)
    return [
        _match_image(record, rows, min_iou, is_class_agnostic)
        for record, rows in zip(records, image_detections, strict=True)
    ]


def _match_image(
    record: Record, rows: Float[np.ndarray, "detections 6"], min_iou: float, is_class_agnostic: bool
) -> ImageMatches:
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    boxes, scores, labels = rows[:, :4], rows[:, 4], rows[:, 5].astype(int)
    object_indices = np.full(len(rows), -1)
    is_scored = get_scored_mask(record)
    if len(rows) and len(record.boxes):
        ious = np.array(mask.iou(boxes.tolist(), get_xywh_boxes(record), record.crowd.astype(int).tolist()))
        is_candidate = (ious >= min_iou) & ((labels[:, None] == record.labels) | is_class_agnostic)
        priorities = ious + is_scored  # Any scored object takes precedence over an unscored one.
        for index in np.flatnonzero(is_candidate.any(axis=1)):
            if is_candidate[index].any():
                object_indices[index] = object_index = np.argmax(priorities[index] * is_candidate[index])
                is_candidate[:, object_index] &= record.crowd[object_index]  # Only a crowd can match again.
    return ImageMatches(record, scores, labels, object_indices, np.isin(object_indices, np.flatnonzero(~is_scored)))


def rank_detections(matches: Sequence[ImageMatches]) -> tuple[Ranking, dict[int, Ranking]]:
    """Returns the ranking over all classes, and the ranking of each label that has an object or a detection."""
    image_rows = [
        np.column_stack([image.scores, image.object_indices >= 0, image.labels])[~image.is_ignored] for image in matches
    ]
    rows = np.concatenate([np.zeros((0, 3)), *image_rows])
    rows = rows[np.argsort(-rows[:, 0], kind="stable")]
    object_counts = collections.Counter(
        label for image in matches for label in image.record.labels[get_scored_mask(image.record)].tolist()
    )
    labels = sorted({*object_counts, *np.unique(rows[:, 2]).astype(int).tolist()})
    rows_by_label = rows[np.argsort(rows[:, 2], kind="stable")]
    groups = np.split(rows_by_label, np.searchsorted(rows_by_label[:, 2], labels))[1:]
    class_rankings = {
        label: Ranking(group[:, 0], group[:, 1] > 0, object_counts[label])
        for label, group in zip(labels, groups, strict=True)
    }
    return Ranking(rows[:, 0], rows[:, 1] > 0, object_counts.total()), class_rankings


def find_best_threshold(records: Sequence[Record], classes: Classes, detections: list[CocoDetection]) -> float | None:
    """Returns the score threshold that maximizes F1 at IoU 0.5, or None if there is no true positive."""
    ranking, _ = rank_detections(match_detections(records, classes, detections))
    if not ranking.is_true_positive.any():
        return None
    scores = np.append(np.unique(ranking.scores)[::-1], [0.0])
    _, _, f1 = ranking.compute_precision_recall_f1(scores[:-1])
    best_index = np.argmax(f1)
    # The midpoint to the next lower score, so that rounding moves no detection across the threshold.
    return float(scores[best_index : best_index + 2].mean())
