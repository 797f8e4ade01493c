import pytest
from data_writers import CAT, DOG, get_contents, list_problems, load_dataset, write_file, write_image, write_voc

from common.errors import UserError


@pytest.fixture
def devkit(tmp_path):
    for name, objects in (("a", [CAT]), ("b 1", [DOG]), ("c", [CAT, DOG])):
        write_image(tmp_path / f"VOC2007/JPEGImages/{name}.jpg")
        write_image(tmp_path / f"VOC2007/SegmentationClass/{name}.png")
        write_voc(tmp_path / f"VOC2007/Annotations/{name}.xml", objects)
    return tmp_path / "VOC2007"


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({}, {"all": "a,b 1,c"}),
        ({"default": "a\nb 1\nc"}, {"all": "a,b 1,c"}),
        (
            {"train": "a\r\n", "val": "\ufeffb 1", "trainval": "a\nb 1", "cat_train": "c 1"},
            {"train": "a", "val": "b 1"},
        ),
        ({"trainval": "a\nb 1", "test": "c"}, {"train": "a,b 1", "test": "c"}),
        ({"trainval": "a\nb 1\nc", "val": "c"}, {"train": "a,b 1", "val": "c"}),
        ({"train": "a  1\nb 1.jpg", "val": "JPEGImages/c.jpg Annotations/c.xml"}, {"train": "a,b 1", "val": "c"}),
    ],
)
def test_image_sets_define_splits(devkit, lists, expected):
    for name, text in lists.items():
        write_file(devkit / f"ImageSets/Main/{name}.txt", text)
    for root in (devkit, devkit.parent):
        splits = load_dataset(root).splits
        actual = {name: ",".join(record.image_id for record in records) for name, records in splits.items()}
        assert actual == expected


def test_unlisted_and_missing_images_are_reported(devkit):
    write_file(devkit / "ImageSets/Main/train.txt", "a\nb 1\nabsent")
    assert any("c.jpg" in line and "no split lists" in line for line in list_problems(devkit, fatal=False))
    [problem] = list_problems(devkit, fatal=True)
    assert "absent" in problem and "missing" in problem


def test_label_file_without_image_is_rejected(devkit):
    (devkit / "JPEGImages/a.jpg").unlink()
    with pytest.raises(UserError, match=r"(?s)a\.xml: its image.*missing.*--images"):
        load_dataset(devkit)


@pytest.mark.parametrize(
    ("label_pattern", "image_pattern"),
    [("{}", "{}"), ("{}/annotations", "{}/images"), ("Annotations/{}", "JPEGImages/{}"), ("{}_xml", "{}_img")],
)
def test_splits_with_equal_file_names_are_separated(tmp_path, label_pattern, image_pattern):
    for split, objects in (("train", [CAT]), ("validation", [DOG])):
        write_image(tmp_path / image_pattern.format(split) / "1.v2.jpg")
        write_voc(tmp_path / label_pattern.format(split) / "1.v2.xml", objects, file_name="1.v2.jpg")
    assert get_contents(tmp_path) == {"train": [[CAT]], "val": [[DOG]]}


def test_declared_file_name_is_used_only_if_stem_matches_no_image(tmp_path):
    for name in ("a", "b", "c"):
        write_image(tmp_path / f"{name}.jpg")
    write_voc(tmp_path / "a.xml", [CAT], file_name="b.jpg")
    write_voc(tmp_path / "0001.xml", [DOG], file_name="D:\\originals\\c.jpg")
    assert get_contents(tmp_path) == {"all": [[CAT], [], [DOG]]}
    assert ["b.jpg" in line and "background" in line for line in list_problems(tmp_path, fatal=False)] == [True]


def test_images_flag_locates_separate_images(tmp_path):
    write_image(tmp_path / "originals/a.jpg")
    path = write_voc(tmp_path / "boxes/a.xml", [CAT])
    assert get_contents(path, images=tmp_path / "originals") == get_contents(path.parent, images=tmp_path / "originals")
    with pytest.raises(UserError, match="--images"):
        load_dataset(path.parent)


def test_difficult_flag_rotation_and_zero_size_are_read(tmp_path):
    write_image(tmp_path / "a.jpg")
    rotation_xml = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    write_voc(tmp_path / "a.xml", [(0, 30, 20, 70, 40)], size=(0, 0), extra=f"<difficult>1</difficult>{rotation_xml}")
    [record] = load_dataset(tmp_path).splits["all"]
    assert record.boxes.round(6).tolist() == [[40, 10, 60, 50]]
    assert (record.difficult.tolist(), record.height, record.width) == ([True], 60, 80)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<xmin>10", "<xmin>10,5", "object 1: <bndbox/xmin> must be a number"),
        ("<xmin>10", "<xmin>nan", "object 1: <bndbox/xmin> must be a number"),
        ("cat", "", "object 1: the object has no <name>"),
        ("bndbox", "polygon", "object 1: an object needs one <bndbox>"),
        ("</annotation>", "", "not valid XML"),
        ("annotation>", "annotations>", "not Pascal VOC"),
    ],
)
def test_invalid_xml_error_names_file_and_cause(tmp_path, old, new, message):
    write_image(tmp_path / "a.jpg")
    path = write_voc(tmp_path / "a.xml", [CAT])
    write_file(path, path.read_text().replace(old, new))
    with pytest.raises(UserError, match=rf"a\.xml.*{message}"):
        load_dataset(tmp_path)


def test_similar_class_names_give_a_warning(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_voc(tmp_path / "a.xml", [CAT, DOG], names=("Big cat", "big\xa0cat"))
    assert ["two classes" in line for line in list_problems(tmp_path, fatal=False)] == [True]
