"""Parses paths written on any operating system, and infers splits from them."""

import os
import re
import unicodedata
from collections.abc import Iterable

SPLITS = ("train", "val", "test", "all")
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "minival", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}


def get_relative_path(path: str, root: str) -> str:
    """Returns `path` relative to `root`, with forward slashes."""
    is_below_root = path.startswith(root + os.sep)  # `relpath` is measurably slow on 100,000 files.
    return (path[len(root) + 1 :] if is_below_root else os.path.relpath(path, root)).replace(os.sep, "/")


def normalize_name(name: str) -> str:
    """Returns `name` as Windows and macOS compare it: in Unicode NFC, and case-folded."""
    return unicodedata.normalize("NFC", name).casefold()


def split_path(path: str) -> list[str]:
    """Returns the components of a path with either separator, without `.` and `..`."""
    return [component for component in path.replace("\\", "/").split("/") if component not in ("", ".", "..")]


def get_file_name(path: str) -> str:
    """Returns the last component of a path with either separator, or an empty string."""
    return (split_path(path) or [""])[-1]


def get_stem(path: str) -> str:
    """Returns the file name without its last suffix."""
    return os.path.splitext(os.path.basename(path))[0]


def filter_by_suffix(paths: Iterable[str], suffix: str) -> list[str]:
    """Returns the paths that end in the lowercase `suffix`, in any case."""
    return [path for path in paths if path.lower().endswith(suffix)]


def infer_split_from_name(name: str) -> str | None:
    """Returns the split in a name such as `instances_val2017`, `obj_train_data` or `trainImages`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {_SPLIT_BY_WORD[word] for word in map(str.lower, words) if word in _SPLIT_BY_WORD}
    if "test" in splits:  # `test-dev` is a test split; `train_test_split` is no split.
        return None if "train" in splits else "test"
    return "train" if "train" in splits else "val" if splits else None


def infer_split_from_path(path: str, root: str) -> str | None:
    """Returns the split of the last component of `path` that names one. The components of `root` are ignored."""
    relative_path = path[len(root) :] if (path + os.sep).startswith(os.path.join(root, "")) else ""
    return next(filter(None, map(infer_split_from_name, reversed(split_path(relative_path)))), None)
