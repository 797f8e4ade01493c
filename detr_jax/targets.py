"""Encodes an image's objects as DETR's training targets."""

import numpy as np
from jaxtyping import Float, Int

from common.boxes import to_centred
from common.method import Task


def encode_targets(
    task: Task,
    boxes: Float[np.ndarray, "objects 4"],
    labels: Int[np.ndarray, " objects"],
    extent: tuple[float, float],
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Returns one image's targets, padded to a static number of objects.

    `boxes` are normalized corners, and `labels` are indices into `task.spec.classes`. `extent` and `rng` are unused.
    The result has "boxes" as (cx, cy, w, h), "labels" as rows of the class head, the "count" of objects, and
    "example_mask", which is 1. A padding example's targets are all zero, so its mask is 0.
    """
    padding_count = task.settings.most_objects - len(boxes)
    return {
        "boxes": np.pad(to_centred(boxes), ((0, padding_count), (0, 0))).astype(np.float32),
        "labels": np.pad(np.array(task.spec.class_rows, np.int32)[labels], (0, padding_count)),
        "count": np.array(len(boxes), np.int32),
        "example_mask": np.array(1, np.float32),
    }
