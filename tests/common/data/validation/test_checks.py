"""The errors and repairs of dataset validation, in training and in `--mode check`."""

import json

import pytest
from data_writers import (
    CAT,
    DOG,
    get_contents,
    list_problems,
    load_dataset,
    make_coco_content,
    write_coco,
    write_file,
    write_image,
    write_yolo,
)
from pycocotools.coco import COCO

from common.cli.check import check_data
from common.data.sources import open_dataset
from common.data.splits import read_training_data
from common.data.validation.checks import validate_dataset
from common.errors import UserError


@pytest.fixture
def invalid_data(tmp_path):
    root = tmp_path / "data"
    for name in ("valid", "truncated", "outside"):
        write_image(root / f"{name}.jpg")
    (root / "truncated.jpg").write_bytes((root / "truncated.jpg").read_bytes()[:-50])
    write_coco(
        root / "x.json",
        {"valid.jpg": [CAT], "truncated.jpg": [CAT], "absent.jpg": [DOG], "outside.jpg": [(0, 90, 0, 99, 9)]},
    )
    return root


def test_validation_error_names_every_invalid_file(invalid_data):
    pattern = r"(?s)truncated\.jpg.*corrupt.*absent\.jpg.*missing.*outside\.jpg.*entirely outside.*skip_bad_files=True"
    with pytest.raises(UserError, match=pattern):
        load_dataset(invalid_data)


@pytest.mark.parametrize(("content", "is_hint_expected"), [(None, True), (b"", False)])
def test_images_flag_is_suggested_only_for_missing_files(tmp_path, content, is_hint_expected):
    write_image(tmp_path / "a.jpg")
    if content is not None:
        (tmp_path / "b.jpg").write_bytes(content)
    with pytest.raises(UserError, match=r"b\.jpg") as raised:
        load_dataset(write_coco(tmp_path / "x.json", {"a.jpg": [CAT], "b.jpg": [CAT]}))
    assert ("--images" in str(raised.value)) == is_hint_expected


def test_skip_bad_files_drops_and_lists_invalid_files(invalid_data, capsys):
    dataset = validate_dataset(open_dataset(invalid_data), ["all"], skip_bad_files=True)
    assert [record.file_name for record in dataset.splits["all"]] == ["valid.jpg"]
    output = capsys.readouterr().out
    assert all(name in output for name in ("truncated.jpg", "absent.jpg", "outside.jpg", "Skipping 3 images"))


def test_check_mode_counts_all_labels_and_reports_every_problem(invalid_data, tmp_path):
    assert not check_data(invalid_data, tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["splits"] == {"all": {"images": 4, "boxes": 4}}
    assert summary["statistics"]["all"]["boxes_per_class"] == {"cat": 3, "dog": 1}
    assert [problem["fatal"] for problem in summary["problems"]] == [True] * 3


def test_check_mode_samples_generated_data(tmp_path):
    assert check_data("shapes", tmp_path)
    assert (tmp_path / "samples.jpg").exists()


def test_empty_and_partly_outside_boxes_are_kept_and_counted(tmp_path, capsys):
    write_image(tmp_path / "a.jpg")
    objects = [(0, 5, 5, 5, 9), (0, -5, 5, 9, 9), (1, 70, 50, 90, 70)]
    assert get_contents(write_coco(tmp_path / "x.json", {"a.jpg": objects})) == {"all": [objects]}
    output = capsys.readouterr().out
    assert "1 x box of zero size" in output and "2 x box partly outside" in output


def test_val_split_that_equals_train_is_reported(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    write_yolo(tmp_path / "labels/a.txt", [CAT])
    write_file(tmp_path / "data.yaml", "train: images\nval: images\nnames: [cat]")
    assert ["copy of a training image" in line for line in list_problems(tmp_path, fatal=False)] == [True]


@pytest.mark.parametrize(
    ("changes", "message"), [({"iscrowd": 1}, "iscrowd"), ({"bbox": [5, 5, 0, 9]}, "zero width"), (None, "no boxes")]
)
def test_data_without_trainable_boxes_fails_the_check_and_training(tmp_path, capsys, changes, message):
    write_image(tmp_path / "data/a.jpg")
    content = make_coco_content({"a.jpg": [CAT] if changes else []})
    content["annotations"] = [annotation | changes for annotation in content["annotations"]]
    write_file(tmp_path / "data/x.json", json.dumps(content))
    assert not check_data(tmp_path / "data", tmp_path / "out") and message in capsys.readouterr().out
    with pytest.raises(UserError, match=message):
        read_training_data(open_dataset(tmp_path / "data"), skip_bad_files=True)


def test_check_writes_annotations_that_pycocotools_and_the_reader_load(tmp_path):
    for split, objects in (("train", [CAT, DOG]), ("val", [DOG])):
        write_image(tmp_path / f"{split}/{split}.jpg")
        write_yolo(tmp_path / f"{split}/{split}.txt", objects)
    write_file(tmp_path / "classes.txt", "cat\ndog")
    expected = get_contents(tmp_path)
    for _ in range(2):  # The second check must not read the first one's annotations as a COCO dataset.
        assert check_data(tmp_path, tmp_path / "out") and not list_problems(tmp_path, fatal=False)
    coco = COCO(tmp_path / "out/annotations_train.json")
    actual = [(coco.cats[entry["category_id"]]["name"], entry["bbox"]) for entry in coco.imgToAnns["train"]]
    assert actual == [("cat", [10, 20, 20, 20]), ("dog", [40, 5, 30, 20])]
    assert get_contents(tmp_path / "out", images=tmp_path) == expected
    with pytest.raises(UserError, match="contains the input"):
        check_data(tmp_path / "out", tmp_path / "out", images=tmp_path)
