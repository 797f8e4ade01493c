import json

import numpy as np
import pytest
from data_writers import (
    CAT,
    DOG,
    get_contents,
    list_objects,
    list_problems,
    load_dataset,
    make_coco_content,
    write_coco,
    write_file,
    write_image,
)
from pycocotools import mask

from common.data.sources import open_dataset
from common.errors import UserError


def write_modified_coco(root, **changes):
    """Writes one image with a cat and a dog. `changes` updates the first entry of each named COCO list."""
    write_image(root / "a.jpg")
    content = make_coco_content({"a.jpg": [CAT, DOG]})
    for key, change in changes.items():
        content[key][0].update(change)
    return write_file(root / "labels.json", json.dumps(content))


@pytest.mark.parametrize("ids", [(0, 1), (1, 2), (900, 17, 3), ("x", "y")])
def test_class_ids_and_unused_classes_are_preserved(tmp_path, ids):
    names = ("cat", "猫", "placeholder")[: len(ids)]
    write_image(tmp_path / "a.jpg")
    dataset = load_dataset(write_coco(tmp_path / "x.json", {"a.jpg": [CAT, DOG]}, names=names, ids=ids))
    assert (dataset.classes.ids, dataset.classes.names) == (ids, names)
    assert list_objects(dataset.splits["all"][0]) == [CAT, DOG]


@pytest.mark.parametrize("image_id", ["img_a", 2**40, 0, "007"])
def test_image_ids_are_preserved(tmp_path, image_id):
    write_image(tmp_path / "a.jpg")
    content = make_coco_content({"a.jpg": [CAT]})
    content["images"][0]["id"] = content["annotations"][0]["image_id"] = image_id
    assert load_dataset(write_file(tmp_path / "x.json", json.dumps(content))).splits["all"][0].image_id == image_id


@pytest.mark.parametrize(
    "changes",
    [
        {"annotations": {"id": 2}},
        {"annotations": {"image_id": "1", "category_id": 1.0, "bbox": ["10", "20", "20", "20"], "iscrowd": False}},
        {"annotations": {"area": float("nan"), "iscrowd": None}},
        {"annotations": {"area": 0}},
        {"annotations": {"bbox": [30, 40, -20, -20]}},
        {"annotations": {"bbox": [], "segmentation": [[10, 20, 30, 25, 15, 40]]}},
        {"images": {"width": None, "height": None}},
        {"images": {"width": "80", "height": 60.0}},
        *(
            {"images": {"file_name": name}}
            for name in (
                "A.JPG",
                "C:\\my images\\a.jpg",
                "/home/x/a.jpg",
                "../../up/a.jpg",
                "a",
                "a.png",
                "/f/?d=%61.jpg",
            )
        ),
    ],
)
def test_irregular_fields_give_the_same_record(tmp_path, changes):
    [record] = load_dataset(write_modified_coco(tmp_path, **changes)).splits["all"]
    assert list_objects(record) == [CAT, DOG]
    assert (record.height, record.width, record.areas.tolist(), record.crowd.any()) == (60, 80, [400, 600], False)


def test_utf8_byte_order_mark_is_ignored(tmp_path):
    path = write_modified_coco(tmp_path)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert get_contents(path.parent) == {"all": [[CAT, DOG]]}


def test_crowd_flags_and_areas_are_preserved(tmp_path):
    [record] = load_dataset(write_modified_coco(tmp_path, annotations={"iscrowd": 1, "area": 7.5})).splits["all"]
    assert (record.crowd.tolist(), record.areas.tolist()) == ([True, False], [7.5, 600])


