"""Converts records to a COCO annotation file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from common.data.records import Record
from common.spec import Classes


def convert_to_coco(records: Sequence[Record], classes: Classes) -> dict[str, Any]:
    """Returns the content of a COCO annotation file, with the dataset's own image and class ids."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for record in records:
        images.append(
            {"id": record.image_id, "file_name": record.file_name, "height": record.height, "width": record.width}
        )
        boxes = np.hstack([record.boxes[:, :2], record.boxes[:, 2:] - record.boxes[:, :2]]).astype(float).round(6)
        columns = (boxes, record.labels, record.areas, record.crowd, record.difficult)
        for box, label, area, is_crowd, is_difficult in zip(*(column.tolist() for column in columns), strict=True):
            ids = {"id": len(annotations) + 1, "image_id": record.image_id, "category_id": classes.ids[label]}
            flags = {"iscrowd": int(is_crowd), "difficult": int(is_difficult)}
            annotations.append(ids | {"bbox": box, "area": area} | flags)
    categories = [{"id": id, "name": name} for id, name in zip(classes.ids, classes.names, strict=True)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}
