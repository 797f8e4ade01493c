"""Reads TFRecord and ArrayRecord files without TensorFlow, sequentially and by random access."""

import contextlib
import copy
import dataclasses
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
from etils import epath

from common.errors import UserError


@dataclasses.dataclass(frozen=True, slots=True)
class TFRecordShard:
    """A TFRecord file. The position of a record is the byte offset of its data."""

    path: str

    def iterate_records(self) -> Iterator[tuple[int, bytes]]:
        """Yields the position and the data of each record, after verifying its checksums."""
        with _translate_errors(self.path), epath.Path(self.path).open("rb") as file:
            # A record is its length in 8 bytes, their checksum in 4, the data, and its checksum in 4.
            while header := file.read(12):
                length, checksum = struct.unpack("<QI", header)
                if compute_masked_crc(header[:8]) != checksum:
                    raise OSError("a record's length fails its checksum")
                position, data = file.tell(), file.read(length)
                if struct.pack("<I", compute_masked_crc(data)) != file.read(4):
                    raise OSError("a record fails its checksum")
                yield position, data

    def read_range(self, position: int, offset: int, length: int) -> bytes:
        """Returns `length` bytes from `offset` in the record at `position`."""
        with _translate_errors(self.path), epath.Path(self.path).open("rb") as file:
            file.seek(position + offset)
            return file.read(length)


@dataclasses.dataclass(frozen=True, slots=True)
class ArrayRecordShard:
    """An ArrayRecord file. The position of a record is its index."""

    path: str
    source: Any = dataclasses.field(compare=False, repr=False)  # Grain's `ArrayRecordDataSource`.

    def iterate_records(self) -> Iterator[tuple[int, bytes]]:
        """Yields the position and the data of each record."""
        with self._open_source() as source:
            yield from enumerate(source)

    def read_range(self, position: int, offset: int, length: int) -> bytes:
        """Returns `length` bytes from `offset` in the record at `position`."""
        with self._open_source() as source:
            return source[position][offset : offset + length]

    @contextlib.contextmanager
    def _open_source(self) -> Iterator[Any]:
        # A source keeps its file open after a read, and a dataset may have more shards than a process may have file
        # descriptors. A copy has its own reader, so closing it does not affect other threads.
        with _translate_errors(self.path), copy.copy(self.source) as source:
            yield source


Shard = TFRecordShard | ArrayRecordShard


@dataclasses.dataclass(frozen=True, slots=True)
class RecordSlice:
    """A byte range of one record, which is read when called. It is picklable, and any thread or process may call it."""

    shard: Shard
    position: int
    offset: int
    length: int

    def __call__(self) -> bytes:
        return self.shard.read_range(self.position, self.offset, self.length)

    def __str__(self) -> str:
        return f"{self.shard.path}, record at {self.position}"


def open_shard(path: str) -> Shard:
    """Returns the shard at `path`, in the format that TFDS puts in its file name. No file stays open."""
    if ".array_record" not in path.rpartition("/")[2]:
        return TFRecordShard(path)
    from grain.sources import ArrayRecordDataSource  # Slow to import.

    with _translate_errors(path):
        return ArrayRecordShard(path, ArrayRecordDataSource(path, {"max_parallelism": "0"}))  # Callers have threads.


def compute_masked_crc(data: bytes) -> int:
    """Returns the masked CRC-32C of `data`, which is the checksum in TensorFlow's file formats."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@contextlib.contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, IndexError, struct.error) as error:
        raise UserError(
            f"{path} is missing, truncated or corrupt ({error}). Copy it again, or prepare the dataset again."
        ) from error
