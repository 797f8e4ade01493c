"""A generated dataset of discs, squares and triangles in random colors on noisy backgrounds."""

import dataclasses
import functools
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from common.data.records import Dataset, GeneratedRecords, Record
from common.data.validation.duplicates import compute_digest
from common.spec import Classes

IMAGE_SIDE = 64
MAX_OBJECT_COUNT = 5
CLASSES = Classes((1, 2, 3), ("disc", "square", "triangle"))
_SUPERSAMPLING = 4


@dataclasses.dataclass(frozen=True)
class Shapes(GeneratedRecords):
    """`length` records, each a pure function of (`stream`, index). Different streams have no record in common."""

    stream: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: Any) -> Any:
        indices = range(self.length)[key]
        return list(map(self._generate_record, indices)) if isinstance(key, slice) else self._generate_record(indices)

    def _generate_record(self, index: int) -> Record:
        rng = np.random.default_rng((self.stream, index))
        object_count = rng.integers(1, MAX_OBJECT_COUNT + 1)
        sizes = rng.uniform(12, 26, (object_count, 1)) * rng.uniform(0.87, 1.15, (object_count, 2))
        corners = rng.random((object_count, 2)) * (IMAGE_SIDE - sizes)
        boxes = (np.hstack([corners, corners + sizes]) * _SUPERSAMPLING).round().astype(np.float32) / _SUPERSAMPLING
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        order = np.argsort(-areas)  # Large shapes are drawn first, so that none is fully occluded.
        boxes, labels = boxes[order], rng.integers(len(CLASSES), size=object_count)
        all_false = np.zeros(object_count, bool)
        return Record(
            image_id=index,
            file_name=f"{index:05}.png",
            picture=functools.partial(_render_image, boxes, labels, int(rng.integers(2**63))),
            height=IMAGE_SIDE,
            width=IMAGE_SIDE,
            boxes=boxes,
            labels=labels,
            crowd=all_false,
            difficult=all_false,
            areas=areas[order],
            digest=compute_digest(f"shapes/{self.stream}/{index}"),
        )


def _render_image(boxes: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    background = rng.integers(0, 100, 3)
    image = Image.new("RGB", (IMAGE_SIDE * _SUPERSAMPLING,) * 2, tuple(background.tolist()))
    draw = ImageDraw.Draw(image)
    for (x0, y0, x1, y1), label in zip((boxes * _SUPERSAMPLING - [0, 0, 1, 1]).tolist(), labels, strict=True):
        channels = rng.integers(0, 256, 3)
        channels[rng.integers(3)] = rng.integers(170, 256)  # One bright channel ensures contrast with the background.
        color = tuple(channels.tolist())
        match CLASSES.names[label]:
            case "disc":
                draw.ellipse((x0, y0, x1, y1), color)
            case "square":
                draw.rectangle((x0, y0, x1, y1), color)
            case "triangle":
                draw.polygon([(x0, y1), (x1, y1), ((x0 + x1) / 2, y0)], color)
    noise = rng.integers(-20, 21, (IMAGE_SIDE, IMAGE_SIDE, 3), np.int16)
    return (np.asarray(image.reduce(_SUPERSAMPLING)) + noise).clip(0, 255).astype(np.uint8)


def shapes_dataset() -> Dataset:
    """Returns the dataset of `--data shapes`. Its `train` split is too long for any run to repeat an image."""
    return Dataset("shapes", CLASSES, {"train": Shapes(0, 2**31 - 1), "val": Shapes(1, 256), "test": Shapes(2, 1000)})
