"""Resolves the split paths of a YOLO config, which were often written on another machine, to local images.

A source is a directory of images, or a text file that lists them.
"""

import os
from collections.abc import Sequence

from common.data.discovery.annotation_files import AnnotationFileError, read_lines
from common.data.discovery.image_index import ImageIndex
from common.data.discovery.paths import (
    get_relative_path,
    get_stem,
    infer_split_from_name,
    infer_split_from_path,
    normalize_name,
    split_path,
)
from common.data.formats.builder import DatasetBuilder
from common.data.formats.yolo_config import YoloConfig
from common.errors import format_list
from common.system.directories import list_files


def resolve_split_sources(
    config: YoloConfig, files: Sequence[str], image_index: ImageIndex, builder: DatasetBuilder
) -> dict[str, list[str]]:
    """Returns the local sources of each split of `config`, and adds a warning to `builder` for each missing one."""
    return {
        split: [path for entry in entries for path in _resolve_entry(entry, split, config, files, image_index, builder)]
        for split, entries in config.splits.items()
    }


def list_source_images(source: str, split: str, image_index: ImageIndex) -> list[str]:
    """Returns the image paths in a directory or list file. Those of a list file may not exist."""
    if os.path.isdir(source):
        return image_index.images_by_ancestor.get(source) or ImageIndex(source, list_files(source)).images
    directory = os.path.dirname(source)
    names = [line for line in read_lines(source) if line and not line.startswith("#")]
    resolved = image_index.resolve_names(names, directory, split)
    if ambiguous_paths := next((paths for paths in resolved if len(paths) > 1), None):
        candidates = format_list([get_relative_path(path, directory) for path in ambiguous_paths], 3)
        raise AnnotationFileError(source, f"a line matches several images ({candidates}); add its directory")
    return [paths[0] if paths else os.path.join(directory, name) for name, paths in zip(names, resolved, strict=True)]


def _resolve_entry(
    entry: str, split: str, config: YoloConfig, files: Sequence[str], image_index: ImageIndex, builder: DatasetBuilder
) -> list[str]:
    """Returns the local source that ends most like `entry`, else its literal path, else the directories of `split`."""
    config_directory = os.path.dirname(config.path)
    declared_path = os.path.join(config.base_path, entry).replace("\\", "/")
    literal_path = os.path.normpath(os.path.join(config_directory, os.path.expanduser(declared_path)))
    has_literal_path = os.path.exists(literal_path)
    # A copied dataset uses its own images, although its config still names the original's. So does Roboflow's
    # `../train/images`. A config that `--data` names is taken literally.
    is_literal = config.is_explicit and not (entry.startswith("..") and not config.base_path)
    if has_literal_path and (is_literal or (literal_path + os.sep).startswith(config_directory + os.sep)):
        return [literal_path]
    image_directories = {os.path.dirname(image) for image in image_index.images}
    candidates = image_directories
    if declared_path.endswith(".txt"):
        stem = normalize_name(get_stem(declared_path))
        candidates = {path for path in files if normalize_name(get_stem(path)) == stem}
    for _ in range(3):  # The entry may also name an ancestor of a directory with images.
        parents = {os.path.dirname(path) for path in candidates if path.startswith(image_index.root + os.sep)}
        candidates = candidates | parents
    if matches := _match_longest_suffix(declared_path, sorted(candidates)):
        if has_literal_path and literal_path not in matches:
            builder.add_warning(config.path, f"`{split}` is read from this directory, and not from {literal_path}")
        return [min(matches, key=lambda path: len(split_path(path)))]
    if has_literal_path:
        return [literal_path]
    directories = [path for path in sorted(image_directories) if infer_split_from_path(path, image_index.root) == split]
    if not directories:
        builder.add_warning(config.path, f"`{split}: {entry}` does not exist, skipped")
    return directories


def _match_longest_suffix(declared_path: str, candidates: list[str]) -> list[str]:
    """Returns the `candidates` that end in the most trailing components of `declared_path`."""
    components = split_path(normalize_name(declared_path))
    for start in range(len(components)):
        suffix = components[start:]
        if start and infer_split_from_name(components[start - 1]) and not any(map(infer_split_from_name, suffix)):
            break  # `images` does not match `valid/images`.
        if matches := [path for path in candidates if split_path(normalize_name(path))[-len(suffix) :] == suffix]:
            return matches
    return []
