"""Reads the classes and splits of a YOLO dataset from Ultralytics' YAML, Darknet's `.data`, or plain lists."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import yaml

from common.data.discovery.annotation_files import AnnotationFileError, read_bytes, read_lines, read_prefix, read_text
from common.data.discovery.paths import (
    filter_by_suffix,
    get_file_name,
    get_stem,
    infer_split_from_name,
    normalize_name,
    split_path,
)
from common.data.formats.builder import check_class_count
from common.errors import UserError, format_list
from common.images.decoding import is_image
from common.spec import Classes

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_MAX_CONFIG_BYTES = 10**6  # Enough for `MAX_CLASSES` names. The YAML parser takes seconds per megabyte.
_CLASS_LIST_NAME = re.compile(r"_?classes\.txt|labels\.txt|.*\.names|.*\.labels", re.IGNORECASE)
_DATASET_KEY = re.compile(rb"""(^|[{,]|\xbf)\s*["']?(names|train)["']?\s*[:=]""", re.MULTILINE)  # \xbf ends a BOM.


@dataclasses.dataclass
class YoloConfig:
    """The description of a YOLO dataset."""

    path: str
    classes: Classes | None = None
    splits: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Directories or list files, as written.
    base_path: str = ""  # The key `path`, to which `splits` are relative.
    has_keypoints: bool = False
    task: str = ""
    is_explicit: bool = False  # `--data` names this file, not a directory.


def is_config_file(path: str) -> bool:
    """Returns whether a file describes a dataset, as opposed to hyperparameters or the arguments of a run."""
    if not (path.lower().endswith(CONFIG_SUFFIXES) and os.path.isfile(path)):
        return False
    return os.path.basename(path).lower() == "data.yaml" or bool(_DATASET_KEY.search(read_prefix(path, 65536)))


def is_class_list(path: str) -> bool:
    """Returns whether the file name is that of a list with one class name per line."""
    return bool(_CLASS_LIST_NAME.fullmatch(os.path.basename(path)))


def read_config(root: str, files: Sequence[str], config_path: str | None) -> YoloConfig:
    """Returns the config at `config_path`, or else the best among `files`, completed from class and split lists."""
    path = config_path or _select_config_file(list(filter(is_config_file, files)))
    config = _parse_config(path, files) if path else YoloConfig(os.path.join(root, "data.yaml"))
    config.is_explicit = config_path is not None
    config.classes = config.classes or _read_class_lists(files) or _read_parent_classes(root)
    config.splits = config.splits or _find_split_lists(root, files)
    return config


def _select_config_file(paths: list[str]) -> str | None:
    def get_rank(path: str) -> tuple[int, bool, bool]:
        return len(split_path(path)), get_stem(path).lower() not in ("data", "dataset", "obj"), path.endswith(".data")

    best_rank = min(map(get_rank, paths), default=None)
    best_paths = [path for path in paths if get_rank(path) == best_rank]
    if len(best_paths) > 1:
        raise UserError(f"Several files describe a YOLO dataset: {format_list(best_paths)}. Pass one as --data.")
    return best_paths[0] if best_paths else None


def _find_split_lists(root: str, files: Sequence[str]) -> dict[str, list[str]]:
    """Returns, by split, the text files in `root` that are named after a split and start with an image path."""
    splits: dict[str, list[str]] = {}
    for path in filter_by_suffix(files, ".txt"):
        split = infer_split_from_name(get_stem(path)) if os.path.dirname(path) == root else None
        if split and is_image(next(filter(None, read_lines(path)), "")):
            splits.setdefault(split, []).append(path)
    if "val" in splits and len(splits.get("train", ())) > 1:
        splits["train"] = [path for path in splits["train"] if "trainval" not in get_stem(path)]
    return splits


def _parse_config(path: str, files: Sequence[str]) -> YoloConfig:
    content = _read_mapping(path)
    config = YoloConfig(path, _parse_classes(path, content.get("names"), files), has_keypoints="kpt_shape" in content)
    config.task = content["task"].lower() if isinstance(content.get("task"), str) else ""
    count = content.get("nc", content.get("classes"))
    if config.classes and isinstance(count, str) and count.isdecimal() and int(count) != len(config.classes):
        names = format_list(config.classes.names)
        reason = f"declares {count} classes but names {len(config.classes)} ({names}); make them agree"
        raise AnnotationFileError(path, reason)
    for key, value in content.items():
        if key in ("path", "train", "val", "valid", "validation", "test"):
            entries = value if isinstance(value, list) and key != "path" else [value]
            if not all(isinstance(entry, str) for entry in entries):
                raise AnnotationFileError(path, f"`{key}` must be a path")
            if split := infer_split_from_name(key):
                config.splits[split] = entries
            else:
                config.base_path = entries[0]
    return config


def _read_mapping(path: str) -> dict[str, Any]:
    """Returns the entries of a YAML or `.data` file that are not null, with lowercase keys."""
    if os.path.getsize(path) > _MAX_CONFIG_BYTES:
        raise AnnotationFileError(path, f"exceeds the limit of {_MAX_CONFIG_BYTES / 1e6:g} MB for a dataset config")
    if path.lower().endswith(".data"):
        content = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in read_lines(path))}
    else:
        try:
            # This loader builds only strings, lists and mappings: no code runs, and a class named `no` stays "no".
            content = yaml.load(read_bytes(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise AnnotationFileError(path, f"not valid YAML ({' '.join(str(error).split())})") from error
    if not isinstance(content, dict):
        raise AnnotationFileError(path, "expected the keys `names`, `train` and `val`")
    return {key.lower(): value for key, value in content.items() if value not in ("", "null", "~", "None")}


def _parse_classes(path: str, names: str | list[Any] | dict[Any, Any] | None, files: Sequence[str]) -> Classes | None:
    """Parses the `names` of the config at `path`: a list, a mapping from ids, or the path of one of `files`."""
    if names is None:
        return None
    if isinstance(names, str):
        file_name = normalize_name(get_file_name(names))
        if matches := [file for file in files if normalize_name(os.path.basename(file)) == file_name]:
            return _read_class_list(matches[0])
        if path.lower().endswith(".data"):
            return None
        raise AnnotationFileError(path, f"`names` must be a list such as [cat, dog], not {names!r:.80}")
    names_by_id = dict(enumerate(names)) if isinstance(names, list) else names
    check_class_count(len(names_by_id), path)
    for id, name in names_by_id.items():
        if not (str(id).isdecimal() and isinstance(name, str) and name.strip()):
            reason = f"entry {id} of `names` must be a class name, as in [cat, dog] or {{0: cat, 1: dog}}"
            raise AnnotationFileError(path, reason)
    entries = sorted((int(id), name.strip()) for id, name in names_by_id.items())
    return Classes(tuple(id for id, _ in entries), tuple(name for _, name in entries))


def _read_class_lists(files: Sequence[str]) -> Classes | None:
    """Returns the longest class list among `files`, or else the classes in Label Studio's `notes.json`."""
    classes_by_path = {path: _read_class_list(path) for path in files if is_class_list(path)}
    if not classes_by_path:
        notes_paths = (path for path in files if os.path.basename(path) == "notes.json")
        return next(filter(None, map(_read_label_studio_notes, notes_paths)), None)
    longest_path, longest = max(classes_by_path.items(), key=lambda item: len(item[1]))
    for path, classes in classes_by_path.items():  # LabelImg writes one per directory, and appends new classes to it.
        if classes.names != longest.names[: len(classes)]:
            raise UserError(f"{path} and {longest_path} name the classes differently. Remove the incorrect file.")
    return longest


def _read_parent_classes(root: str) -> Classes | None:
    """Returns the classes in the parent directory, if `root` is only one split of a dataset, or only its labels."""
    parent, name = os.path.split(root)
    if not (infer_split_from_name(name) or name.lower() == "labels"):
        return None
    paths = (os.path.join(parent, file_name) for file_name in ("data.yaml", "classes.txt"))
    return read_config(parent, list(filter(os.path.isfile, paths)), None).classes


def _read_class_list(path: str) -> Classes:
    names = read_lines(path)
    while names and not names[-1]:
        names.pop()
    check_class_count(len(names), path)
    if "" in names:
        reason = f"line {names.index('') + 1} is empty, so the ids of the later classes are ambiguous"
        raise AnnotationFileError(path, reason)
    return Classes(tuple(range(len(names))), tuple(names))


def _read_label_studio_notes(path: str) -> Classes | None:
    with contextlib.suppress(msgspec.DecodeError, KeyError, TypeError):
        categories = msgspec.json.decode(read_text(path))["categories"]
        return _parse_classes(path, {category["id"]: category["name"] for category in categories}, ())
    return None
