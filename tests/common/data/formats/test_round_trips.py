"""Random datasets, written in each format and read back."""

import json
import pickle
import shutil

import numpy as np
import pytest
from data_writers import load_dataset, write_coco, write_file, write_image, write_voc, write_yolo

CLASS_NAMES = ["cat", "big dog", "猫", "a&b", "007", "no", "Émeu", "x: y", "#1"]
FILE_NAMES = ["{}", "img {}", "é{}", "a.b.{}", "[{}]", "100%_{}", "照片{}"]


def make_random_dataset(rng):
    """Returns class names, and for each split the size and the objects of each file name."""
    names = rng.permutation(CLASS_NAMES)[: rng.integers(1, 6)].tolist()
    splits = {}
    for split in ["train", "val", "test"][: rng.integers(1, 4)]:
        splits[split] = {}
        for index in range(rng.integers(1, 5)):
            size = tuple(rng.integers(20, 120, 2).tolist())
            count = rng.integers(index == 0, 6)
            starts = rng.uniform(0, 0.5, (count, 2)) * size
            boxes = np.hstack([starts, starts + rng.uniform(0.2, 0.5, (count, 2)) * size]).tolist()
            name = rng.choice(FILE_NAMES).format(index) + rng.choice([".jpg", ".png", ".JPG", ".bmp"])
            splits[split][name] = size, [(int(rng.integers(len(names))), *box) for box in boxes]
    return names, splits


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("format_name", ["coco", "voc", "yolo"])
def test_written_dataset_is_read_back_unchanged(tmp_path, format_name, seed):
    rng = np.random.default_rng(seed)
    names, splits = make_random_dataset(rng)
    root = tmp_path / "my [train] data"
    image_pattern, label_pattern = [("{}", "{}"), ("{}/images", "{}/labels"), ("images/{}", "labels/{}")][seed % 3]
    ids = rng.permutation(1000)[: len(names)].tolist()
    for split, images in splits.items():
        directory = root / label_pattern.format(split)
        for name, (size, objects) in images.items():
            write_image(root / image_pattern.format(split) / name, size)
            if format_name == "voc":
                write_voc(directory / f"{name[:-4]}.xml", objects, names, size, name)
            elif format_name == "yolo":
                write_yolo(directory / f"{name[:-4]}.txt", objects, size)
        if format_name == "coco":
            sizes, objects = ({name: entry[part] for name, entry in images.items()} for part in (0, 1))
            write_coco(directory / "boxes.json", objects, names=names, ids=ids, sizes=sizes)
    if format_name == "yolo" and seed % 2:
        write_file(root / "classes.txt", "\n".join(names))
    elif format_name == "yolo":
        write_file(
            root / "data.yaml", json.dumps({"names": names, **{split: image_pattern.format(split) for split in splits}})
        )

    dataset = load_dataset(shutil.make_archive(tmp_path / "data", "zip", root) if seed % 5 == 0 else root)

    assert (dataset.format, list(dataset.splits), list(dataset.problems)) == (format_name, list(splits), [])
    for split, images in splits.items():
        records = pickle.loads(pickle.dumps(dataset.splits[split]))
        assert len({record.image_id for record in records}) == len(records) == len(images)
        for record in records:
            size, objects = images[record.file_name.rpartition("/")[2]]
            assert (record.width, record.height) == size and f"/{split}/" in record.picture
            assert [dataset.classes.names[label] for label in record.labels] == [names[row[0]] for row in objects]
            np.testing.assert_allclose(record.boxes, np.reshape([row[1:] for row in objects], (-1, 4)), atol=1e-9)
