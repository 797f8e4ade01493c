"""Detects the annotation formats in a directory, and selects one that loses no labels."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from common.data.discovery.annotation_files import read_bytes
from common.data.discovery.image_index import ImageIndex
from common.data.discovery.paths import filter_by_suffix, get_stem, normalize_name
from common.data.formats import coco, coco_files, voc, yolo, yolo_config
from common.data.formats.builder import NoImagesError
from common.data.formats.unsupported import detect_unsupported_format
from common.data.records import Dataset, Problem, Record
from common.errors import UserError, format_list

READERS = {"coco": coco.read_coco, "voc": voc.read_voc, "yolo": yolo.read_yolo}
_EXPORT_ADVICE = (
    "Export the data as COCO (a .json per split), Pascal VOC (an .xml per image) or YOLO (a .txt per image)"
)
_MAX_COORDINATE_DIFFERENCE = 0.02  # Normalized. Converters round coordinates, and shift VOC's by a pixel.


def read_directory(root: str, files: Sequence[str], image_index: ImageIndex, data_format: str | None) -> Dataset:
    """Returns the dataset in `files`, which are below `root`. A `data_format` of None is detected."""
    unsupported = {path: name for path in files if (name := detect_unsupported_format(path))}
    files = [path for path in files if path not in unsupported]
    if data_format:
        return READERS[data_format](root, files, image_index)
    formats = _detect_formats(files)
    if unsupported and not formats:
        raise make_unsupported_error(*next(iter(unsupported.items())))
    if len(formats) > 1:
        dataset = _select_dataset(root, _read_formats(root, files, image_index, formats))
    else:
        format_name = formats[0] if formats else _guess_format(root, files, image_index)
        dataset = READERS[format_name](root, files, image_index)
    problems = [
        Problem(root, "", f"{name.upper()} labels in addition to the ones read, ignored", fatal=False)
        for name in formats
        if name != dataset.format
    ]
    if unsupported:
        problems += _report_unsupported_files(unsupported, dataset, image_index)
    return dataclasses.replace(dataset, problems=[*dataset.problems, *problems])


def make_unsupported_error(path: str, format_name: str) -> UserError:
    """Returns the error for a file in a format without a reader."""
    return UserError(f"{path} has labels in the {format_name} format, which is not supported. {_EXPORT_ADVICE}.")


def _report_unsupported_files(
    format_names: dict[str, str], dataset: Dataset, image_index: ImageIndex
) -> Iterator[Problem]:
    """Yields a problem for each path in `format_names`. It is fatal if `dataset` lacks the labels of that file."""
    labeled_stems = {_get_image_stem(record) for record in _list_labeled_records(dataset)}
    read_images = {record.picture for records in dataset.splits.values() for record in records}
    unread_names = {os.fsencode(os.path.basename(path)) for path in image_index.images if path not in read_images}
    for path, name in format_names.items():
        if image_index.has_stem(get_stem(path)):
            is_fatal = normalize_name(get_stem(path)) not in labeled_stems
        else:  # One file for many images. It is searched for their names, not decoded.
            is_fatal = bool(unread_names) and not unread_names.isdisjoint(re.split(rb'[\s",;/\\]+', read_bytes(path)))
        outcome = f"convert them, or pass --data_format {dataset.format} to ignore them" if is_fatal else "ignored"
        yield Problem(path, "", f"labels in the {name} format, which is not supported; {outcome}", is_fatal)


def _detect_formats(files: Sequence[str]) -> list[str]:
    """Returns the formats that are present, starting with the one that declares most about classes and splits."""
    is_present = {
        "coco": any(map(coco_files.is_coco_file, filter_by_suffix(files, ".json"))),
        "voc": any(map(voc.is_voc_file, filter_by_suffix(files, ".xml"))),
        "yolo": any(map(yolo.is_label_file, filter_by_suffix(files, ".txt"))),
    }
    order = ("coco", "yolo", "voc") if any(map(yolo_config.is_config_file, files)) else ("coco", "voc", "yolo")
    return [name for name in order if is_present[name]]


def _guess_format(root: str, files: Sequence[str], image_index: ImageIndex) -> str:
    """Returns the format whose reader is most likely to explain why `files` match no format."""

    def has_file_per_image(suffix: str) -> bool:
        return any(image_index.has_stem(get_stem(path)) for path in filter_by_suffix(files, suffix))

    if any(map(yolo_config.is_config_file, files)) or has_file_per_image(".txt"):
        return "yolo"
    if has_file_per_image(".xml"):
        return "voc"
    json_paths = filter_by_suffix(files, ".json")
    if len(json_paths) == 1 or any(map(coco_files.has_conventional_name, json_paths)):
        return "coco"
    suffix_counts = collections.Counter(os.path.splitext(path)[1].lower() or "other" for path in files)
    counts = [f"{count:,} {suffix}" for suffix, count in suffix_counts.items()]
    content = f"these files: {format_list(counts)}" if counts else "no files"
    raise UserError(f"Found no labels in a supported format in {root}, which contains {content}. {_EXPORT_ADVICE}.")


def _read_formats(root: str, files: Sequence[str], image_index: ImageIndex, formats: Sequence[str]) -> list[Dataset]:
    """Returns the dataset of each of `formats` that has images."""
    datasets, errors = [], []
    for name in formats:
        try:
            datasets.append(READERS[name](root, files, image_index))
        except NoImagesError as error:
            errors.append(error)
        except UserError as error:
            others = " or ".join(other for other in formats if other != name)
            raise UserError(f"{error}\nTo ignore the {name.upper()} labels, pass --data_format {others}.") from error
    if not datasets:
        raise errors[0]
    return datasets


def _select_dataset(root: str, datasets: Sequence[Dataset]) -> Dataset:
    """Returns the first complete dataset, which labels every image that any labels, if all complete ones agree."""
    summaries = [_summarize_boxes(dataset) for dataset in datasets]
    all_images = set().union(*summaries)
    complete_indices = [index for index, summary in enumerate(summaries) if summary.keys() == all_images]
    if complete_indices:
        expected, *others = (summaries[index] for index in complete_indices)
        differing_stems = [
            key[0]
            for actual in others
            for key in actual
            if (abs(actual[key] - expected[key]) > _MAX_COORDINATE_DIFFERENCE).any()
        ]
        if not differing_stems:
            return datasets[complete_indices[0]]
        conflict = f"their boxes differ for {format_list(differing_stems, 3)}"
    else:
        conflict = "each labels images that another lacks"
    lines = [f"{root} has labels in several formats, and {conflict}. Choose one:"]
    for dataset, summary in zip(datasets, summaries, strict=True):
        box_count = sum(len(record.boxes) for record in _list_labeled_records(dataset))
        counts = f"{box_count:,} boxes in {len(summary):,} images"
        lines.append(f"  --data_format {dataset.format}: {counts} ({', '.join(dataset.splits)})")
    raise UserError("\n".join(lines))


def _summarize_boxes(dataset: Dataset) -> dict[tuple[str, int], np.ndarray]:
    """Returns each labeled image's mean normalized box, which is NaN if its size is unknown, and its box count.

    Keys are (stem, occurrence), not paths, because a converter often copies the images.
    """
    summaries, occurrences = {}, collections.Counter[str]()
    for record in sorted(_list_labeled_records(dataset), key=lambda record: str(record.picture)):
        stem = _get_image_stem(record)
        occurrences[stem] += 1
        size = np.tile([record.width or np.nan, record.height or np.nan], 2)
        boxes = (record.boxes[record.is_trainable] / size).clip(0, 1)
        summaries[stem, occurrences[stem]] = np.append(boxes.sum(axis=0) / max(len(boxes), 1), len(boxes))
    return summaries


def _list_labeled_records(dataset: Dataset) -> list[Record]:
    """Returns one record for each existing image that has boxes, or labels that could not be read."""
    invalid_ids = {(problem.split, problem.image_id) for problem in dataset.problems if problem.fatal}
    records_by_path = {
        str(record.picture): record
        for split, records in dataset.splits.items()
        for record in records
        if len(record.boxes) or (split, record.image_id) in invalid_ids
    }
    return [record for path, record in records_by_path.items() if os.path.exists(path)]


def _get_image_stem(record: Record) -> str:
    return normalize_name(get_stem(str(record.picture)))
