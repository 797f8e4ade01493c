"""Reads COCO annotation files into one dataset."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from common.data.discovery.annotation_files import AnnotationFileError
from common.data.discovery.image_index import ImageIndex
from common.data.discovery.paths import filter_by_suffix, get_stem, infer_split_from_name, infer_split_from_path
from common.data.formats.builder import DatasetBuilder, RecordBuilder, check_class_count
from common.data.formats.coco_files import is_coco_file, is_other_task, select_annotation_files
from common.data.formats.coco_schema import (
    CocoAnnotation,
    CocoCategory,
    CocoImage,
    get_id_key,
    parse_file,
    parse_id,
    parse_object,
)
from common.data.formats.values import parse_number
from common.data.records import Dataset, Problem
from common.errors import UserError, format_list
from common.spec import Classes
from common.system.limits import MAX_OBJECTS


class _Class(NamedTuple):
    id: int | str
    name: str


def read_coco(root: str, files: Sequence[str], image_index: ImageIndex) -> Dataset:
    """Returns the dataset in the JSON files among `files`, which are below `root`."""
    builder, json_paths = DatasetBuilder(), filter_by_suffix(files, ".json")
    splits_by_path = select_annotation_files(root, json_paths)
    classes: list[_Class] = []
    # The training split comes first, so that its class ids are the ones that are kept.
    for path, split in sorted(splits_by_path.items(), key=lambda item: item[1] != "train"):
        content = parse_file(path)
        labels_by_id = _merge_categories(path, content.categories, classes, builder)
        records_by_id = _add_images(path, split, content.images, image_index, builder)
        if content.annotations is msgspec.UNSET:
            builder.add_warning(path, 'file without "annotations", read as unlabeled images')
        _add_annotations(path, split, content.annotations or [], records_by_id, labels_by_id, builder)
        if _has_corner_boxes(records_by_id.values()):
            reason = "its boxes look like [x0, y0, x1, y1], but COCO's bbox is [x, y, width, height]"
            raise AnnotationFileError(path, reason)
    for path in (path for path in json_paths if path not in splits_by_path):
        if names := _list_unread_images(path, root, image_index, builder):
            message = f"labels {len(names):,} images that the selected JSON files lack ({format_list(names, 3)})"
            builder.problems.append(Problem(path, "", f"{message}; merge the files, or move this one", fatal=True))
        else:
            builder.add_warning(path, "JSON file ignored; to use it, pass it as --data")
    ids, class_names = tuple(entry.id for entry in classes), tuple(entry.name for entry in classes)
    return builder.build_dataset("coco", Classes(ids, class_names), root)


def _list_unread_images(path: str, root: str, image_index: ImageIndex, builder: DatasetBuilder) -> list[str]:
    """Returns the names of the existing images that only the unselected JSON file `path` labels."""
    if is_other_task(path) or not is_coco_file(path):
        return []
    try:
        content = parse_file(path)
    except AnnotationFileError:
        return []
    labeled_ids = {get_id_key(annotation.image_id) for annotation in content.annotations or []}
    names = [str(image.file_name) for image in content.images if get_id_key(image.id) in labeled_ids]
    read_images = {record.image_path for record in builder.iterate_records()}
    split = infer_split_from_name(get_stem(path)) or infer_split_from_path(path, root)
    resolved = image_index.resolve_names(names, os.path.dirname(path), split)
    return [name for name, paths in zip(names, resolved, strict=True) if paths and read_images.isdisjoint(paths)]


def _merge_categories(
    path: str, categories: list[CocoCategory], classes: list[_Class], builder: DatasetBuilder
) -> dict[str, int]:
    """Appends a file's new categories to `classes`, matching by name. Returns the label of each category id."""
    check_class_count(len(categories), path)
    declared: dict[str, _Class] = {}
    for category in categories:
        key = get_id_key(category.id)
        entry = _Class(parse_id(category.id), str(category.name).strip() or key)
        if (previous := declared.setdefault(key, entry)).name != entry.name:
            reason = f"category id {entry.id} is both {previous.name!r} and {entry.name!r}; give each its own id"
            raise AnnotationFileError(path, reason)
    labels_by_class = {(str(entry.id), entry.name): label for label, entry in enumerate(classes)}
    labels_by_name = {entry.name: label for label, entry in enumerate(classes)}
    used_ids = {str(entry.id) for entry in classes}
    labels_by_id = {}
    for key, entry in declared.items():
        label = labels_by_class.get((key, entry.name), labels_by_name.get(entry.name))
        if label is None:
            if key in used_ids:
                integer_ids = (other.id for other in (*classes, *declared.values()) if isinstance(other.id, int))
                entry = entry._replace(id=max(integer_ids, default=0) + 1)
            label = len(classes)
            classes.append(entry)
        labels_by_id[key] = label
    if any(str(classes[label].id) != key for key, label in labels_by_id.items()):
        builder.add_warning(path, "file with different class ids, joined to the others by class name")
    return labels_by_id


