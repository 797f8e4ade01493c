"""Reads annotation files, within the size limit."""

import contextlib
import os
from pathlib import Path

from common.errors import UserError
from common.system.limits import MAX_ANNOTATION_BYTES

NOT_UTF8 = "is not UTF-8 text; save it with the encoding UTF-8"


class AnnotationFileError(UserError):
    """An annotation file that cannot be read."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}."


def read_text(path: str) -> str:
    """Returns the content of a UTF-8 file, without a byte order mark. JSON, XML and YAML parsers take bytes."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise AnnotationFileError(path, NOT_UTF8) from error


def read_lines(path: str) -> list[str]:
    """Returns the stripped lines of a text file."""
    return [line.strip() for line in read_text(path).splitlines()]


def read_bytes(path: str) -> bytes:
    """Returns the content of a file. Raises `AnnotationFileError` if it is unreadable or exceeds the size limit."""
    try:
        check_annotation_size(path, os.path.getsize(path))
        return Path(path).read_bytes()
    except OSError as error:
        raise AnnotationFileError(path, f"cannot be read ({error.strerror})") from error


def read_prefix(path: str, byte_count: int) -> bytes:
    """Returns the first `byte_count` bytes of a file for format detection, or none if it is unreadable."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(byte_count)
    return b""


def check_annotation_size(path: str, byte_count: int) -> None:
    """Raises `AnnotationFileError` if `byte_count` exceeds the limit."""
    if byte_count > MAX_ANNOTATION_BYTES:
        size, limit = f"{byte_count / 1e9:.1f} GB", f"{MAX_ANNOTATION_BYTES / 1e9:g} GB"
        raise AnnotationFileError(path, f"{size} exceeds the limit of {limit} for an annotation file; split the file")
