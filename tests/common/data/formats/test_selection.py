"""Directories with several annotation formats, or with one that has no reader."""

import json
import os

import numpy as np
import pytest
from data_writers import (
    CAT,
    DOG,
    get_contents,
    load_dataset,
    write_coco,
    write_file,
    write_image,
    write_voc,
    write_yolo,
)

from common.cli.main import main
from common.errors import UserError

UNSUPPORTED_CASES = ("csv_boxes", "cvat_xml", "hf_metadata_jsonl", "labelme_json")


@pytest.fixture
def yolo_directory(tmp_path):
    for name in ("train/a", "val/a"):
        write_image(tmp_path / f"images/{name}.jpg")
        write_yolo(tmp_path / f"labels/{name}.txt", [CAT])
    write_file(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cat, dog]")
    return tmp_path


def test_partial_coco_file_does_not_hide_a_complete_format(yolo_directory):
    write_coco(yolo_directory / "annotations/instances_val.json", {"a.jpg": [CAT]})
    assert get_contents(yolo_directory) == {"train": [[CAT]], "val": [[CAT]]}
    write_coco(yolo_directory / "annotations/instances_train.json", {"a.jpg": [CAT]})
    assert load_dataset(yolo_directory).format == "coco"


@pytest.mark.parametrize("objects", [[CAT, DOG], [DOG]])
def test_formats_that_disagree_require_data_format(yolo_directory, objects):
    for split in ("train", "val"):
        write_coco(yolo_directory / f"annotations/instances_{split}.json", {"a.jpg": objects})
    with pytest.raises(UserError, match=r"(?s)boxes differ for a.*--data_format coco.*--data_format yolo"):
        load_dataset(yolo_directory)
    assert get_contents(yolo_directory, data_format="coco")["val"] == [objects]
    arguments = ["--mode=check", f"--data={yolo_directory}", f"--output={yolo_directory / 'out'}"]
    assert (main("detr", arguments), main("detr", [*arguments, "--data_format=yolo"])) == (2, 0)
    assert json.loads((yolo_directory / "out/summary.json").read_text())["format"] == "yolo"


def test_formats_that_label_different_images_are_rejected(yolo_directory):
    write_image(yolo_directory / "more/b.jpg")
    write_voc(yolo_directory / "more/b.xml", [DOG])
    with pytest.raises(UserError, match="each labels images that another lacks"):
        load_dataset(yolo_directory)


def test_unreadable_second_format_is_reported(yolo_directory):
    write_coco(yolo_directory / "annotations/instances_val.json", {"a.jpg": [CAT]})
    write_file(yolo_directory / "data.yaml", "names: [cat")
    with pytest.raises(UserError, match=r"(?s)not valid YAML.*--data_format coco"):
        load_dataset(yolo_directory)


def test_list_of_numeric_voc_ids_is_not_yolo(tmp_path):
    for index in range(6):
        write_image(tmp_path / f"JPEGImages/00{index}.jpg")
        write_voc(tmp_path / f"Annotations/00{index}.xml", [CAT])
    write_file(tmp_path / "ImageSets/Main/train.txt", "\n".join(f"00{index}" for index in range(6)))
    assert load_dataset(tmp_path).format == "voc" and not load_dataset(tmp_path).problems


def test_partial_coco_file_does_not_hide_an_unsupported_format(tmp_path):
    write_image(tmp_path / "val/a.jpg")
    write_coco(tmp_path / "val/result.json", {"a.jpg": [CAT]})
    write_file(tmp_path / "boxes.csv", "filename,xmin,ymin,xmax,ymax\nval/a.jpg,1,2,3,4\ntrain/b.jpg,1,2,3,4")
    assert get_contents(tmp_path) == {"val": [[CAT]]}
    write_image(tmp_path / "train/b.jpg")
    with pytest.raises(UserError, match=r"boxes\.csv: labels in the CSV format"):
        load_dataset(tmp_path)


def test_image_that_only_an_unsupported_file_labels_is_not_background(yolo_directory):
    write_file(yolo_directory / "images/train/a.json", '{"shapes": [{"label": "cat"}]}')
    assert get_contents(yolo_directory)["train"] == [[CAT]]
    write_image(yolo_directory / "images/train/b.jpg")
    write_file(yolo_directory / "images/train/b.json", '{"shapes": [{"label": "cat"}]}')
    with pytest.raises(UserError, match=r"b\.json: labels in the labelme format"):
        load_dataset(yolo_directory)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "imagesource:GoogleEarth\ngsd:0.1\n8 6 32 6 32 24 8 24 small-vehicle 0\n", "DOTA"),
        ("a.txt", "Car 0.00 0 -1.58 5.0 17.3 61.4 20.1 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n", "KITTI"),
        ("a.txt", "6,8,24,18,1,4,0,0\n", "VisDrone"),
        ("train.txt", "images/a.jpg 8,6,32,24,0 40,30,72,54,1\n", "Keras YOLO"),
        ("labels.json", '[{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {}}]}]', "CreateML"),
    ],
)
def test_unsupported_format_is_named(tmp_path, name, text, expected):
    write_image(tmp_path / "a.jpg")
    for data in (write_file(tmp_path / name, text), tmp_path):
        with pytest.raises(UserError, match=f"{expected} format, which is not supported"):
            load_dataset(data)


def test_user_cases_give_their_expected_results(reference, tmp_path, capsys):
    cases = {path.parent: json.loads(path.read_text()) for path in reference.glob("user_cases/*/expected.json")}
    assert len(cases) >= 20
    for directory, expected in cases.items():
        if "mode" in expected or directory.name == "yolo_heic":  # test_outputs.py predicts; HEIC has no decoder.
            continue
        output = tmp_path / directory.name
        status = main("detr", ["--mode=check", f"--data={directory / 'data'}", f"--output={output}"])
        console_text = "".join(capsys.readouterr()).replace(directory.name, "")
        expected_error = "not supported" if directory.name in UNSUPPORTED_CASES else expected.get("error_mentions")
        if expected_error or status:
            assert status == 2 and (expected_error or expected["or_error_mentions"]) in console_text, directory
            continue
        summary, actual = json.loads((output / "summary.json").read_text()), {}
        assert (summary["splits"], summary["classes"]) == (expected["splits"], expected["classes"]), directory
        assert expected.get("output_mentions", "") in console_text
        for split in expected["splits"]:
            content = json.loads((output / f"annotations_{split}.json").read_text())
            file_names = {image["id"]: os.path.basename(image["file_name"]) for image in content["images"]}
            names = {category["id"]: category["name"] for category in content["categories"]}
            for entry in content["annotations"]:
                corners = np.cumsum(np.reshape(entry["bbox"], (2, 2)), axis=0).round(2).ravel().tolist()
                actual.setdefault(file_names[entry["image_id"]], []).append([*corners, names[entry["category_id"]]])
        assert actual == expected["boxes"], directory
