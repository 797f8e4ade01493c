"""Annotation files in the encodings that editors and tools write."""

import pytest
from data_writers import CAT, load_dataset, write_coco, write_file, write_image, write_voc, write_yolo

from common.errors import UserError

NAMES = ("Émeu",)
FILE_NAMES = ["labels.json", "a.xml", "a.txt", "data.yaml", "classes.txt"]


def write_encoded_dataset(root, file_name, encoding):
    """Writes a dataset in the format that `file_name` belongs to, with that file in `encoding`."""
    write_image(root / "a.jpg")
    if file_name == "labels.json":
        write_coco(root / file_name, {"a.jpg": [CAT]}, names=NAMES)
    elif file_name == "a.xml":
        write_voc(root / file_name, [CAT], NAMES)
    else:
        write_yolo(root / "a.txt", [CAT])
        if file_name == "data.yaml":
            write_file(root / file_name, f"names: [{NAMES[0]}]")
        else:
            write_file(root / "classes.txt", NAMES[0])
    path = root / file_name
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_utf8_byte_order_mark_is_ignored(tmp_path, file_name):
    write_encoded_dataset(tmp_path, file_name, "utf-8-sig")
    dataset = load_dataset(tmp_path)
    assert (dataset.classes.names, dataset.splits["all"][0].labels.tolist()) == (NAMES, [0])


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_utf16_is_read_where_the_format_defines_it_and_else_rejected(tmp_path, file_name):
    write_encoded_dataset(tmp_path, file_name, "utf-16")
    if file_name.endswith(".txt"):
        with pytest.raises(UserError, match=f"{file_name}: is not UTF-8 text; save it with the encoding UTF-8"):
            load_dataset(tmp_path)
    else:
        assert load_dataset(tmp_path).classes.names == NAMES


def test_xml_is_read_in_its_declared_encoding(tmp_path):
    write_image(tmp_path / "a.jpg")
    path = write_voc(tmp_path / "a.xml", [CAT], ("café",))
    path.write_text(f'<?xml version="1.0" encoding="ISO-8859-1"?>{path.read_text("utf-8")}', "latin-1")
    assert load_dataset(tmp_path).classes.names == ("café",)
