"""Selects the COCO annotation files of a dataset, as COCO itself, Roboflow, CVAT and Label Studio lay them out."""

import collections
import contextlib
import mmap
import os
import re
from collections.abc import Sequence

from common.data.discovery.paths import get_stem, infer_split_from_name, infer_split_from_path
from common.errors import UserError, format_list
from common.system.limits import MAX_ANNOTATION_BYTES

_CONVENTIONAL_NAME = re.compile(r"(_annotations\.coco|instances_.*|annotations|result)\.json", re.IGNORECASE)
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def is_coco_file(path: str) -> bool:
    """Returns whether a file has COCO's keys, without parsing it. An oversized file does, so that it is reported."""
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        if os.path.getsize(path) > MAX_ANNOTATION_BYTES:
            return True
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(b'"images"') >= 0 and any(data.find(key) >= 0 for key in (b'"file_name"', b'"bbox"'))
    return False


def has_conventional_name(path: str) -> bool:
    """Returns whether the file name is one that COCO or a labeling tool gives its detection annotations."""
    return bool(_CONVENTIONAL_NAME.fullmatch(os.path.basename(path)))


def is_other_task(path: str) -> bool:
    """Returns whether the file name is that of COCO's captions, keypoints, segmentations or image lists."""
    return os.path.basename(path).startswith(_OTHER_TASK_PREFIXES)


def select_annotation_files(root: str, json_paths: Sequence[str]) -> dict[str, str | None]:
    """Returns the split of each file to read: one file for each split of each directory below `root`."""
    # A file is a candidate by its name alone too, so that it is reported if it is corrupt.
    candidates = sorted(
        path
        for path in json_paths
        if has_conventional_name(path)
        or get_stem(path).lower() in ("train", "val", "valid", "test")
        or is_coco_file(path)
    ) or list(json_paths)
    paths_by_directory = collections.defaultdict(list)
    for path in [path for path in candidates if not is_other_task(path)] or candidates:
        paths_by_directory[os.path.dirname(path)].append(path)
    selected = {}
    for directory, directory_paths in paths_by_directory.items():
        for split, paths in _group_by_split(directory_paths, infer_split_from_path(directory, root)).items():
            best_paths = list(filter(has_conventional_name, paths)) or paths
            if len(best_paths) > 1:
                names = format_list([os.path.basename(path) for path in best_paths])
                raise UserError(f"{directory} has several COCO files: {names}. Pass one as --data, or move the others.")
            selected[best_paths[0]] = split
    return selected


def _group_by_split(paths: list[str], directory_split: str | None) -> dict[str | None, list[str]]:
    """Returns the candidates of one directory by split, without the splits that duplicate other files."""
    groups: dict[str | None, list[str]] = {}
    for path in paths:
        groups.setdefault(infer_split_from_name(get_stem(path)) or directory_split, []).append(path)
    conventional_splits = {split for split, group in groups.items() if any(map(has_conventional_name, group))}
    if directory_split is None and "train" in groups and groups.keys() & {"val", "test"}:
        groups.pop(None, None)  # The full dataset, next to the splits that were made from it.
    elif directory_split in conventional_splits:
        groups = {split: group for split, group in groups.items() if split in conventional_splits}
    elif conventional_splits:
        groups.pop(None, None)
    if directory_split and len(groups) == 1:  # CVAT may name the file of every separate export `instances_Train`.
        return {directory_split: next(iter(groups.values()))}
    return groups
