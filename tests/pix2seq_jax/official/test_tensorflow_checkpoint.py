"""Reading of TensorFlow's checkpoint format."""

import struct

import google_crc32c
import numpy as np
import pytest
from etils import epath

import pix2seq_jax
from common.errors import UserError
from pix2seq_jax.official.converter import read_official
from pix2seq_jax.official.tensorflow_checkpoint import read_checkpoint


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def encode_block(entries):
    """Returns a LevelDB block with its trailer, and its size without the trailer."""
    body = b"".join(b"\0" + encode_varint(len(key)) + encode_varint(len(value)) + key + value for key, value in entries)
    body += struct.pack("<II", 0, 1)
    return body + b"\0" + encode_checksum(body + b"\0"), len(body)


def encode_entry(tensor, shard_index, offset):
    """Returns the BundleEntryProto of a float32 tensor."""
    dimensions = [b"\x08" + encode_varint(size) for size in tensor.shape]
    shape = b"".join(b"\x12" + encode_varint(len(dimension)) + dimension for dimension in dimensions)
    fields = [
        b"\x08\x01",
        b"\x12" + encode_varint(len(shape)) + shape,
        b"\x18" + encode_varint(shard_index),
        b"\x20" + encode_varint(offset),
        b"\x28" + encode_varint(tensor.nbytes),
        b"\x35" + encode_checksum(tensor.tobytes()),
    ]
    return b"".join(fields)


def write_checkpoint(prefix, tensors, shard_count):
    """Writes TensorFlow's format, from its specification, with the tensors distributed round-robin over the shards."""
    shards, entries = [b""] * shard_count, [(b"", b"\x08" + encode_varint(shard_count))]
    for index, (name, tensor) in enumerate(sorted(tensors.items())):
        shard_index = index % shard_count
        entries.append((name.encode(), encode_entry(tensor, shard_index, len(shards[shard_index]))))
        shards[shard_index] += tensor.tobytes()
    data_block, data_size = encode_block(entries)
    index_block, index_size = encode_block([(b"\xff", encode_varint(0) + encode_varint(data_size))])
    handles = b"\0\0" + encode_varint(len(data_block)) + encode_varint(index_size)
    footer = handles.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")
    prefix.with_suffix(".index").write_bytes(data_block + index_block + footer)
    for shard_index, data in enumerate(shards):
        prefix.with_suffix(f".data-{shard_index:05}-of-{shard_count:05}").write_bytes(data)


def test_sharded_checkpoint_matches_unsharded_checkpoint(checkpoint_directory):
    expected = read_official(epath.Path(checkpoint_directory))
    tensors = read_checkpoint(epath.Path(checkpoint_directory / "ckpt-1"), lambda name: name.startswith("model/"))
    assert any(".OPTIMIZER_SLOT" in name for name in tensors)
    for path in checkpoint_directory.glob("ckpt-1.*"):
        path.unlink()
    write_checkpoint(checkpoint_directory / "ckpt-74844", tensors, shard_count=3)
    np.testing.assert_equal(read_official(epath.Path(checkpoint_directory)).variables, expected.variables)


@pytest.mark.parametrize("file_name", ["ckpt-1.index", "ckpt-1.data-00000-of-00001"])
@pytest.mark.parametrize("corruption", ["truncated", "bit_flip", "missing"])
def test_corrupt_checkpoint_raises_error_that_names_file(checkpoint_directory, file_name, corruption):
    path = checkpoint_directory / file_name
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data[:900] if corruption == "truncated" else data)
    if corruption == "missing":
        path.unlink()
    with pytest.raises(UserError, match=r"ckpt-\w+\.(index|data).*Download"):
        pix2seq_jax.load(checkpoint_directory)
