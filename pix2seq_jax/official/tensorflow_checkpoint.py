"""Reads a TensorFlow checkpoint without TensorFlow.

PREFIX.index is a LevelDB table. It maps each tensor's name to a BundleEntryProto, which locates the tensor's bytes in
one of the shards PREFIX.data-*, and maps the empty key to a BundleHeaderProto.
"""

import collections
import io
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from etils import epath

from common.data.formats.shards import compute_masked_crc
from common.errors import UserError

_TABLE_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_SIZE = 48
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 9: "<i8", 14: ml_dtypes.bfloat16, 19: "<f2"}  # By TensorFlow's DataType.

# Protocol buffer field numbers.
_HEADER_SHARD_COUNT = 1
_ENTRY_DTYPE, _ENTRY_SHAPE, _ENTRY_SHARD, _ENTRY_OFFSET, _ENTRY_SIZE, _ENTRY_CHECKSUM = range(1, 7)
_SHAPE_DIMENSION = 2
_DIMENSION_SIZE = 1


class _TensorEntry(NamedTuple):
    dtype: Any
    shape: list[int]
    shard_index: int
    offset: int  # In bytes, like `size`.
    size: int
    checksum: int


def read_checkpoint(prefix: epath.Path, is_selected: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Returns the tensors whose names satisfy `is_selected`, each verified against its checksum.

    `prefix` is the path of the checkpoint's files without their suffixes, such as DIRECTORY/ckpt-74844.
    """
    path = epath.Path(f"{prefix}.index")  # Always the file being read, which an error then names.
    tensors: dict[str, np.ndarray] = {}
    try:
        shard_count, entries_by_shard = _parse_index(path.read_bytes(), is_selected)
        for shard_index, entries in entries_by_shard.items():
            path = epath.Path(f"{prefix}.data-{shard_index:05}-of-{shard_count:05}")
            with path.open("rb") as file:
                tensors |= {name: _read_tensor(file, entry) for name, entry in entries.items()}
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Download the entire checkpoint directory.") from None
    except (ValueError, LookupError, struct.error) as error:
        raise UserError(f"{path} is truncated or corrupt ({error}). Download it again.") from None
    return tensors


def _parse_index(data: bytes, is_selected: Callable[[str], bool]) -> tuple[int, dict[int, dict[str, _TensorEntry]]]:
    """Returns the number of shards, and the selected tensors' entries by shard index and name."""
    messages = dict(_iterate_table(data))
    shard_count = _parse_message(messages.pop(b""))[_HEADER_SHARD_COUNT][0]
    entries_by_shard: dict[int, dict[str, _TensorEntry]] = collections.defaultdict(dict)
    for key, message in messages.items():
        if is_selected(name := key.decode()):
            entry = _parse_entry(message)
            entries_by_shard[entry.shard_index][name] = entry
    return shard_count, entries_by_shard


def _parse_entry(message: bytes) -> _TensorEntry:
    """Parses a BundleEntryProto. A protocol buffer omits the fields whose value is 0."""
    fields = {number: values[-1] for number, values in _parse_message(message).items()}
    dimensions = _parse_message(fields[_ENTRY_SHAPE]).get(_SHAPE_DIMENSION, [])
    return _TensorEntry(
        dtype=_DTYPES[fields[_ENTRY_DTYPE]],
        shape=[_parse_message(dimension).get(_DIMENSION_SIZE, [0])[0] for dimension in dimensions],
        shard_index=fields.get(_ENTRY_SHARD, 0),
        offset=fields.get(_ENTRY_OFFSET, 0),
        size=fields.get(_ENTRY_SIZE, 0),
        checksum=fields[_ENTRY_CHECKSUM],
    )


def _read_tensor(file: Any, entry: _TensorEntry) -> np.ndarray:
    file.seek(entry.offset)
    data = file.read(entry.size)
    _verify_checksum(data, entry.checksum)
    return np.frombuffer(data, entry.dtype).reshape(entry.shape)


def _verify_checksum(data: bytes, expected: int) -> None:
    if compute_masked_crc(data) != expected:
        raise ValueError("a checksum does not match")


def _read_varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) >= 128:
        value, shift = value | (byte - 128) << shift, shift + 7
    return value | byte << shift


def _parse_message(message: bytes) -> dict[int, list[Any]]:
    """Returns a protocol buffer's values by field number."""
    stream = io.BytesIO(message)
    readers_by_wire_type = {
        0: lambda: _read_varint(stream),
        2: lambda: stream.read(_read_varint(stream)),
        5: lambda: struct.unpack("<I", stream.read(4))[0],
    }
    fields: dict[int, list[Any]] = {}
    while stream.tell() < len(message):
        field_number, wire_type = divmod(_read_varint(stream), 8)
        fields.setdefault(field_number, []).append(readers_by_wire_type[wire_type]())
    return fields


def _iterate_table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values of a LevelDB table."""
    if not data.endswith(_TABLE_MAGIC):
        raise ValueError("the magic number at its end is missing")
    footer = io.BytesIO(data[-_FOOTER_SIZE:])
    _read_block_handle(footer)  # Skips the metaindex block, which is empty in a checkpoint.
    for _, handle in _iterate_block(data, *_read_block_handle(footer)):
        yield from _iterate_block(data, *_read_block_handle(io.BytesIO(handle)))


def _read_block_handle(stream: io.BytesIO) -> tuple[int, int]:
    """Returns a block's offset and size in bytes."""
    return _read_varint(stream), _read_varint(stream)


def _iterate_block(data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values of one block of the table `data`.

    A block holds its entries, their restart offsets and the number of those. A compression byte and a checksum follow.
    """
    end = offset + size
    _verify_checksum(data[offset : end + 1], *struct.unpack_from("<I", data, end + 1))
    if data[end]:
        raise ValueError("the index is compressed, which TensorFlow does not do")
    [restart_count] = struct.unpack_from("<I", data, end - 4)
    entries = data[offset : end - 4 * (restart_count + 1)]
    stream, key = io.BytesIO(entries), b""
    while stream.tell() < len(entries):  # Each key reuses a prefix of the previous key.
        prefix_size, suffix_size, value_size = _read_varint(stream), _read_varint(stream), _read_varint(stream)
        key = key[:prefix_size] + stream.read(suffix_size)
        yield key, stream.read(value_size)
