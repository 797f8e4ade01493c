"""Builds a `Dataset` from a reader's output, so that every format gets the same repairs and limits."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common.data.discovery.paths import SPLITS, get_relative_path
from common.data.records import Dataset, Problem, Record
from common.errors import UserError, format_list
from common.spec import Classes
from common.system.limits import MAX_CLASSES, MAX_OBJECTS

TOO_MANY_OBJECTS = f"exceeds the limit of {MAX_OBJECTS:,} objects in one image; split the image into tiles"


class NoImagesError(UserError):
    """A reader found no image for any of its label files."""


class LabeledObject(NamedTuple):
    """One labeled box, in pixels."""

    x0: float
    y0: float
    x1: float
    y1: float
    label: int  # An index into the dataset's classes.
    is_crowd: bool = False
    is_difficult: bool = False
    area: float = math.nan  # Unless it is positive, the area of the box is used.


@dataclasses.dataclass(slots=True)
class RecordBuilder:
    """The mutable form of a `Record`. A `height` or `width` of 0 is unknown, and validation reads it from the image."""

    image_id: int | str
    file_name: str
    image_path: str
    annotation_path: str
    height: int = 0
    width: int = 0
    objects: list[LabeledObject] = dataclasses.field(default_factory=list)
    problems: list[tuple[str, str, bool]] = dataclasses.field(default_factory=list)  # Entry, message, is fatal.

    def add_error(self, entry: str, message: str) -> None:
        """Records a fatal problem. `entry` locates it in the annotation file, and may be empty."""
        self.problems.append((entry, message, True))

    def add_warning(self, entry: str, message: str) -> None:
        """Records a repaired problem."""
        self.problems.append((entry, message, False))

    def set_image_path(self, candidates: Sequence[str]) -> None:
        """Uses the first of `candidates`. If there is none, validation reports `image_path` as missing."""
        if candidates:
            self.image_path = candidates[0]
        if len(candidates) > 1:
            message = f"could be any of {format_list(candidates, 3)}; pass their directory as --images"
            self.add_error(self.file_name, message)

    def build_record(self) -> Record:
        """Returns the record, with the corners of each box in order."""
        if len(self.objects) > MAX_OBJECTS:
            self.add_error(self.file_name, TOO_MANY_OBJECTS)
        table = np.array(self.objects, np.float64).reshape(-1, len(LabeledObject._fields))
        starts, ends = table[:, :2], table[:, 2:4]
        labels, is_crowd, is_difficult, areas = table[:, 4:].T
        for index in np.flatnonzero((ends < starts).any(axis=1)):
            self.add_warning(f"{self.file_name}, box {index + 1}", "box with its corners in reverse order, swapped")
        return Record(
            image_id=self.image_id,
            file_name=self.file_name,
            picture=self.image_path,
            height=self.height,
            width=self.width,
            boxes=np.concatenate([np.minimum(starts, ends), np.maximum(starts, ends)], axis=1),
            labels=labels.astype(np.int32),
            crowd=is_crowd > 0,
            difficult=is_difficult > 0,
            areas=np.where(areas > 0, areas, np.abs(ends - starts).prod(axis=1)),
        )


class DatasetBuilder:
    """Collects the records and problems of one dataset. A `split` of None is unknown."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self._records_by_split: dict[str, list[RecordBuilder]] = collections.defaultdict(list)

    def add_record(self, split: str | None, record: RecordBuilder) -> None:
        self._records_by_split[split or "all"].append(record)

    def iterate_records(self) -> Iterator[RecordBuilder]:
        """Yields the records of all splits."""
        for records in self._records_by_split.values():
            yield from records

    def add_error(self, path: str, entry: str, message: str, split: str | None = None) -> None:
        """Records a fatal problem that belongs to no record."""
        self.problems.append(Problem(path, entry, message, fatal=True, split=split or "all"))

    def add_warning(self, path: str, message: str) -> None:
        """Records a repaired problem that belongs to no split."""
        self.problems.append(Problem(path, "", message, fatal=False))

    def build_dataset(self, format_name: str, classes: Classes, root: str) -> Dataset:
        """Returns the dataset. If some records have a split, those without one are added to `train`."""
        check_class_count(len(classes), root)
        records_by_split = self._records_by_split
        if "all" in records_by_split and len(records_by_split) > 1:
            if "train" in records_by_split:
                for record in records_by_split["all"]:
                    record.add_warning("", "image in no split, added to train")
            records_by_split["train"] += records_by_split.pop("all")
        default_split = "all" if "all" in records_by_split else "train"
        problems = [
            dataclasses.replace(problem, split=default_split) if problem.split == "all" else problem
            for problem in self.problems
        ]
        splits = {}
        for split in SPLITS:
            if records := records_by_split.get(split):
                _make_ids_unique(records, root)
                splits[split] = [record.build_record() for record in records]
                problems += [
                    Problem(record.annotation_path, *fields, split, record.image_id)
                    for record in records
                    for fields in record.problems
                ]
        if not splits:
            causes = "".join(f"\n  {problem}" for problem in problems[:5])
            raise NoImagesError(
                f"Found no labeled images in {root}. If they are elsewhere, add --images DIRECTORY.{causes}"
            )
        return Dataset(format_name, classes, splits, problems)


def check_class_count(class_count: int, path: str) -> None:
    """Raises `UserError` if the `class_count` of the file or dataset at `path` exceeds the limit."""
    if class_count > MAX_CLASSES:
        raise UserError(
            f"{path} has {class_count:,} classes, which exceeds the limit of {MAX_CLASSES:,}. Merge or remove some."
        )


def _make_ids_unique(records: list[RecordBuilder], root: str) -> None:
    """Replaces each id that several records have by the image's path relative to `root`."""
    id_counts = collections.Counter(record.image_id for record in records)
    for record in records:
        if id_counts[record.image_id] > 1:
            path = unique_id = get_relative_path(record.image_path, root)
            while unique_id in id_counts:
                id_counts[path] += 1
                unique_id = f"{path}#{id_counts[path]}"
            record.add_warning(record.file_name, "image id used more than once, replaced by the image's path")
            record.image_id = unique_id
            id_counts[unique_id] = 1
