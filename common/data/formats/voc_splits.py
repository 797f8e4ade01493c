"""Reads the text files that list the images of each Pascal VOC split."""

import collections
import os
import re
from collections.abc import Sequence

from common.data.discovery.annotation_files import read_lines
from common.data.discovery.paths import get_file_name, get_stem, infer_split_from_name, normalize_name
from common.data.formats.pairing import LabelPairing

_LIST_NAME = re.compile(r"(train|trainval|val|valid|validation|test|default)(ing|_list)?\.txt", re.IGNORECASE)


def read_split_lists(files: Sequence[str], pairing: LabelPairing) -> dict[str | None, list[str]]:
    """Returns the images of each split, from the lists in `ImageSets` or in the root. It is empty without lists."""
    lists_by_root: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for path in (path for path in files if _LIST_NAME.fullmatch(os.path.basename(path))):
        directory, stem = os.path.dirname(path), get_stem(path)
        list_root = re.sub(r"[/\\]ImageSets([/\\]Main)?$", "", directory, flags=re.IGNORECASE)
        is_image_set = list_root != directory
        if is_image_set or directory == pairing.root:
            name = stem.lower() if stem.lower() in ("trainval", "default") else infer_split_from_name(stem)
            if name and (is_image_set or name not in lists_by_root[list_root]):
                lists_by_root[list_root][name] = _read_image_list(path, list_root, pairing)
    splits: dict[str | None, list[str]] = collections.defaultdict(list)
    for lists in lists_by_root.values():
        if lists.keys() == {"default"}:  # CVAT's name for data without splits.
            splits[None] += lists["default"]
            continue
        assigned_images = set()
        for split in ("train", "val", "test"):
            splits[split] += lists.get(split, [])
            assigned_images.update(lists.get(split, []))
        other_images = (*lists.get("trainval", ()), *lists.get("default", ()))
        splits["train"] += [image for image in other_images if image not in assigned_images]
    return {split: images for split, images in splits.items() if images}


def _read_image_list(path: str, list_root: str, pairing: LabelPairing) -> list[str]:
    """Returns the image path for each line: a name or a path, optionally followed by a flag or the XML file's path."""
    images_by_label_stem = {
        normalize_name(get_stem(label_path)): image
        for image, label_path in pairing.label_paths.items()
        if label_path.startswith(list_root)
    }
    names = []
    for line in filter(None, read_lines(path)):
        file_name = get_file_name(line)
        is_only_name = pairing.image_index.has_name(file_name) or normalize_name(file_name) in images_by_label_stem
        names.append(line if is_only_name else re.sub(r"\s+(-?[01]|\S+\.xml)$|\.xml$", "", line))
    return [
        next((image for image in candidates if image in pairing.label_paths), candidates[0])
        if candidates
        else images_by_label_stem.get(normalize_name(name), os.path.join(list_root, name))
        for name, candidates in zip(names, pairing.image_index.resolve_names(names, list_root, None), strict=True)
    ]
