"""COCO's average precision (AP) and average recall (AR) for boxes."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from jaxtyping import Float

from common.data.records import Record
from common.errors import UserError
from common.spec import Classes

CocoDetection = dict[str, Any]
"""An entry of `detections.json`: `image_id`, `category_id`, `bbox` as (x, y, width, height) in pixels, and `score`."""

_Annotation = dict[str, Any]
_ClassScores = Float[np.ndarray, "2 iou=10 area=4 limit=3"]
"""AP and recall, -1 where undefined. The axes are the IoU threshold (0.5 to 0.95), the area range (all, small, medium,
large) and the limit on detections per image (1, 10, `max_detections`)."""


def compute_coco_metrics(
    records: Sequence[Record], classes: Classes, detections: list[CocoDetection]
) -> dict[str, Any]:
    """Returns the scores in `metrics.json`. A score is None if no labeled object is in its class or area range.

    COCO's limit of 100 detections per image is raised to the largest object count in `records`.
    """
    records = list(records)
    if all(isinstance(record.image_id, int) for record in records):
        records.sort(key=lambda record: record.image_id)  # pycocotools breaks ties between scores in this order.
    max_detections = max([100, *(len(record.labels) for record in records)])
    class_scores = _evaluate_classes(records, group_detections_by_image(records, classes, detections), max_detections)
    # Each has the axes (iou, class, area, limit).
    precision, recall = np.reshape(list(class_scores.values()), (-1, 2, 10, 4, 3)).transpose(1, 2, 0, 3, 4)
    metrics: dict[str, Any] = {
        "AP": _average_defined_scores(precision[..., 0, -1]),
        "AP50": _average_defined_scores(precision[0, ..., 0, -1]),
        "AP75": _average_defined_scores(precision[5, ..., 0, -1]),
        **{f"AP{size}": _average_defined_scores(precision[..., area, -1]) for area, size in enumerate("sml", 1)},
        **{f"AR{count}": _average_defined_scores(recall[..., 0, limit]) for limit, count in enumerate((1, 10, 100))},
        **{f"AR{size}": _average_defined_scores(recall[..., area, -1]) for area, size in enumerate("sml", 1)},
    }
    per_class: dict[str, float | None] = dict.fromkeys(classes.names)
    for index, label in enumerate(class_scores):
        name = classes.names[label]
        key = name if per_class[name] is None else _format_qualified_name(classes, label)
        per_class[key] = _average_defined_scores(precision[:, index, 0, -1])
    return {**metrics, "per_class": per_class, "images": len(records), "max_detections": max_detections}


def get_class_ap(per_class: dict[str, float | None], classes: Classes, label: int) -> float | None:
    """Returns the AP of the class at index `label`, from the `per_class` entry of the metrics."""
    return per_class.get(_format_qualified_name(classes, label), per_class[classes.names[label]])


def group_detections_by_image(
    records: Sequence[Record], classes: Classes, detections: list[CocoDetection]
) -> list[Float[np.ndarray, "detections 6"]]:
    """Returns each record's detections as rows of (x, y, width, height, score, label).

    Detections whose `category_id` is not in `classes` are omitted.
    """
    label_by_id = {class_id: label for label, class_id in enumerate(classes.ids)}
    rows_by_image: dict[int | str, list[list[float]]] = {record.image_id: [] for record in records}
    for detection in detections:
        image_id, class_id = detection["image_id"], detection["category_id"]
        if image_id not in rows_by_image:
            raise UserError(f"A detection has the image_id {image_id!r}, which is not in the dataset.")
        if class_id in label_by_id:
            rows_by_image[image_id].append([*detection["bbox"], detection["score"], label_by_id[class_id]])
    return [np.array(rows_by_image[record.image_id], float).reshape(-1, 6) for record in records]


def get_xywh_boxes(record: Record) -> list[list[float]]:
    """Returns the record's boxes in COCO's format: (x, y, width, height) in pixels."""
    boxes = record.boxes.astype(float)
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1).tolist()


def _evaluate_classes(
    records: list[Record], image_detections: list[Float[np.ndarray, "detections 6"]], max_detections: int
) -> dict[int, _ClassScores]:
    """Returns the scores of each label that has objects.

    The evaluator's memory is proportional to images times classes. Classes are independent, so each is evaluated
    separately, on the images that contain one of its objects or detections.
    """
    objects, detections = collections.defaultdict(list), collections.defaultdict(list)
    # Images are renumbered from 1, since the evaluator accepts only integer ids.
    for image_id, (record, rows) in enumerate(zip(records, image_detections, strict=True), 1):
        # An object whose area is in no range is ignored, but unlike a crowd it is matched by ordinary IoU.
        areas = np.where(record.difficult, -1.0, record.areas).tolist()
        columns = get_xywh_boxes(record), record.labels.tolist(), areas, record.crowd.astype(int).tolist()
        for box, label, area, is_crowd in zip(*columns, strict=True):
            objects[label].append({"image_id": image_id, "bbox": box, "area": area, "iscrowd": is_crowd})
        for *box, score, label in rows.tolist():
            detections[int(label)].append({"image_id": image_id, "bbox": box, "area": box[2] * box[3], "score": score})
    return {label: _evaluate_class(objects[label], detections[label], max_detections) for label in sorted(objects)}


def _evaluate_class(objects: list[_Annotation], detections: list[_Annotation], max_detections: int) -> _ClassScores:
    image_ids = sorted({annotation["image_id"] for annotation in (*objects, *detections)})
    images = [{"id": image_id} for image_id in image_ids]

    def make_dataset(annotations: list[_Annotation]) -> COCO:
        # Ids start at 1, since the evaluator uses 0 for "unmatched".
        numbered = [{"id": index, "category_id": 1, **entry} for index, entry in enumerate(annotations, 1)]
        return COCO({"images": images, "categories": [{"id": 1}], "annotations": numbered})

    evaluator = COCOeval_faster(make_dataset(objects), make_dataset(detections), "bbox", print_function=lambda *_: None)
    evaluator.params.maxDets = [1, 10, max_detections]
    evaluator.evaluate()
    evaluator.accumulate()
    return np.stack([np.mean(evaluator.eval["precision"], axis=1), evaluator.eval["recall"]])[:, :, 0]


def _average_defined_scores(scores: np.ndarray) -> float | None:
    is_defined = scores > -1
    return float(scores[is_defined].mean()) if is_defined.any() else None


def _format_qualified_name(classes: Classes, label: int) -> str:
    """Returns the `per_class` key of a class whose name an earlier class also has."""
    return f"{classes.names[label]} ({classes.ids[label]})"
