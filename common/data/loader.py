"""Turns sampled examples into rows of a batch. This is the part of the input pipeline that workers run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from common.data.records import Record
from common.data.transforms.apply import apply_transform, transform_boxes
from common.data.transforms.sampling import TransformParams
from common.spec import Preprocessing

TargetEncoder = Callable[[np.ndarray, np.ndarray, tuple[float, float], np.random.Generator], dict[str, np.ndarray]]
"""Maps one image's normalized xyxy boxes, labels, normalized (width, height) and a generator to its targets."""


class Example(NamedTuple):
    """A record with its sampled augmentation."""

    record: Record
    transform: TransformParams
    global_index: int  # In the run's sequence of examples. It seeds the targets.


@dataclasses.dataclass(frozen=True)
class ExampleLoader:
    """Decodes and transforms examples. It holds no records, so it is cheap to send to a worker process."""

    preprocessing: Preprocessing
    encode: TargetEncoder
    seed: int

    def make_padding(self, row_count: int) -> dict[str, Any]:
        """Returns the `sizes` and `targets` of `row_count` padding examples, which are all zero."""
        template = self.encode(np.zeros((0, 4)), np.zeros(0, int), (1, 1), np.random.default_rng(0))
        targets = {name: np.zeros((row_count, *value.shape), value.dtype) for name, value in template.items()}
        return {"sizes": np.zeros((row_count, 2), np.int32), "targets": targets}

    def load_rows(
        self, pixels: UInt8[np.ndarray, "rows height width 3"], examples: Sequence[Example | None]
    ) -> dict[str, Any]:
        """Overwrites `pixels`, and returns the rows' `sizes` and `targets`. None in `examples` is a padding example."""
        annotations, (padded_height, padded_width) = self.make_padding(len(examples)), pixels.shape[1:3]
        is_relative_to_padded = self.preprocessing.boxes_relative_to == "canvas"
        for index, (row, example) in enumerate(zip(pixels, examples, strict=True)):
            height, width = annotations["sizes"][index] = example.transform.size if example else (0, 0)
            row[height:], row[:height, width:] = 0, 0
            if example is None:
                continue
            row[:height, :width] = apply_transform(example.record, example.transform, self.preprocessing)
            boxes, labels = transform_boxes(example.record, example.transform)
            extent = (width / padded_width, height / padded_height) if is_relative_to_padded else (1.0, 1.0)
            rng = np.random.default_rng((self.seed, 1, example.global_index))
            for name, value in self.encode(boxes * np.tile(extent, 2), labels, extent, rng).items():
                annotations["targets"][name][index] = value
        return annotations
