"""Statistics of a dataset's splits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.data.records import Dataset, Record
from common.spec import Classes


def summarize_dataset(dataset: Dataset) -> dict[str, Any]:
    """Returns the content of `summary.json`. Fatal problems come first."""
    statistics = {name: _compute_statistics(records, dataset.classes) for name, records in dataset.splits.items()}
    problems = sorted(dataset.problems, key=lambda problem: not problem.fatal)
    return {
        "format": dataset.format,
        "classes": list(dataset.classes.names),
        "class_ids": list(dataset.classes.ids),
        "splits": {name: {key: values[key] for key in ("images", "boxes")} for name, values in statistics.items()},
        "statistics": statistics,
        "problems": [dataclasses.asdict(problem) for problem in problems],
    }


def _compute_statistics(records: Sequence[Record], classes: Classes) -> dict[str, Any]:
    box_counts = np.array([len(record.labels) for record in records])
    areas = np.concatenate([record.areas for record in records])
    labels = np.concatenate([record.labels for record in records]).astype(int)
    class_counts = dict.fromkeys(classes.names, 0)  # Classes can have the same name.
    for name, count in zip(classes.names, np.bincount(labels, minlength=len(classes)), strict=True):
        class_counts[name] += int(count)
    small, medium, large = np.bincount(np.digitize(areas, [32**2, 96**2]), minlength=3).tolist()
    return {
        "images": len(records),
        "boxes": len(labels),
        "images_without_boxes": int((box_counts == 0).sum()),
        "median_boxes_per_image": int(np.median(box_counts)),
        "most_boxes_per_image": int(box_counts.max()),
        "median_image_side": round(np.median([max(record.height, record.width) for record in records])),
        "median_box_side": round(np.median(np.sqrt(areas))) if len(areas) else 0,
        "small_boxes": small,
        "medium_boxes": medium,
        "large_boxes": large,
        "crowd_boxes": sum(int(record.crowd.sum()) for record in records),
        "difficult_boxes": sum(int(record.difficult.sum()) for record in records),
        "boxes_per_class": class_counts,
    }
