"""The errors for a `--data` path that is not a dataset."""

import pytest
from data_writers import (
    write_file,
)

from common.data.sources import open_dataset
from common.errors import UserError


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("a.jpg", "nothing", "does not exist"),
        ("a.jpg", ".", r"no labels.*1 \.jpg"),
        ("a.zip", "a.zip", "not a ZIP"),
        ("a.tar", "a.tar", "Unpack it"),
        ("a.csv", "a.csv", "COCO, Pascal VOC or YOLO"),
    ],
)
def test_open_dataset_explains_an_unsupported_path(tmp_path, file, data, message):
    write_file(tmp_path / file, "text")
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / data)
