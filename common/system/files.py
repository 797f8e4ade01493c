"""Atomic writes, appends and JSON files, on a local disk or in a bucket."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from etils import epath

from common.errors import RunError, UserError


def is_local(path: epath.Path) -> bool:
    """Returns whether `path` is a file system path, as opposed to a bucket URL."""
    return "://" not in str(path)


def resolve_path(path: str | os.PathLike[str]) -> epath.Path:
    """Returns a bucket URL unchanged, and a local path as an absolute path with `~` expanded."""
    return epath.Path(path if "://" in str(path) else os.path.abspath(os.path.expanduser(path)))


def write_atomic(path: epath.Path | Path, content: bytes) -> None:
    """Creates or replaces `path`, and creates its parents. A killed process or a full disk never truncates it."""
    # The temporary name is a hash, since adding a suffix could exceed the file system's name length limit.
    temporary_path = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}. Free some disk space or choose another directory.") from None


def append_bytes(path: epath.Path, content: bytes) -> None:
    """Appends to an existing log file. Its reader must accept a last entry that a killed process has truncated."""
    try:
        if is_local(path):
            with path.open("ab") as file:
                file.write(content)
        else:  # Objects in a bucket are immutable.
            write_atomic(path, path.read_bytes() + content)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}. Free some disk space, then resume.") from None


def move_directory(source: epath.Path, destination: epath.Path) -> None:
    """Renames `source` to `destination`, whose parent is created if necessary."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if not is_local(destination):  # A flat bucket has no empty directories, and `rename` requires the parent.
        (destination.parent / ".keep").write_bytes(b"")
    source.rename(destination)


def read_json(path: epath.Path) -> dict[str, Any]:
    """Returns the JSON object in `path`. Raises `UserError` if the file is unreadable or contains anything else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path}: expected a JSON object, got {type(content).__name__}.")
    return content


def encode_json(content: Any, *, indent: int | None = 2) -> bytes:
    """Returns `content` as UTF-8 JSON with a final newline.

    The surrogates in a file name that is not UTF-8 become escapes, from which `json.loads` restores the name.
    """
    return json.dumps(content, indent=indent, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_json(path: epath.Path | Path, content: Any) -> None:
    """Writes `content` to `path` atomically, as indented JSON."""
    write_atomic(path, encode_json(content))
