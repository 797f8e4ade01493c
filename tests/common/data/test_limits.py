"""Input that exceeds a limit is rejected before it is expanded in memory."""

import contextlib
import tracemalloc
import zipfile

import pytest
from data_writers import CAT, load_dataset, write_coco, write_file, write_image, write_voc, write_yolo

from common.data.discovery import annotation_files
from common.errors import UserError


@pytest.fixture
def root(tmp_path):
    write_image(tmp_path / "a.jpg")
    return tmp_path


def assert_rejected(data, message):
    """Asserts that loading `data` raises `message`, with a peak allocation below 100 MB."""
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            load_dataset(data)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "write_labels",
    [
        lambda root, objects: write_coco(root / "x.json", {"a.jpg": objects}),
        lambda root, objects: write_voc(root / "a.xml", objects),
        lambda root, objects: write_yolo(root / "a.txt", objects),
    ],
)
def test_object_count_over_limit_is_rejected(root, write_labels):
    write_labels(root, [(0, index % 50, index // 50, 60, 50) for index in range(2000)])
    assert len(load_dataset(root).splits["all"][0].boxes) == 2000
    write_labels(root, [CAT] * 2001)
    assert_rejected(root, "2,000 objects")


def test_label_file_with_a_million_rows_is_rejected(root):
    write_file(root / "a.txt", "0 0.5 0.5 0.1 0.1\n" * 10**6)
    assert_rejected(root, "2,000 objects")


def test_class_count_over_limit_is_rejected(root):
    names = [f"c{index}" for index in range(10_001)]
    assert len(load_dataset(write_coco(root / "x.json", {"a.jpg": [CAT]}, names=names[1:])).classes) == 10_000
    assert_rejected(write_coco(root / "x.json", {"a.jpg": [CAT]}, names=names), "limit of 10,000")
    (root / "x.json").unlink()
    write_file(root / "a.txt", "999999999 0.5 0.5 0.1 0.1")
    assert_rejected(root, "limit of 10,000")
    write_file(root / "classes.txt", "\n".join(names))
    assert_rejected(root, "limit of 10,000")


@pytest.mark.parametrize("name", ["x.json", "a.xml", "a.txt", "data.yaml"])
def test_annotation_file_over_size_limit_is_rejected(root, name):
    with (root / name).open("wb") as file:
        file.truncate(2 * 10**9 + 1)  # Sparse, so it uses no disk space.
    assert_rejected(root, "exceeds the limit")


def test_archive_with_oversized_annotation_file_is_not_extracted(root, cache, monkeypatch):
    monkeypatch.setattr(annotation_files, "MAX_ANNOTATION_BYTES", 1000)
    with zipfile.ZipFile(root / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.json", " " * 1001)
    assert_rejected(root / "data.zip", "exceeds the limit")
    assert not list(cache.rglob("x.json"))


def test_xml_entities_are_not_expanded(root):
    entities = "".join(f'<!ENTITY e{level} "{f"&e{level - 1};" * 10}">' for level in range(1, 10))
    write_file(root / "a.xml", f'<!DOCTYPE annotation [<!ENTITY e0 "ha">{entities}]><annotation>&e9;</annotation>')
    assert_rejected(root, "XML entities")


def test_recursive_yaml_and_json_are_rejected(root):
    levels = "".join(f"a{level}: &a{level} [{f'*a{level - 1},' * 10}]\n" for level in range(1, 10))
    assert_rejected(write_file(root / "data.yaml", f"a0: &a0 x\n{levels}names: *a9"), "must be a class name")
    assert_rejected(write_file(root / "data.yaml", "names:\n" + "- " * 5000), "not valid YAML")
    assert_rejected(write_file(root / "x.json", '{"a":' * 100_000), "not valid JSON")


def test_yaml_is_never_executed(root):
    write_yolo(root / "a.txt", [CAT])
    write_file(
        root / "data.yaml",
        f"names: [cat]\nx: !!python/object/apply:os.mkdir ['{root}/created']\ndownload: mkdir created",
    )
    with contextlib.chdir(root):
        assert load_dataset(root).classes.names == ("cat",)
    assert not (root / "created").exists()
