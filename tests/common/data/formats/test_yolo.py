import shutil

import numpy as np
import pytest
from data_writers import CAT, DOG, get_contents, list_problems, load_dataset, write_file, write_image, write_yolo

from common.data.discovery.image_index import ImageIndex
from common.errors import UserError

EXPECTED_SPLITS = {"train": [[CAT]], "val": [[DOG]]}


def write_two_splits(root, image_pattern="{}/images", label_pattern="{}/labels", names=("train", "valid")):
    for split, objects in zip(names, ([CAT], [DOG]), strict=True):
        write_image(root / image_pattern.format(split) / "1.jpg")
        write_yolo(root / label_pattern.format(split) / "1.txt", objects)


def write_rows(root, text, config="names: [cat, dog]"):
    """Writes a dataset of one image whose label file contains `text`. Returns `root`."""
    write_image(root / "a.jpg")
    write_file(root / "a.txt", text)
    write_file(root / "data.yaml", config)
    return root


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern"),
    [("{}/images", "{}/labels"), ("images/{}", "labels/{}"), ("obj_{}_data", "obj_{}_data"), ("{}/img", "{}/ann")],
)
def test_splits_are_inferred_without_config(tmp_path, image_pattern, label_pattern):
    write_two_splits(tmp_path, image_pattern, label_pattern)
    assert get_contents(tmp_path) == EXPECTED_SPLITS
    assert load_dataset(tmp_path).classes.names == ("0", "1")


@pytest.mark.parametrize(
    "paths",
    [
        "train: day/images\nval: night/images",
        "train: ../day/images\nval: ../night/images\ntest: ../test/images",
        "train: C:\\data\\Day\\images\nval: C:\\data\\night\\images\ntest:",
        "path: /content/drive/pets\ntrain: [day]\nval: night/",
        "train: lists/one.txt\nval: /elsewhere/lists/two.txt",
    ],
)
def test_config_paths_from_other_machines_are_resolved(tmp_path, paths):
    write_two_splits(tmp_path, names=("day", "night"))
    write_file(tmp_path / "lists/one.txt", "./day/images/1.jpg\n")
    write_file(tmp_path / "lists/two.txt", "D:\\x\\night\\images\\1.jpg\r\n")
    config = write_file(tmp_path / "pets.yaml", f"{paths}\nnames: [cat, dog]")
    write_file(tmp_path / "runs/args.yaml", "epochs: 3")
    assert get_contents(tmp_path) == get_contents(config) == EXPECTED_SPLITS


def test_config_outside_dataset_is_resolved(tmp_path):
    write_two_splits(tmp_path / "datasets/pets", "images/{}", "labels/{}")
    config = "path: ../datasets/pets\ntrain: images/train\nval: images/valid\nnames: [cat, dog]"
    assert get_contents(write_file(tmp_path / "configs/pets.yaml", config)) == EXPECTED_SPLITS


def test_single_split_inherits_class_names(tmp_path):
    write_two_splits(tmp_path)
    write_file(tmp_path / "data.yaml", "train: train/images\nval: valid/images\nnames: [cat, dog]")
    for root in (tmp_path / "valid", tmp_path / "valid/labels"):
        assert (load_dataset(root).classes.names, get_contents(root)) == (("cat", "dog"), {"all": [[DOG]]})


def test_label_file_without_image_is_rejected(tmp_path):
    write_two_splits(tmp_path)
    (tmp_path / "train/images/1.jpg").unlink()
    with pytest.raises(UserError, match=r"train/labels/1\.txt: its image.*missing"):
        load_dataset(tmp_path)


def test_prediction_files_do_not_replace_labels(tmp_path):
    write_image(tmp_path / "images/1.jpg")
    write_yolo(tmp_path / "labels/1.txt", [CAT])
    write_yolo(tmp_path / "runs/predict/labels/1.txt", [DOG])
    assert get_contents(tmp_path) == {"all": [[CAT]]}


def test_image_without_labels_is_background_with_warning(tmp_path):
    root = write_rows(tmp_path, "")
    write_image(root / "b.jpg")
    assert get_contents(root) == {"all": [[], []]}
    assert ["b.jpg" in line and "background" in line for line in list_problems(root, fatal=False)] == [True]