def test_rotated_box_becomes_its_enclosing_box(tmp_path):
    [record] = load_dataset(write_modified_coco(tmp_path, annotations={"attributes": {"rotation": 45}})).splits["all"]
    np.testing.assert_allclose(record.boxes[0], np.array([20, 30, 20, 30]) + np.array([-1, -1, 1, 1]) * 200**0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 9}, "category_id 9"),
        ({"image_id": 9}, "image_id 9"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"bbox": "1234"}, "four numbers"),
        ({"bbox": None}, "four numbers"),
        ({"bbox": [1, 2, 3, float("inf")]}, "four numbers"),
        ({"iscrowd": "maybe"}, "iscrowd"),
    ],
)
def test_invalid_annotation_error_names_file_and_entry(tmp_path, change, message):
    with pytest.raises(UserError, match=rf"labels\.json, annotations\[0\] \(id 1\): .*{message}"):
        load_dataset(write_modified_coco(tmp_path, annotations=change))


def test_duplicate_category_or_image_id_is_rejected(tmp_path):
    with pytest.raises(UserError, match="id 2 is both 'cat' and 'dog'"):
        load_dataset(write_modified_coco(tmp_path, categories={"id": 2}))
    content = make_coco_content({"a.jpg": [CAT], "b.jpg": []})
    content["images"][1]["id"] = 1
    with pytest.raises(UserError, match=r"both a\.jpg and b\.jpg"):
        load_dataset(write_file(tmp_path / "labels.json", json.dumps(content)))


@pytest.mark.parametrize(("text", "message"), [('{"images": [\n{', "line 2"), ("[]", "not COCO"), ("", "not valid")])
def test_invalid_json_is_rejected(tmp_path, text, message):
    write_file(tmp_path / "labels.json", text)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


def test_normalized_and_corner_boxes_are_rejected(tmp_path):
    write_image(tmp_path / "a.jpg")
    with pytest.raises(UserError, match=r"0\.\.1, but must be in pixels"):
        load_dataset(write_coco(tmp_path / "x.json", {"a.jpg": [(0, 0.5, 0.5, 0.7, 0.9)]}))
    with pytest.raises(UserError, match=r"look like \[x0, y0, x1, y1\]"):
        load_dataset(
            write_coco(tmp_path / "x.json", {"a.jpg": [(0, x, 9, x + x + 20, 9 + 30) for x in range(10, 60, 10)]})
        )


@pytest.mark.parametrize(
    ("label_pattern", "image_pattern"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/instances_{}.json", "images/{}"),
        ("{}/_annotations.coco.json", "{}"),
        ("export/{}/result.json", "export/{}/images"),
        ("{}.json", "{}Images"),
        ("{}/annotations/instances_Train.json", "{}/images/default"),
        ("labels/{}/coco.json", "images/{}"),
    ],
)
def test_splits_with_equal_file_names_are_separated(tmp_path, label_pattern, image_pattern):
    for split, objects, size in (("train", [CAT], (80, 60)), ("valid", [DOG], (90, 40)), ("test", [], (30, 30))):
        write_image(tmp_path / image_pattern.format(split) / "1.jpg", size)
        write_coco(tmp_path / label_pattern.format(split), {"1.jpg": objects}, sizes={"1.jpg": size})
    assert get_contents(tmp_path) == {"train": [[CAT]], "val": [[DOG]], "test": [[]]}
    assert not list_problems(tmp_path, fatal=False)


def test_missing_image_is_not_replaced_by_one_with_the_same_name(tmp_path):
    for name in ("train/1.jpg", "train/2.jpg", "val/3.jpg"):
        write_image(tmp_path / name)
    write_coco(tmp_path / "train.json", {"1.jpg": [], "2.jpg": [], "3.jpg": [CAT]})
    [problem] = list_problems(tmp_path, fatal=True)
    assert "3.jpg" in problem and "missing" in problem
    write_coco(tmp_path / "train.json", {"train/1.jpg": [], "missing/1.jpg": [CAT]})
    [problem] = list_problems(tmp_path, fatal=True)
    assert "missing/1.jpg" in problem


def test_ambiguous_image_name_requires_images_flag(tmp_path):
    write_image(tmp_path / "day/1.jpg")
    write_image(tmp_path / "night/1.jpg")
    write_coco(tmp_path / "x.json", {"1.jpg": [CAT]})
    with pytest.raises(UserError, match=r"could be any of.*--images"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, images=tmp_path / "night").splits["all"][0].picture == str(tmp_path / "night/1.jpg")


