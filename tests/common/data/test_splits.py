"""The selection of training, validation and evaluation images."""

import shutil

import file_data
import numpy as np
import pytest
from data_writers import CAT, DOG, list_problems, write_coco, write_image

from common.data.provenance import Provenance
from common.data.sources import open_dataset
from common.data.splits import choose_splits, read_training_data, select_evaluation_split
from common.data.validation import duplicates
from common.errors import UserError


def write_splits(root, **splits):
    """Returns the dataset. Each split is a count of images with one cat, or a mapping from file names to objects."""
    for split, images in splits.items():
        images = {f"{split}{index}.png": [CAT] for index in range(images)} if isinstance(images, int) else images
        for name in images:
            write_image(root / split / name)
        write_coco(root / split / "x.json", images)
    return open_dataset(root)


def choose_training_splits(dataset, seed=0):
    return choose_splits(read_training_data(dataset, skip_bad_files=False), seed)


def choose_file_names(dataset, seed=0):
    splits = choose_training_splits(dataset, seed)
    return [{record.file_name for record in records} for records in splits]


def test_existing_val_split_is_used_and_test_split_is_not_validated(tmp_path):
    dataset = write_splits(tmp_path, train=2, valid=1, test=1)
    (tmp_path / "test/test0.png").unlink()
    assert choose_file_names(dataset) == [{"train0.png", "train1.png"}, {"valid0.png"}]


def test_hold_out_is_seeded_and_comes_only_from_train(tmp_path, capsys):
    dataset = write_splits(tmp_path, train=50, test=5)
    train, val = choose_file_names(dataset)
    assert (len(train), len(val)) == (45, 5) and train | val == {f"train{index}.png" for index in range(50)}
    assert "holding out 5 of the 50" in capsys.readouterr().out
    assert choose_file_names(dataset) == [train, val] != choose_file_names(dataset, seed=1)


def test_fewer_than_20_images_are_used_for_both_training_and_validation(tmp_path, capsys):
    train, val = choose_file_names(write_splits(tmp_path, train=19, val={"unlabeled.png": []}))
    assert train == val and len(train) == 19
    assert "validating on the training images" in capsys.readouterr().out


def test_hold_out_keeps_rare_classes_in_training_and_copies_together(tmp_path):
    images = {f"{source}_jpg.rf.{copy}.png": [CAT] for source in range(10) for copy in "ab"}
    dataset = write_splits(tmp_path, unsplit={**images, "rare.png": [DOG]})
    for seed in range(20):
        train, val = ({name.partition(".")[0] for name in split} for split in choose_file_names(dataset, seed))
        assert "rare" in train and val and not train & val


@pytest.mark.parametrize(("splits", "message"), [({"test": 1}, "only a test"), ({"train": {"a.png": []}}, "no boxes")])
def test_dataset_without_training_boxes_is_rejected(tmp_path, splits, message):
    with pytest.raises(UserError, match=message):
        choose_file_names(write_splits(tmp_path, **splits))


def test_evaluation_split_defaults_to_val_or_the_only_split(tmp_path):
    def count_images(dataset, name):
        return len(select_evaluation_split(dataset, name, skip_bad_files=False))

    assert count_images(write_splits(tmp_path, train=3), None) == 3
    with pytest.raises(UserError, match="--split: train, test"):
        count_images(write_splits(tmp_path, test=1), None)
    assert [count_images(write_splits(tmp_path, valid=2), name) for name in (None, "valid", "val", "test")] == [
        2,
        2,
        2,
        1,
    ]


def test_generated_data_is_never_scanned():
    dataset = open_dataset("shapes")
    assert choose_training_splits(dataset) == (dataset.splits["train"], dataset.splits["val"])


def test_val_copies_of_training_images_are_listed_and_excluded(tmp_path, capsys):
    train = ["a.png", "b_jpg.rf.01.png", "c.png", "same_name.png"]
    val = ["renamed.png", "b_jpg.rf.02.png", "c_png.rf.03.png", "same_name.png", "d_jpg.rf.04.png"]
    write_splits(tmp_path, train={name: [CAT] for name in train}, val={name: [CAT] for name in val})
    shutil.copy(tmp_path / "train/a.png", tmp_path / "val/renamed.png")
    assert choose_file_names(open_dataset(tmp_path)) == [set(train), set(val[3:])]
    assert "3 of the 5 val images are copies" in capsys.readouterr().out
    for line, copy, original in zip(list_problems(tmp_path, fatal=False), val[:3], train[:3], strict=True):
        assert f"{copy}, as {original}: val image that is a copy" in line


def test_val_split_of_only_copies_is_replaced_by_a_hold_out(tmp_path):
    write_splits(tmp_path, train=30)
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    train, val = choose_training_splits(open_dataset(tmp_path))
    assert (len(train), len(val)) == (26, 4)
    provenance = Provenance.from_splits(train, val)
    actual = select_evaluation_split(open_dataset(tmp_path), None, skip_bad_files=False, provenance=provenance)
    assert [record.file_name for record in actual] == [record.file_name for record in val]


@pytest.mark.parametrize("kind", ["identical", "roboflow", "frames"])
@pytest.mark.parametrize(("scene_count", "copy_count"), [(2, 12), (4, 6), (40, 3)])
def test_hold_out_keeps_copies_and_similar_frames_in_one_split(tmp_path, monkeypatch, kind, scene_count, copy_count):
    monkeypatch.setattr(duplicates, "_BLOCK_SIZE", 32)  # The largest case then has several blocks.
    rng, scenes = np.random.default_rng(0), {}
    for index in rng.permutation(scene_count * copy_count):
        scene = index // copy_count
        pixels, objects = file_data.make_scene(index if kind == "roboflow" else scene, index % 2 * (kind == "frames"))
        noise = rng.integers(-8, 9, pixels.shape) * (kind == "frames")
        name = f"{scene}_jpg.rf.{index}.ppm" if kind == "roboflow" else f"{len(scenes):03}.ppm"
        pixels = (pixels + noise).clip(0, 255).astype(np.uint8)
        file_data.write_example(tmp_path / name, pixels, [(0, *box) for _, *box in objects])
        scenes[name] = scene
    for seed in range(3):
        train, val = choose_file_names(open_dataset(tmp_path), seed)
        assert len(train) + len(val) == len(scenes) and 4 <= len(val) <= max(copy_count, len(scenes) / 8)
        assert {scenes[name] for name in train}.isdisjoint(scenes[name] for name in val)


def test_hold_out_of_one_video_is_its_end_after_a_gap(tmp_path):
    for frame in range(60):
        pixels = np.full((64, 96, 3), 40, np.uint8)
        pixels[20:40, frame : frame + 30] = 220
        file_data.write_example(tmp_path / f"{frame:02}.ppm", pixels, [(0, frame, 20, frame + 30, 40)])
    train, val = (sorted(int(name[:2]) for name in split) for split in choose_file_names(open_dataset(tmp_path)))
    assert val == list(range(54, 60)) and train == list(range(len(train))) and 40 < len(train) < 52


def test_different_scenes_from_a_fixed_camera_are_not_near_identical(reference):
    records = read_training_data(open_dataset(reference / "chess"), skip_bad_files=False).train
    groups = duplicates.group_similar(records, duplicates.compute_descriptors(records))
    has_one_box = [len(record.boxes) == 1 for record in records]  # The same board, with one piece.
    pairs = {
        (group, record.labels[0])
        for group, record, is_selected in zip(groups, records, has_one_box, strict=True)
        if is_selected
    }
    assert len({group for group, _ in pairs}) > 0.9 * len(pairs) > 50
