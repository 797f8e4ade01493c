import pickle
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

from common.data.formats.shards import RecordSlice, open_shard
from common.errors import UserError

RECORDS = [f"record {index}".encode() for index in range(100)]


@pytest.fixture
def shard_path(tmp_path):
    path = tmp_path / "pets-train.array_record-00000-of-00001"
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in RECORDS:
        writer.write(record)
    writer.close()
    return path


def test_array_record_slices_are_read_concurrently_after_pickling_and_leave_no_open_file(shard_path):
    shard = open_shard(str(shard_path))
    assert list(shard.iterate_records()) == list(enumerate(RECORDS))
    slices = pickle.loads(pickle.dumps([RecordSlice(shard, index, 7, 2) for index in range(len(RECORDS))]))
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(RecordSlice.__call__, slices))
    assert actual == [record[7:9] for record in RECORDS]
    assert str(shard_path) not in [file.path for file in psutil.Process().open_files()]


def test_array_record_deleted_after_indexing_is_reported(shard_path):
    record_slice = RecordSlice(open_shard(str(shard_path)), 0, 0, 1)
    shard_path.unlink()
    with pytest.raises(UserError, match=r"pets-train.* is missing"):
        record_slice()