def test_coordinates_are_relative_to_oriented_image(tmp_path):
    write_image(tmp_path / "a.jpg", (60, 80), orientation=6)
    write_yolo(tmp_path / "a.txt", [DOG])
    assert get_contents(tmp_path) == {"all": [[DOG]]}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0.5 0.5 0.5 0.5\r\n\r\n",
        "1.0\t.5  5e-1 0.5 0.5 ",
        "1.000000000000000000e+00 0.5 0.5 0.5 0.5",
        "1 0.5 0.5 0.5 0.5 0.93",
        "1 0.25 0.25 0.75 0.3 0.5 0.75",
    ],
)
def test_row_spellings_give_the_same_box(tmp_path, text):
    assert get_contents(write_rows(tmp_path, text)) == {"all": [[(1, 20, 15, 60, 45)]]}


@pytest.mark.parametrize(
    ("extra_columns", "message"),
    [
        (["0.4 0.4 0.6 0.4 0.5 0.5 0.4 0.6 0.6 0.6"], "columns 6 to 15"),  # Landmarks.
        (["0.4 0.4 2 0.6 0.4 2 0 0 0"], "columns 6 to 14"),  # Keypoints with their visibility.
        (["0.87 1", "0.6 12"], "columns 6 to 7"),  # A confidence and a track id.
        (["0.3 0.87"], "columns 6 to 7"),  # An angle and a confidence.
        (["0.3", "1.2"], "column 6 is not a confidence"),
        (["0.3", "0"], "column 6 is not a confidence"),
        (["0.3", "-0.4"], "column 6 is not a confidence"),
    ],
)
def test_extra_columns_are_rejected_in_every_row(tmp_path, extra_columns, message):
    root = write_rows(tmp_path, "\n".join(f"1 0.5 0.5 0.5 0.5 {extra}" for extra in extra_columns))
    assert [message in line for line in list_problems(root, fatal=True)] == [True] * len(extra_columns)


@pytest.mark.parametrize(("task", "expected"), [("detect", (1, 20, 15, 60, 45)), ("segment", (1, 24, 30, 40, 54))])
def test_task_key_resolves_ambiguous_rows(tmp_path, task, expected):
    assert get_contents(write_rows(tmp_path, "1 0.5 0.5 0.5 0.5 0.3 0.9", f"names: [cat, dog]\ntask: {task}")) == {
        "all": [[expected]]
    }


@pytest.mark.parametrize("suffix", ["", " 0.87"])
@pytest.mark.parametrize("vertex_counts", [[3], [4], [12], [5, 9, 20]])
def test_random_polygons_give_their_enclosing_boxes(tmp_path, vertex_counts, suffix):
    rng = np.random.default_rng(0)
    polygons = [rng.uniform(0, 0.8, 2) + rng.uniform(0, 0.2, (count, 2)) for count in rng.choice(vertex_counts, 30)]
    root = write_rows(tmp_path, "\n".join(f"0 {' '.join(map(str, polygon.ravel()))}{suffix}" for polygon in polygons))
    expected = [np.append(polygon.min(0), polygon.max(0)) * [80, 60, 80, 60] for polygon in polygons]
    np.testing.assert_allclose(load_dataset(root).splits["all"][0].boxes, expected)


def test_oriented_box_that_starts_like_a_box_is_a_polygon(tmp_path):
    assert get_contents(write_rows(tmp_path, "0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6")) == {"all": [[(0, 32, 24, 48, 36)]]}


@pytest.mark.parametrize("config", ["names: [cat, dog]", "train: train/images\nval: valid/images\nnames: [cat, dog]"])
def test_image_copies_among_labels_do_not_take_the_labels(tmp_path, config):
    write_two_splits(tmp_path)
    write_file(tmp_path / "data.yaml", config)
    write_image(tmp_path / "train/labels/1.jpg")
    write_image(tmp_path / "valid/labels/1.png")
    assert get_contents(tmp_path) == EXPECTED_SPLITS
    assert ["directory of labels" in line for line in list_problems(tmp_path, fatal=False)] == [True, True]


def test_copy_that_takes_the_labels_of_a_listed_image_is_rejected(tmp_path):
    write_two_splits(tmp_path, label_pattern="{}/boxes")
    shutil.copy(tmp_path / "train/images/1.jpg", tmp_path / "train/boxes")
    write_file(tmp_path / "data.yaml", "train: train/images\nval: valid/images\nnames: [cat, dog]")
    with pytest.raises(UserError, match=r"boxes/1\.jpg: this copy of .* takes its labels"):
        load_dataset(tmp_path)


