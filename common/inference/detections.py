"""A detector's result for one image."""

import dataclasses
import os
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped
from PIL import Image

from common.errors import UserError
from common.images.attention_maps import draw_attention
from common.images.decoding import read_image
from common.images.drawing import draw_boxes
from common.images.encoding import encode_image
from common.images.sources import LazyImageSource
from common.spec import Classes


@dataclasses.dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image, by descending score. A notebook displays it as the image with its boxes."""

    boxes: Float[np.ndarray, "objects 4"]  # x0, y0, x1, y1 in pixels of the upright image, clipped to it.
    scores: Float[np.ndarray, " objects"]
    class_indices: Int[np.ndarray, " objects"]  # Indices into `classes`.
    classes: Classes
    image_source: LazyImageSource
    # With attention=True: the cross-attention weights of each object's query, or of each of its five tokens.
    attention: Float[np.ndarray, "objects tokens rows columns"] | None = None
    # The (x0, y0, x1, y1) in pixels that the attention maps cover, which may extend past the image.
    attention_box: tuple[float, float, float, float] | None = None

    @property
    def labels(self) -> Shaped[np.ndarray, " objects"]:
        """Each object's class id in the dataset."""
        has_mixed_types = len(set(map(type, self.classes.ids))) > 1
        return np.array(self.classes.ids, object if has_mixed_types else None)[self.class_indices]

    @property
    def names(self) -> list[str]:
        """Each object's class name."""
        return [self.classes.names[index] for index in self.class_indices]

    def __len__(self) -> int:
        return len(self.scores)

    def filter_by_score(self, threshold: float) -> "Detections":
        """Returns the objects whose score is at least `threshold`."""
        count = int((self.scores >= threshold).sum())
        return dataclasses.replace(
            self,
            boxes=self.boxes[:count],
            scores=self.scores[:count],
            class_indices=self.class_indices[:count],
            attention=None if self.attention is None else self.attention[:count],
        )

    def draw(self, font: str | os.PathLike[str] | None = None) -> Image.Image:
        """Returns a copy of the image with the boxes. Names in other scripts, such as Chinese, need a `font` file."""
        font = os.fspath(font) if font else None
        return draw_boxes(read_image(self.image_source), self.boxes, self.names, self.scores.tolist(), font=font)

    def draw_attention(self, font: str | os.PathLike[str] | None = None, *, max_objects: int = 25) -> Image.Image:
        """Returns an image grid of the attention maps of the `max_objects` objects with the highest scores."""
        if self.attention is None or self.attention_box is None:
            raise UserError("These detections have no attention maps. Call the detector with attention=True.")
        top = slice(max_objects)
        objects = self.boxes[top], self.names[top], self.scores[top], self.attention[top]
        font = os.fspath(font) if font else None
        return draw_attention(read_image(self.image_source), *objects, self.attention_box, font=font)

    def to_coco(self, image_id: int | str, file_name: str) -> list[dict[str, Any]]:
        """Returns the objects as entries of a COCO results file."""
        boxes_xywh = self.boxes.astype(float).round(3)
        boxes_xywh[:, 2:] -= boxes_xywh[:, :2]
        objects = zip(self.class_indices, boxes_xywh.round(3).tolist(), self.scores.tolist(), strict=True)
        return [
            {
                "image_id": image_id,
                "file_name": file_name,
                "category_id": self.classes.ids[class_index],
                "name": self.classes.names[class_index],
                "bbox": box,
                "score": score,
            }
            for class_index, box, score in objects
        ]

    def __repr__(self) -> str:
        objects = ", ".join(f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True))
        return f"Detections({objects})"

    def _repr_jpeg_(self) -> bytes:
        image = self.draw()
        image.thumbnail((1024, 1024))
        return encode_image(image)
