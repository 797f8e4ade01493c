"""Indexes the shards of a TFDS split: the annotations of each example, and the byte range of its image."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from etils import epath
from tensorflow_datasets.proto import tf_example_pb2

from common.data.formats.shards import RecordSlice, Shard, open_shard
from common.data.records import Record
from common.data.validation.inspection import MIN_CACHED_IMAGES
from common.data.validation.sizes import orient_boxes
from common.errors import UserError, format_list
from common.images.decoding import ImageError, ImageHeader, inspect_image
from common.system.directories import get_cache_directory
from common.system.logging import make_progress_bar


class _IndexEntry(msgspec.Struct, array_like=True):
    """An example without its encoded image."""

    shard_index: int
    image_range: tuple[int, int, int]  # The position, offset and length of a `RecordSlice`.
    image_id: int | str
    file_name: str
    header: ImageHeader
    digest: bytes
    thumbnail: bytes
    boxes: list[float]  # Normalized y0, x0, y1, x1 of each object, before the EXIF orientation is applied.
    labels: list[int]
    crowd: list[int]
    difficult: list[int]
    areas: list[float]


def read_split(split_info: Any) -> list[Record]:
    """Returns the records of the split that a `tfds.core.SplitInfo` describes."""
    paths = [os.fspath(path) for path in split_info.filepaths]
    if missing_paths := [path for path in paths if not epath.Path(path).exists()]:
        raise UserError(
            f"Shards are missing: {format_list(missing_paths, 3)}. Copy them again, or prepare the dataset again."
        )
    shards = [open_shard(path) for path in paths]
    return [_make_record(entry, shards) for entry in _load_index(split_info, shards)]


def _load_index(split_info: Any, shards: Sequence[Shard]) -> list[_IndexEntry]:
    """Indexing decodes every image, so the index of a large split is cached until its shards change."""
    cache_path = _get_cache_path(shards)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(cache_path.read_bytes(), type=list[_IndexEntry])
    entries = _build_index(split_info, shards)
    if len(entries) >= MIN_CACHED_IMAGES:
        with contextlib.suppress(OSError):  # A read-only cache only costs time. A truncated file fails to decode.
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            cache_path.write_bytes(msgspec.msgpack.encode(entries))
    return entries


def _get_cache_path(shards: Sequence[Shard]) -> Path:
    state = [(shard.path, (status := epath.Path(shard.path).stat()).length, status.mtime) for shard in shards]
    return get_cache_directory("tfds") / f"{hashlib.sha256(repr(state).encode()).hexdigest()[:24]}.msgpack"


def _build_index(split_info: Any, shards: Sequence[Shard]) -> list[_IndexEntry]:
    entries: list[_IndexEntry] = []
    with make_progress_bar(f"Indexing {split_info.name}", split_info.num_examples, unit="image") as progress_bar:
        for shard_index, (shard, expected_count) in enumerate(zip(shards, split_info.shard_lengths, strict=True)):
            start = len(entries)
            for position, data in shard.iterate_records():
                entries.append(_parse_example(data, shard_index, position, default_id=len(entries)))
            if (count := len(entries) - start) != expected_count:
                raise UserError(
                    f"{shard.path} is truncated: it has {count:,} of {expected_count:,} examples. Copy it again."
                )
            progress_bar.update(count)
    return entries


def _parse_example(data: bytes, shard_index: int, position: int, default_id: int) -> _IndexEntry:
    features = tf_example_pb2.Example.FromString(data).features.feature

    def get_values(key: str) -> list[Any]:
        kind = features[key].WhichOneof("kind")
        return list(getattr(features[key], kind).value) if kind else []

    [image] = get_values("image")
    try:
        header, digest, thumbnail, *_ = inspect_image(image)
    except ImageError:
        header, digest, thumbnail = ImageHeader(0, 0, 1), b"", b""  # Validation reads it again, and reports the error.
    [image_id] = get_values("image/id") or [default_id]
    image_id = image_id if isinstance(image_id, int) else image_id.decode(errors="replace")
    [file_name] = get_values("image/filename") or [f"{image_id}.jpg".encode()]
    return _IndexEntry(
        shard_index=shard_index,
        image_range=(position, data.index(image), len(image)),
        image_id=image_id,
        file_name=file_name.decode(errors="replace"),
        header=header,
        digest=digest,
        thumbnail=thumbnail,
        boxes=get_values("objects/bbox"),
        labels=get_values("objects/label"),
        crowd=get_values("objects/is_crowd"),
        difficult=get_values("objects/is_difficult"),
        areas=get_values("objects/area"),
    )


def _make_record(entry: _IndexEntry, shards: Sequence[Shard]) -> Record:
    height, width, orientation = entry.header
    stored_size = [height, width] if orientation >= 5 else [width, height]  # Orientations 5 to 8 swap the axes.
    # Rounding removes the error of the normalized float32 coordinates that TFDS stores.
    boxes = (np.reshape(entry.boxes, (-1, 4))[:, [1, 0, 3, 2]] * (stored_size * 2)).round(3)
    all_false = [False] * len(boxes)
    return Record(
        image_id=entry.image_id,
        file_name=entry.file_name,
        picture=RecordSlice(shards[entry.shard_index], *entry.image_range),
        height=height,
        width=width,
        boxes=orient_boxes(boxes, entry.header),
        labels=np.array(entry.labels, np.int32),
        crowd=np.array(entry.crowd or all_false, bool),
        difficult=np.array(entry.difficult or all_false, bool),
        areas=np.array(entry.areas or (boxes[:, 2:] - boxes[:, :2]).prod(axis=1), float),
        digest=entry.digest,
        thumbnail=entry.thumbnail,
    )