def test_mistyped_split_path_does_not_drop_its_images(tmp_path):
    write_two_splits(tmp_path, names=("day", "night"))
    write_file(tmp_path / "data.yaml", "train: day/images\nval: nite/pics\nnames: [cat, dog]")
    with pytest.raises(UserError, match=r"night/images/1\.jpg: labeled, but in no split"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("layout", ["{kind}/clip{clip}", "clip{clip}/{kind}"])
def test_repeated_names_are_paired_without_comparing_all_directories(tmp_path, monkeypatch, layout):
    for clip in range(30):
        write_image(tmp_path / layout.format(kind="images", clip=clip) / "1.png")
        write_yolo(tmp_path / layout.format(kind="labels", clip=clip) / "1.txt", [(clip, *CAT[1:])])
    score_match, calls = ImageIndex._score_match, []
    monkeypatch.setattr(ImageIndex, "_score_match", lambda *arguments: calls.append(1) or score_match(*arguments))
    assert all(f"clip{record.labels[0]}/" in record.file_name for record in load_dataset(tmp_path).splits["all"])
    assert len(calls) == 30


def test_keypoints_are_not_read_as_polygon(tmp_path):
    root = write_rows(tmp_path, "0 0.5 0.5 0.5 0.5 0.1 0.1 0.9 0.9", "names: [cat]\nkpt_shape: [2, 2]")
    assert get_contents(root) == {"all": [[(0, 20, 15, 60, 45)]]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2 has no name"),
        ("-1 0.5 0.5 0.1 0.1", "class number"),
        ("0.5 0.5 0.1 0.1 1", "class number"),
        ("cat 0.5 0.5 0.1 0.1", "class number"),
        ("0 40 30 20 10", "not pixels"),
        ("0 0,5 0,5 0,1 0,1", "decimal point"),
        ("0 nan 0.5 0.1 0.1", "numbers"),
        ("0 0.5 0.5 0.1", "expected"),
        ("0 0.9 0.9 0.5 0.5 -1 -1 -1 -1", "not a polygon"),
    ],
)
def test_invalid_row_error_names_file_and_line(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"a\.txt, line 2: .*{message}"):
        load_dataset(write_rows(tmp_path, f"0 0.5 0.5 0.1 0.1\n{row}"))


@pytest.mark.parametrize(
    ("config", "ids", "names"),
    [("names: [no, 010, 1.50]", (0, 1, 2), ("no", "010", "1.50")), ("names: {5: 猫, 0: on}", (0, 5), ("on", "猫"))],
)
def test_class_names_are_read_as_strings(tmp_path, config, ids, names):
    classes = load_dataset(write_rows(tmp_path, "0 0.5 0.5 0.1 0.1", config)).classes
    assert (classes.ids, classes.names) == (ids, names)


@pytest.mark.parametrize(
    ("config", "message"),
    [("nc: 2\nnames: [cat dog]", "declares 2 classes"), ("names: [cat", "not valid YAML"), ("names: cat", "be a list")],
)
def test_invalid_config_is_rejected(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        load_dataset(write_rows(tmp_path, "0 0.5 0.5 0.1 0.1", config))


def test_class_lists_must_be_consistent(tmp_path):
    write_two_splits(tmp_path)
    write_file(tmp_path / "train/labels/classes.txt", "cat\n")
    write_file(tmp_path / "valid/labels/classes.txt", "cat\nbig dog\n\n")
    assert load_dataset(tmp_path).classes.names == ("cat", "big dog")
    for text, message in (("big dog\ncat", "differently"), ("cat\n\nbig dog", "line 2 is empty")):
        write_file(tmp_path / "train/labels/classes.txt", text)
        with pytest.raises(UserError, match=message):
            load_dataset(tmp_path)


def test_copied_directory_uses_local_images_and_explicit_config_is_literal(tmp_path):
    write_two_splits(tmp_path / "original", names=("train", "valid"))
    write_two_splits(tmp_path / "copy", names=("valid", "train"))
    text = f"path: {tmp_path}/original\ntrain: train/images\nval: valid/images\nnames: [cat, dog]"
    assert get_contents(write_file(tmp_path / "copy/data.yaml", text)) == EXPECTED_SPLITS
    assert get_contents(tmp_path / "copy") == {"train": [[DOG]], "val": [[CAT]]}
    assert ["original" in line for line in list_problems(tmp_path / "copy", fatal=False)] == [True, True]
