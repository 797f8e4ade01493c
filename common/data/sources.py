"""Opens the dataset that `--data` names: a directory, a ZIP, an annotation file, a TFDS name or `shapes`."""

import os
from pathlib import Path

from common.data.discovery.archives import extract_archive
from common.data.discovery.image_index import ImageIndex
from common.data.discovery.paths import get_stem
from common.data.formats import coco, voc, yolo, yolo_config
from common.data.formats.selection import READERS, make_unsupported_error, read_directory
from common.data.formats.unsupported import detect_unsupported_format
from common.data.records import Dataset
from common.errors import UserError, format_list
from common.images.decoding import is_image
from common.system.directories import list_files

_ACCEPTED_DATA = "a directory, ZIP or annotation file in COCO, Pascal VOC or YOLO format, tfds:coco/2017, or shapes"
_ACCEPTED_IMAGES = "the directory or ZIP that contains the images"


def open_dataset(data: str | Path, *, images: str | Path | None = None, data_format: str | None = None) -> Dataset:
    """Returns the records of a dataset, before validation.

    Args:
        data: A directory, ZIP or annotation file, `tfds:NAME`, or `shapes`.
        images: A directory or ZIP with the images, if they are stored apart from the annotations.
        data_format: The format to read, if `data` contains several.
    """
    if data_format and data_format not in READERS:
        raise UserError(f"--data_format must be one of {', '.join(READERS)}, not {data_format!r}.")
    dataset = _read_source(data, images, data_format)
    if data_format and dataset.format != data_format:
        raise UserError(f"--data_format is {data_format}, but {data} is in the {dataset.format} format.")
    return dataset


def list_data_inputs(data: str | Path, output: str | Path) -> list[str]:
    """Returns the paths in `data` that may be earlier results in the directory `output`."""
    path = os.path.realpath(os.path.expanduser(data))
    return list_files(path) if os.path.isdir(path) and path == os.path.realpath(os.path.expanduser(output)) else [path]


def _read_source(data: str | Path, images: str | Path | None, data_format: str | None) -> Dataset:
    if data == "shapes":
        from common.data.shapes import shapes_dataset

        return shapes_dataset()
    if isinstance(data, str) and data.startswith("tfds:"):
        from common.data.formats import tfds  # Slow to import.

        return tfds.open_named_dataset(data.removeprefix("tfds:"))
    path = _resolve_path(data, "--data", _ACCEPTED_DATA)
    image_root = None if images is None else _resolve_path(images, "--images", _ACCEPTED_IMAGES)
    if image_root and not os.path.isdir(image_root):
        raise UserError(f"--images {images} is a file. Pass {_ACCEPTED_IMAGES}.")
    is_directory = os.path.isdir(path)
    root = path if is_directory else os.path.dirname(path)
    is_self_contained = image_root and not is_directory and path.lower().endswith(".json")
    files = [path] if is_self_contained else list_files(root)
    if is_directory and (tfds_directories := [os.path.dirname(file) for file in files if _is_tfds_info(file)]):
        from common.data.formats import tfds

        if len(tfds_directories) > 1:
            raise UserError(
                f"{data} contains several TFDS datasets: {format_list(tfds_directories)}. Pass one of them as --data."
            )
        return tfds.open_prepared_dataset(tfds_directories[0])
    image_index = ImageIndex(image_root, list_files(image_root)) if image_root else _index_nearby_images(root, files)
    if is_directory:
        return read_directory(root, files, image_index, data_format)
    return _read_annotation_file(path, files, image_index)


def _resolve_path(value: str | Path, flag: str, expected: str) -> str:
    """Returns the absolute path for the `value` of a `flag`. For a ZIP, it is that of the extracted directory."""
    path = os.path.abspath(os.path.expanduser(value))
    if not str(value) or not os.path.exists(path):
        raise UserError(f"{flag} {value} does not exist (resolved to {path}). Pass {expected}.")
    return extract_archive(path) if os.path.isfile(path) and path.lower().endswith(".zip") else path


def _is_tfds_info(path: str) -> bool:
    directory, name = os.path.split(path)
    return name == "dataset_info.json" and os.path.exists(os.path.join(directory, "features.json"))


def _index_nearby_images(root: str, files: list[str]) -> ImageIndex:
    """Indexes the images below `root`, or below its parent if `root` is a directory of annotations only."""
    parent, name = os.path.dirname(root), os.path.basename(root).lower()
    if ("annot" in name or name in ("labels", "xml", "xmls", "json")) and not any(map(is_image, files)):
        return ImageIndex(parent, list_files(parent))
    return ImageIndex(root, files)


def _read_annotation_file(path: str, files: list[str], image_index: ImageIndex) -> Dataset:
    root, suffix = os.path.dirname(path), os.path.splitext(path)[1].lower()
    if format_name := detect_unsupported_format(path):
        raise make_unsupported_error(path, format_name)
    if suffix == ".json":
        return coco.read_coco(root, [path], image_index)
    if suffix in yolo_config.CONFIG_SUFFIXES:
        return yolo.read_yolo(root, files, image_index, config_path=path)
    stem = get_stem(path).lower()
    same_stem = ImageIndex(image_index.root, [image for image in image_index.images if get_stem(image).lower() == stem])
    if suffix == ".xml":
        return voc.read_voc(root, [path], same_stem if same_stem.images else image_index)
    if suffix == ".txt" and same_stem.images:
        return yolo.read_yolo(root, [path, *filter(yolo_config.is_class_list, files)], same_stem)
    fix = "Unpack it first." if suffix in (".tar", ".gz", ".tgz", ".rar", ".7z") else f"Pass {_ACCEPTED_DATA}."
    raise UserError(f"Cannot read a dataset from {path}. {fix}")
