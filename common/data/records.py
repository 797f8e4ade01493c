"""The common representation that every data format is read into."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from common.images.sources import LazyImageSource
from common.spec import Classes


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Record:
    """One image and its objects. Sizes and boxes are in pixels, after the EXIF orientation is applied."""

    image_id: int | str
    file_name: str
    picture: LazyImageSource
    height: int
    width: int
    boxes: Float[np.ndarray, "objects 4"]  # x0, y0, x1, y1 as labeled: possibly of zero size or partly outside.
    labels: Int[np.ndarray, " objects"]  # Indices into the dataset's classes.
    crowd: Bool[np.ndarray, " objects"]  # Not trained on. Evaluation ignores any number of detections that match one.
    difficult: Bool[np.ndarray, " objects"]  # Trained on, but ignored in evaluation, as is its matching detection.
    areas: Float[np.ndarray, " objects"]  # Assign the objects to COCO's small, medium and large ranges.
    digest: bytes = b""  # `ImageInfo.digest`. Empty until the image is inspected.
    thumbnail: bytes = b""  # `ImageInfo.thumbnail`. Empty until the image is inspected.

    @property
    def is_trainable(self) -> Bool[np.ndarray, " objects"]:
        """A mask that is False for crowds and for boxes of zero size."""
        return ~self.crowd & (self.boxes[:, 2:] > self.boxes[:, :2]).all(axis=1)


class GeneratedRecords(Sequence[Record]):
    """Records that are computed from their index. They are in no file, and may be too many to iterate over."""


def get_representative_records(records: Sequence[Record], generated_count: int = 1000) -> Sequence[Record]:
    """Returns all of `records`, or the first `generated_count` if they are generated."""
    return records[:generated_count] if isinstance(records, GeneratedRecords) else records


@dataclasses.dataclass(frozen=True)
class Problem:
    """An error or a warning about a dataset. The field names are keys in `summary.json`."""

    file: str
    entry: str  # The location within `file`, or empty.
    message: str
    fatal: bool  # Whether labels would be lost or misplaced. Other problems are repaired.
    split: str | None = None  # None if the problem concerns every split.
    image_id: int | str | None = None  # The record that `skip_bad_files` drops.

    def __str__(self) -> str:
        return f"{self.file}, {self.entry}: {self.message}" if self.entry else f"{self.file}: {self.message}"


class MissingImageProblem(Problem):
    """The labels refer to an image file that does not exist."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A dataset's classes and its splits, which are any of `train`, `val` and `test`, or only `all`."""

    format: str
    classes: Classes
    splits: Mapping[str, Sequence[Record]]  # A mapping that is not a dict reads each split's files on first access.
    problems: Sequence[Problem] = ()

    @property
    def is_generated(self) -> bool:
        """Whether the splits are `GeneratedRecords`. It reads no files."""
        splits = self.splits
        return isinstance(splits, dict) and any(isinstance(records, GeneratedRecords) for records in splits.values())

    @property
    def training_split(self) -> str | None:
        """The name of the split to train on, or None if there is only `test`."""
        return next((name for name in ("train", "all", "val") if name in self.splits), None)
