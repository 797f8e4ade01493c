"""Finds a dataset's problems, and repairs the harmless ones, before any of it is used."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from common.data.records import Dataset, GeneratedRecords, MissingImageProblem, Problem, Record
from common.data.validation.duplicates import find_copies
from common.data.validation.inspection import inspect_records
from common.data.validation.sizes import reconcile_sizes
from common.errors import UserError, format_list
from common.images.decoding import ImageError, ImageInfo, ImageNotFoundError
from common.system.logging import logger


def validate_dataset(dataset: Dataset, splits: Sequence[str], *, skip_bad_files: bool = False) -> Dataset:
    """Returns the repaired dataset with only `splits`, and logs the repairs.

    A fatal problem raises `UserError`. With `skip_bad_files`, its image is dropped instead. Copies of training images
    are left to `choose_splits`, which excludes and reports them.
    """
    dataset = _repair_dataset(dataset, splits, merge_duplicates=True)
    for line in describe_repairs(dataset.problems):
        logger.warning(f"Data: {line}")
    errors = [problem for problem in dataset.problems if problem.fatal]
    if not errors:
        return dataset
    if not skip_bad_files:
        raise UserError(_describe_errors(errors))
    invalid_ids = {(error.split, error.image_id) for error in errors}
    valid_splits = {
        split: [record for record in records if (split, record.image_id) not in invalid_ids]
        for split, records in dataset.splits.items()
    }
    skipped_count = sum(len(dataset.splits[split]) - len(records) for split, records in valid_splits.items())
    logger.warning(
        f"Skipping {_format_count(skipped_count, 'image')} and these labels:\n  " + "\n  ".join(map(str, errors))
    )
    for split, records in valid_splits.items():
        if not records:
            raise UserError(f"skip_bad_files leaves no image in the {split} split. Fix the problems above.")
    return dataclasses.replace(dataset, splits=valid_splits)


def inspect_dataset(dataset: Dataset, splits: Sequence[str], *, merge_duplicates: bool = True) -> Dataset:
    """Returns the repaired dataset with only `splits` and all of their problems, none of which is logged or raised.

    With `merge_duplicates`, a box that repeats another in every field is removed.
    """
    dataset = _repair_dataset(dataset, splits, merge_duplicates)
    return dataclasses.replace(dataset, problems=[*dataset.problems, *_find_training_copies(dataset)])


def has_objects(records: Sequence[Record]) -> bool:
    """Returns whether any record has a box that can be trained on."""
    return any(record.is_trainable.any() for record in records)


def describe_missing_objects(split: str, records: Sequence[Record]) -> str:
    """Returns a phrase that explains why `has_objects(records)` is False."""
    phrases = [f"no boxes to learn from in the {split} split"]
    if crowd_count := sum(int(record.crowd.sum()) for record in records):
        phrases.append(f"{crowd_count:,} are crowds, so set iscrowd to 0 where a box holds one object")
    if empty_count := sum(len(record.boxes) for record in records) - crowd_count:
        phrases.append(f"{empty_count:,} have zero width or height")
    return "; ".join(phrases)


def describe_repairs(problems: Sequence[Problem]) -> list[str]:
    """Returns a line for each distinct message among the non-fatal `problems`, with its count and first files."""
    files_by_message = collections.defaultdict(list)
    for problem in problems:
        if not problem.fatal:
            files_by_message[problem.message].append(problem.file)
    return [
        f"{len(files):,} x {message} ({format_list(list(dict.fromkeys(files)), 3)})"
        for message, files in files_by_message.items()
    ]


def _describe_errors(errors: Sequence[Problem]) -> str:
    lines = [
        f"The data has {_format_count(len(errors), 'problem')} that would lose or misplace labels:",
        "  " + format_list(errors, 10, "\n  "),
    ]
    if sum(isinstance(error, MissingImageProblem) for error in errors) > len(errors) / 2:
        lines.append("If the images are in another directory, add --images DIRECTORY.")
    lines.append("--mode check lists every problem. To skip these files, add --config.skip_bad_files=True.")
    return "\n".join(lines)


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _make_problem(
    split: str, record: Record, entry: str, message: str, is_fatal: bool, problem_type: type[Problem] = Problem
) -> Problem:
    file = record.picture if isinstance(record.picture, str) else record.file_name
    return problem_type(file, entry, message, is_fatal, split, record.image_id)


def _repair_dataset(dataset: Dataset, splits: Sequence[str], merge_duplicates: bool) -> Dataset:
    other_splits = set(dataset.splits).difference(splits)
    problems = [problem for problem in dataset.problems if problem.split not in other_splits]
    repaired_splits = {split: dataset.splits[split] for split in splits}
    for split, original_records in repaired_splits.items():
        if isinstance(original_records, GeneratedRecords):
            continue
        records, split_problems = _repair_split(split, original_records)
        problems += split_problems
        for index, record in enumerate(records if merge_duplicates else ()):
            records[index], duplicates = _merge_duplicate_boxes(record)
            message = "exact duplicate of another box, counted once"
            problems += [_make_problem(split, record, f"box {box + 1}", message, False) for box in duplicates]
        repaired_splits[split] = records
    return dataclasses.replace(dataset, splits=repaired_splits, problems=problems)


def _repair_split(split: str, original_records: Sequence[Record]) -> tuple[list[Record], list[Problem]]:
    """Returns the records with the size, digest and thumbnail of their images, and the problems of images and boxes."""
    records, problems, size_mismatches = list(original_records), [], {}
    valid_indices = {index for index, record in enumerate(records) if record.digest}  # Inspected by their reader.
    pending = [index for index in range(len(records)) if index not in valid_indices]
    for index, info in zip(pending, inspect_records(split, [records[index] for index in pending]), strict=True):
        record = records[index]
        if isinstance(info, ImageError):
            problem_type = MissingImageProblem if isinstance(info, ImageNotFoundError) else Problem
            problems.append(_make_problem(split, record, f"image {record.image_id}", info.reason, True, problem_type))
            continue
        problems += [_make_problem(split, record, "", message, False) for message in _list_image_warnings(info)]
        record, header = dataclasses.replace(record, digest=info.digest, thumbnail=info.thumbnail), info.header
        if min(record.height, record.width) <= 0 or (record.height, record.width) == header[:2]:
            records[index] = dataclasses.replace(record, height=header.height, width=header.width)
            valid_indices.add(index)
        else:
            size_mismatches[index] = record, header
    reconciled = reconcile_sizes(list(size_mismatches.values()))
    for index, (record, message, is_fatal) in zip(size_mismatches, reconciled, strict=True):
        records[index] = record
        problems.append(_make_problem(split, record, f"image {record.image_id}", message, is_fatal))
        if not is_fatal:
            valid_indices.add(index)
    for index in sorted(valid_indices):
        problems += [_make_problem(split, records[index], *fields) for fields in _find_box_problems(records[index])]
    return records, problems


def _list_image_warnings(info: ImageInfo) -> Iterator[str]:
    if info.is_sixteen_bit:
        yield "16-bit or deeper image, reduced to 8 bits"
    if info.has_multiple_frames:
        yield "image with several pages or frames, of which only the first page is read"


def _find_box_problems(record: Record) -> Iterator[tuple[str, str, bool]]:
    """Yields each problem's entry, its message, and whether it is fatal."""
    if not len(record.boxes):
        return
    size = np.array([record.width, record.height])
    top_left, bottom_right = record.boxes[:, :2], record.boxes[:, 2:]
    is_empty = (bottom_right - top_left).min(axis=1) <= 0
    if bottom_right.max() <= 2 and size.max() >= 16 and not is_empty.all() and (record.boxes % 1).any():
        yield "all boxes", "coordinates lie in 0..1, but must be in pixels; multiply by the width and height", True
        return
    is_outside = np.minimum(size - top_left, bottom_right).min(axis=1) <= 0
    is_partly_outside = ((top_left < -0.5) | (bottom_right > size + 0.5)).any(axis=1)  # Less is rounding error.
    for index in np.flatnonzero(is_empty | is_outside | is_partly_outside):
        entry = f"box {index + 1} at ({', '.join(f'{value:g}' for value in record.boxes[index])})"
        if is_empty[index]:
            yield entry, "box of zero size, not trained on", False
        elif is_outside[index]:
            yield entry, f"the box lies entirely outside the {record.width}x{record.height} image", True
        else:
            yield entry, "box partly outside its image, clipped for training", False


def _merge_duplicate_boxes(record: Record) -> tuple[Record, list[int]]:
    """Returns the record without the objects that repeat an earlier one in every field, and their indices."""
    fields = {name: getattr(record, name) for name in ("boxes", "labels", "crowd", "difficult", "areas")}
    first_indices: dict[bytes, int] = {}
    rows = enumerate(np.column_stack(list(fields.values())) if len(record.boxes) > 1 else ())
    duplicates = [index for index, row in rows if first_indices.setdefault(row.tobytes(), index) != index]
    if duplicates:
        unique_fields = {name: np.delete(values, duplicates, axis=0) for name, values in fields.items()}
        record = dataclasses.replace(record, **unique_fields)
    return record, duplicates


def _find_training_copies(dataset: Dataset) -> Iterator[Problem]:
    """Yields a warning for each image of another split that is a copy of an image of `train`."""
    if "train" not in dataset.splits or dataset.is_generated:
        return
    for split, records in dataset.splits.items():
        if split == "train":
            continue
        message = f"{split} image that is a copy of a training image"
        if split == "val":
            message += ", excluded from validation"
        for index, original in find_copies(records, dataset.splits["train"]).items():
            yield _make_problem(split, records[index], f"as {original.file_name}", message, False)