def _add_images(
    path: str, split: str | None, images: list[CocoImage], image_index: ImageIndex, builder: DatasetBuilder
) -> dict[str, RecordBuilder]:
    """Adds a record for each of `images` to `builder`. Returns the records by image id."""
    directory = os.path.dirname(path)
    records: dict[str, RecordBuilder] = {}
    for index, image in enumerate(images):
        name = image.file_name or image.coco_url  # LVIS has only the latter.
        if image.id is None or not isinstance(name, str):
            builder.add_error(path, f"images[{index}]", 'an image needs an "id" and a "file_name"', split)
        elif previous := records.get(key := get_id_key(image.id)):
            if previous.file_name == name:
                previous.add_warning(f"images[{index}]", "image listed twice, read once")
            else:
                previous.add_error(f"images[{index}]", f"image id {image.id!r} is both {previous.file_name} and {name}")
        else:
            record = records[key] = RecordBuilder(parse_id(image.id), name, os.path.join(directory, name), path)
            with contextlib.suppress(ValueError):  # Without a size, validation reads it from the image.
                record.height, record.width = round(parse_number(image.height)), round(parse_number(image.width))
            builder.add_record(split, record)
    resolved = image_index.resolve_names([record.file_name for record in records.values()], directory, split)
    for record, candidates in zip(records.values(), resolved, strict=True):
        record.set_image_path(candidates)
    return records


def _add_annotations(
    path: str,
    split: str | None,
    annotations: list[CocoAnnotation],
    records_by_id: dict[str, RecordBuilder],
    labels_by_id: dict[str, int],
    builder: DatasetBuilder,
) -> None:
    for index, annotation in enumerate(annotations):
        record = records_by_id.get(get_id_key(annotation.image_id))
        try:
            if record is None:
                raise UserError(f'image_id {annotation.image_id!r} is not among the "images"')
            if (label := labels_by_id.get(get_id_key(annotation.category_id))) is None:
                known_ids = format_list(list(labels_by_id))
                raise UserError(f'category_id {annotation.category_id!r} is not among the "categories" ({known_ids})')
            if len(record.objects) <= MAX_OBJECTS:  # One object over the limit suffices to reject the record.
                record.objects.append(parse_object(annotation, label))
        except UserError as error:
            entry = f"annotations[{index}]" + ("" if annotation.id is None else f" (id {annotation.id})")
            if record is None:
                builder.add_error(path, entry, str(error), split)
            else:
                record.add_error(entry, str(error))


def _has_corner_boxes(records: Iterable[RecordBuilder]) -> bool:
    """Returns whether many boxes extend far outside their images, while all would fit if read as x0, y0, x1, y1."""
    box_count = outside_count = 0
    for record in records:
        for x0, y0, x1, y1, *_ in record.objects:
            if not (x0 <= x1 - x0 <= record.width + 1 and y0 <= y1 - y0 <= record.height + 1):
                return False
            box_count += 1
            outside_count += x1 > 1.1 * record.width or y1 > 1.1 * record.height
    return box_count >= 5 and outside_count > box_count / 4
