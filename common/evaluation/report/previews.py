"""Draws labels or detections on downscaled copies of a dataset's images."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from common.data.records import Record
from common.evaluation.coco_metrics import CocoDetection
from common.images.decoding import read_image
from common.images.drawing import draw_boxes, make_image_grid
from common.spec import Classes

MAX_PREVIEW_SIZE = 640  # Pixels on the long side.
MAX_SAMPLE_COUNT = 16


class PreviewRenderer:
    """Draws labels, or the `detections` that score at least `threshold`. `font` is a path, or "" for the default."""

    def __init__(self, classes: Classes, detections: list[CocoDetection], threshold: float, font: str) -> None:
        self.classes, self._font = classes, font or None
        self._name_by_id = dict(zip(classes.ids, classes.names, strict=True))
        self._detections_by_image = collections.defaultdict(list)
        for detection in detections:
            if detection["score"] >= threshold:
                self._detections_by_image[detection["image_id"]].append(detection)

    def draw_labels(self, record: Record) -> Image.Image:
        """Returns the record's image with its labeled objects. Crowds and difficult objects are marked as such."""
        suffixes = np.select([record.crowd, record.difficult], [" (crowd)", " (difficult)"], "")
        names = [self.classes.names[label] + suffix for label, suffix in zip(record.labels, suffixes, strict=True)]
        return self._draw_preview(record, record.boxes, names, scores=None)

    def draw_detections(self, record: Record) -> Image.Image:
        """Returns the record's image with its detections and their scores."""
        detections = self._detections_by_image[record.image_id]
        boxes = np.array([detection["bbox"] for detection in detections], float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        names = [self._name_by_id[detection["category_id"]] for detection in detections]
        return self._draw_preview(record, boxes, names, [detection["score"] for detection in detections])

    def draw_samples(self, records: Sequence[Record]) -> Image.Image:
        """Returns an image grid of the detections on evenly spaced `records`, which are the same in every call."""
        stride = math.ceil(len(records) / MAX_SAMPLE_COUNT)
        return make_image_grid([self.draw_detections(record) for record in records[::stride]])

    def _draw_preview(
        self, record: Record, boxes: Float[np.ndarray, "boxes 4"], names: list[str], scores: list[float] | None
    ) -> Image.Image:
        scale = min(1, MAX_PREVIEW_SIZE / max(record.height, record.width))
        height, width = round(record.height * scale), round(record.width * scale)
        image = read_image(record.picture, min_size=(height, width)).resize((max(1, width), max(1, height)))
        return draw_boxes(image, boxes * scale, names, scores, font=self._font)
