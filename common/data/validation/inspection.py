"""Decodes every image of a split once, in parallel, and caches the results of large splits on disk."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from common.data.records import Record
from common.images.decoding import ImageError, ImageInfo, inspect_image
from common.system.directories import get_cache_directory
from common.system.logging import make_progress_bar

MIN_CACHED_IMAGES = 1000
_CHUNK_SIZE = 256  # Bounds the time that Ctrl-C waits for the threads.


def inspect_records(split: str, records: Sequence[Record]) -> list[ImageInfo | ImageError]:
    """Returns the info or the error of each record's image. A cached result is used until its file changes."""
    keys = [_get_cache_key(record) for record in records] if len(records) >= MIN_CACHED_IMAGES else []
    cached: dict[bytes, ImageInfo] = {}
    if any(keys):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            cached = msgspec.msgpack.decode(_get_cache_path(split, records).read_bytes(), type=dict[bytes, ImageInfo])

    def inspect_record(index: int) -> ImageInfo | ImageError:
        try:
            return inspect_image(records[index].picture)
        except ImageError as error:
            return type(error)(error.name, error.reason)  # Without the traceback, which holds the pixels.

    results: dict[int, ImageInfo | ImageError] = {index: cached[key] for index, key in enumerate(keys) if key in cached}
    pending = [index for index in range(len(records)) if index not in results]
    with ThreadPoolExecutor() as pool, make_progress_bar(f"Checking {split}", len(pending), unit="image") as bar:
        for start in range(0, len(pending), _CHUNK_SIZE):
            chunk = pending[start : start + _CHUNK_SIZE]
            results.update(zip(chunk, pool.map(inspect_record, chunk), strict=True))
            bar.update(len(chunk))
    valid = {key: info for index, key in enumerate(keys) if key and isinstance(info := results[index], ImageInfo)}
    if valid.keys() - cached.keys():
        with contextlib.suppress(OSError):  # A read-only cache only costs time. A truncated file fails to decode.
            path = _get_cache_path(split, records)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(msgspec.msgpack.encode(valid))
    return [results[index] for index in range(len(records))]


def _get_cache_key(record: Record) -> bytes:
    """Returns a key that changes whenever the file is written or replaced. It is empty for other sources."""
    if isinstance(record.picture, str):
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(record.picture)
            return os.fsencode(f"{record.picture}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")
    return b""


def _get_cache_path(split: str, records: Sequence[Record]) -> Path:
    name = os.fsencode(f"{split}:{os.path.dirname(str(records[0].picture))}")
    return get_cache_directory("images") / f"{hashlib.sha256(name).hexdigest()[:24]}.msgpack"