def test_single_file_finds_images_in_sibling_directory(tmp_path):
    write_image(tmp_path / "val2017/1.jpg")
    assert get_contents(write_coco(tmp_path / "annotations/instances_val2017.json", {"1.jpg": [CAT]})) == {
        "val": [[CAT]]
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["annotations.json", "old.json", "train_old.json"], ["annotations.json"]),
        (["result.json", "copy.json"], ["result.json"]),
        (["instances_val.json", "captions_val.json", "image_info_test.json"], ["instances_val.json"]),
        (["annotations.json", "train.json", "test.json"], ["train.json", "test.json"]),
    ],
)
def test_conventional_file_names_are_preferred(tmp_path, files, expected):
    for name in expected:
        write_image(tmp_path / f"{name}.jpg")
    for name in files:
        write_coco(tmp_path / name, {f"{name}.jpg": [CAT]} if name in expected else {f"{expected[0]}.jpg": [DOG]})
    assert get_contents(tmp_path).popitem()[1] == [[CAT]]
    assert [records[0].file_name[:-4] for records in load_dataset(tmp_path).splits.values()] == expected
    assert sum("ignored" in line for line in list_problems(tmp_path, fatal=False)) == len(files) - len(expected)


def test_json_file_that_alone_labels_some_images_is_not_ignored(tmp_path):
    for name, image in (("annotations.json", "a.jpg"), ("batch2.json", "b.jpg")):
        write_image(tmp_path / image)
        write_coco(tmp_path / name, {image: [CAT]})
    with pytest.raises(UserError, match=r"batch2\.json: labels 1 images .*b\.jpg"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_run_length_mask_without_bbox_gives_its_box(tmp_path, is_compressed):
    pixels = np.zeros((60, 80), np.uint8, order="F")
    pixels[20:40, 10:30] = 1
    counts = mask.encode(pixels)["counts"].decode() if is_compressed else [620, *[20, 40] * 19, 20, 3020]
    path = write_modified_coco(
        tmp_path, annotations={"bbox": None, "segmentation": {"size": [60, 80], "counts": counts}}
    )
    assert get_contents(path) == {"all": [[CAT, DOG]]}


def test_equally_ranked_json_files_are_rejected(tmp_path):
    for name in ("one.json", "two.json"):
        write_coco(tmp_path / name, {"a.jpg": [CAT]})
    with pytest.raises(UserError, match=r"one\.json, two\.json"):
        open_dataset(tmp_path)


def test_corrupt_split_file_is_reported(tmp_path):
    write_coco(tmp_path / "train/_annotations.coco.json", {"a.jpg": [CAT]})
    write_file(tmp_path / "valid/_annotations.coco.json", '{"info": ')
    with pytest.raises(UserError, match=r"valid.*not valid JSON"):
        open_dataset(tmp_path)


def test_different_class_ids_are_joined_by_name(tmp_path):
    for split, names in (("train", ("cat", "dog")), ("val", ("dog", "fox"))):
        write_image(tmp_path / split / "a.jpg")
        write_coco(tmp_path / split / "x.json", {"a.jpg": [CAT, DOG]}, names=names)
    dataset = load_dataset(tmp_path)
    assert (dataset.classes.ids, dataset.classes.names) == ((1, 2, 3), ("cat", "dog", "fox"))
    assert dataset.splits["val"][0].labels.tolist() == [1, 2]


def test_files_with_equal_image_ids_are_merged(tmp_path):
    for batch, objects in (("a", [CAT]), ("b", [DOG])):
        write_image(tmp_path / batch / "images/1.jpg")
        write_coco(tmp_path / batch / "result.json", {"1.jpg": objects})
    actual = {record.image_id: list_objects(record) for record in load_dataset(tmp_path).splits["all"]}
    assert actual == {"a/images/1.jpg": [CAT], "b/images/1.jpg": [DOG]}
