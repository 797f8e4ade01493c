"""The on-disk cache of image inspections."""

import os
import shutil

from data_writers import (
    CAT,
    load_dataset,
    write_image,
    write_yolo,
)

from common.data.validation import inspection
from common.images.decoding import inspect_image


def test_cache_is_invalidated_only_for_a_replaced_image(tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "MIN_CACHED_IMAGES", 1)
    for name in "ab":
        write_image(tmp_path / f"{name}.bmp")
        write_yolo(tmp_path / f"{name}.txt", [CAT])
    old_digests, inspected = [record.digest for record in load_dataset(tmp_path).splits["all"]], []
    monkeypatch.setattr(inspection, "inspect_image", lambda path: inspected.append(path) or inspect_image(path))
    status = (tmp_path / "b.bmp").stat()
    os.replace(shutil.copy(tmp_path / "a.bmp", tmp_path / "new"), tmp_path / "b.bmp")
    os.utime(tmp_path / "b.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    actual = [record.digest for record in load_dataset(tmp_path).splits["all"]]
    assert actual == [old_digests[0]] * 2 != old_digests
    assert inspected == [str(tmp_path / "b.bmp")]
