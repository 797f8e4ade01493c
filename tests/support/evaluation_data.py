"""Records and detections with given boxes, for tests of metrics and matching."""

import numpy as np

from common.boxes import compute_area
from common.data.records import Record
from common.spec import Classes

CLASSES = Classes((0, 17), ("cat", "dog"))
BOX_A, BOX_B, BOX_C = [0, 0, 10, 10], [20, 20, 60, 60], [70, 70, 80, 80]  # Disjoint corner boxes.


def make_record(boxes, image_id="img_a", labels=None, crowd=(), difficult=()):
    """Returns a record with no image file. `crowd` and `difficult` are indices into `boxes`."""
    boxes = np.reshape(boxes, (-1, 4)).astype(float)
    is_crowd, is_difficult = (np.isin(np.arange(len(boxes)), indices) for indices in (crowd, difficult))
    labels = np.array(labels or [0] * len(boxes), int)
    return Record(image_id, "a.jpg", "a.jpg", 999, 999, boxes, labels, is_crowd, is_difficult, compute_area(boxes))


def make_detection(box, score=0.9, image_id="img_a", category_id=0):
    """Returns the entry of `detections.json` for a corner box."""
    x0, y0, x1, y1 = box
    return {"image_id": image_id, "category_id": category_id, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
