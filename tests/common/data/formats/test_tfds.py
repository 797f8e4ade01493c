import importlib.util
import json
import pickle
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow_datasets
from data_writers import CAT, DOG, list_objects, load_dataset, make_coco_content, write_file, write_image

from common.data.coco_classes import COCO_CLASSES
from common.data.formats import tfds_index
from common.data.sources import open_dataset
from common.errors import UserError
from common.images.decoding import read_image

FILE_FORMATS = ["array_record", "tfrecord"]


@pytest.fixture(autouse=True)
def disabled_network(monkeypatch):
    def fail_on_network_use(*arguments, **options):
        pytest.fail("the network was used")

    monkeypatch.setattr(tensorflow_datasets.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(socket, "getaddrinfo", fail_on_network_use)
    monkeypatch.setattr(socket.socket, "connect", fail_on_network_use)


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_prepared_coco_has_the_original_annotations(reference, monkeypatch, file_format):
    monkeypatch.setenv("TFDS_DATA_DIR", str(reference / "tfds_coco" / file_format))
    dataset = load_dataset("tfds:coco/2017")
    original = {record.image_id: record for record in load_dataset(reference / "coco100").splits["all"]}
    assert dataset.classes == COCO_CLASSES
    assert {name: len(records) for name, records in dataset.splits.items()} == {"train": 4, "val": 4, "test": 1}
    records = pickle.loads(pickle.dumps([*dataset.splits["train"], *dataset.splits["val"]]))
    assert sum(record.crowd.sum() for record in records) == 1
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(read_image, [record.picture for record in records]))
    for record, image in zip(records, images, strict=True):
        expected = original[record.image_id]
        assert (record.file_name, record.width, record.height) == (expected.file_name, *image.size)
        assert (record.labels.tolist(), record.crowd.tolist()) == (expected.labels.tolist(), expected.crowd.tolist())
        np.testing.assert_allclose(record.boxes, expected.boxes, atol=1e-6)
        np.testing.assert_array_equal(record.areas, expected.areas.astype(int))
        assert np.abs(np.asarray(image, int) - np.asarray(read_image(expected.picture))).mean() < 10


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_truncated_shard_is_reported_and_other_splits_stay_readable(reference, tmp_path, file_format):
    root = shutil.copytree(reference / "tfds_coco" / file_format, tmp_path / "copy", copy_function=shutil.copyfile)
    [shard] = root.rglob("coco-train*")
    shard.write_bytes(shard.read_bytes()[:30_000])
    splits = open_dataset(root).splits
    assert len(splits["val"]) == 4
    with pytest.raises(UserError, match=r"coco-train.*truncated"):
        splits["train"]


@pytest.mark.parametrize("file_format", FILE_FORMATS)
def test_cached_index_is_reused(reference, monkeypatch, file_format):
    monkeypatch.setattr(tfds_index, "MIN_CACHED_IMAGES", 1)
    expected = open_dataset(reference / "tfds_coco" / file_format).splits["train"]
    monkeypatch.setattr(tfds_index, "_build_index", None)
    actual = open_dataset(reference / "tfds_coco" / file_format).splits["train"]
    assert [(record.picture, list_objects(record)) for record in actual] == [
        (record.picture, list_objects(record)) for record in expected
    ]


def test_missing_tensorflow_error_names_download_size_and_extra(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "tensorflow" and find_spec(name, *rest)
    )
    with pytest.raises(UserError, match=r"TFDS_DATA_DIR.*27 GB.*\[prepare\]"):
        open_dataset("tfds:coco/2017")


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the prepare extra")
def test_coco_builder_prepares_local_files(tmp_path, monkeypatch, capsys):
    source = tmp_path / "downloaded"
    content = make_coco_content({"a.jpg": [CAT, DOG]}, names=COCO_CLASSES.names, ids=COCO_CLASSES.ids)
    for annotation in content["annotations"]:
        annotation.update(area=5, iscrowd=0)
    for split, prefix in (("train", "instances"), ("val", "instances"), ("test", "image_info")):
        write_image(source / f"{split}2017/a.jpg")
        write_file(source / f"annotations/{prefix}_{split}2017.json", json.dumps(content))

    def mock_download(manager, urls):
        assert "27 GB" in capsys.readouterr().out
        return dict.fromkeys(urls, source)

    monkeypatch.setattr(tensorflow_datasets.download.DownloadManager, "download_and_extract", mock_download)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    for _ in range(2):  # A second download would fail the assertion in `mock_download`.
        dataset = load_dataset("tfds:coco/2017")
        assert (dataset.classes, list_objects(dataset.splits["val"][0])) == (COCO_CLASSES, [CAT, DOG])
    with pytest.raises(UserError, match="no dataset 'cocoa'"):
        open_dataset("tfds:cocoa")
