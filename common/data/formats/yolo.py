"""Reads YOLO labels, as Ultralytics, Darknet, Roboflow, CVAT and Label Studio lay them out."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from common.data.discovery.annotation_files import AnnotationFileError, read_prefix, read_text
from common.data.discovery.image_index import ImageIndex
from common.data.discovery.paths import filter_by_suffix, get_stem
from common.data.formats.builder import TOO_MANY_OBJECTS, DatasetBuilder, LabeledObject, RecordBuilder
from common.data.formats.pairing import LabelPairing
from common.data.formats.yolo_config import is_class_list, read_config
from common.data.formats.yolo_rows import RowLayout, infer_layout, parse_box, parse_label, parse_values
from common.data.formats.yolo_splits import list_source_images, resolve_split_sources
from common.data.records import Dataset
from common.errors import UserError
from common.images.decoding import ImageError, read_image_size
from common.spec import Classes
from common.system.limits import MAX_OBJECTS
from common.system.logging import make_progress_bar


class _Row(NamedTuple):
    line_number: int
    excerpt: str  # For messages.
    label: int
    values: np.ndarray  # The columns after the class.


def is_label_file(path: str) -> bool:
    """Returns whether a text file starts with a row of at least five numbers."""
    return bool(re.match(rb"\W*\d[\d.e+]*([^\S\r\n]+[-+.\de]+){4}", read_prefix(path, 256)))


def read_yolo(root: str, files: Sequence[str], image_index: ImageIndex, config_path: str | None = None) -> Dataset:
    """Returns the dataset in `files`, which are below `root`. `config_path` is a config that `--data` names."""
    builder = DatasetBuilder()
    config = read_config(root, files, config_path)
    sources = resolve_split_sources(config, files, image_index, builder)
    listed_splits: dict[str | None, list[str]] = {
        split: [image for source in paths for image in list_source_images(source, split, image_index)]
        for split, paths in sources.items()
    }
    if unindexed := {image for images in listed_splits.values() for image in images}.difference(image_index.images):
        external_images = sorted(filter(os.path.isfile, unindexed))
        files = [*files, *(path for image in external_images for path in _find_label_files(image))]
        image_index = ImageIndex(image_index.root, [*image_index.images, *image_index.ignored_copies, *external_images])
    source_paths = {source for paths in sources.values() for source in paths}
    label_paths = [
        path
        for path in filter_by_suffix(files, ".txt")
        if path not in source_paths
        and not is_class_list(path)
        and (image_index.has_stem(get_stem(path)) or is_label_file(path))
    ]
    pairing = LabelPairing(root, image_index, dict.fromkeys(label_paths, ""), builder)
    splits = listed_splits if any(listed_splits.values()) else pairing.infer_splits()
    has_missing_split = [] in (sources.get("train"), sources.get("val"))
    labels_by_id = {id: label for label, id in enumerate(config.classes.ids)} if config.classes else None
    deferred: list[tuple[RecordBuilder, list[_Row]]] = []  # Files with long rows, whose layout depends on all files.
    with make_progress_bar("Reading labels", sum(map(len, splits.values())), unit="file") as progress_bar:
        for record, label_path in pairing.add_records(splits, has_missing_split=has_missing_split):
            with contextlib.suppress(ImageError):  # Validation reports it.
                record.height, record.width = read_image_size(record.image_path)
            rows = list(_read_rows(label_path, record, labels_by_id)) if label_path else []
            if any(len(row.values) > 4 for row in rows):
                deferred.append((record, rows))
            else:
                _add_objects(record, rows, RowLayout())
            progress_bar.update()
    long_rows = [row.values for _, rows in deferred for row in rows if len(row.values) > 4]
    layout = infer_layout(long_rows, has_keypoints=config.has_keypoints, task=config.task)
    for record, rows in deferred:
        _add_objects(record, rows, layout)
        if layout.has_confidence and any(len(row.values) % 2 for row in rows):
            record.add_warning("", "label file whose last column is read as a confidence, and ignored")
    for path in filter(is_label_file, pairing.orphans):
        pairing.report_orphan(path)
    return builder.build_dataset("yolo", config.classes or _make_numbered_classes(root, builder), root)


def _find_label_files(image: str) -> list[str]:
    """Looks where Darknet and Ultralytics do: next to the image, and with `labels` for the last `images`."""
    sibling = os.path.splitext(image)[0] + ".txt"
    parallel = f"{os.sep}labels{os.sep}".join(sibling.rsplit(f"{os.sep}images{os.sep}", 1))
    return [path for path in dict.fromkeys((sibling, parallel)) if os.path.isfile(path)]


def _read_rows(path: str, record: RecordBuilder, labels_by_id: Mapping[int | str, int] | None) -> Iterator[_Row]:
    """Yields the valid rows of a label file, and adds an error to `record` for each of the others."""
    try:
        text = read_text(path)
    except AnnotationFileError as error:
        record.add_error("", error.reason)
        return
    # Before splitting, whose memory is many times the file's size.
    if len(text) > 10**6 and text.count("\n") > 4 * MAX_OBJECTS:
        record.add_error("", TOO_MANY_OBJECTS)
        return
    for line_number, line in enumerate(text.splitlines(), 1):
        if fields := line.partition("#")[0].split():
            excerpt = f"{line.strip()!r:.80}"
            try:
                yield _Row(line_number, excerpt, parse_label(fields[0], labels_by_id), parse_values(fields[1:]))
            except UserError as error:
                record.add_error(f"line {line_number}", f"{error}: {excerpt}")


def _add_objects(record: RecordBuilder, rows: Sequence[_Row], layout: RowLayout) -> None:
    width, height = record.width or 1, record.height or 1
    for row in rows:
        try:
            x0, y0, x1, y1 = parse_box(row.values.tolist(), layout)
        except UserError as error:
            record.add_error(f"line {row.line_number}", f"{error}: {row.excerpt}")
        else:
            record.objects.append(LabeledObject(x0 * width, y0 * height, x1 * width, y1 * height, row.label))


def _make_numbered_classes(root: str, builder: DatasetBuilder) -> Classes:
    builder.add_warning(root, "no data.yaml or classes.txt names the classes, so they are named by their numbers")
    labels = (item.label for record in builder.iterate_records() for item in record.objects)
    ids = tuple(range(max(labels, default=-1) + 1))
    return Classes(ids, tuple(map(str, ids)))
