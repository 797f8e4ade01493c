"""Datasets that real labeling tools exported."""

import collections
import csv
import json
import shutil

import numpy as np
import pytest
from data_writers import list_problems, load_dataset

from common.cli.check import check_data
from common.data.coco_classes import COCO_CLASSES


def test_exports_have_expected_counts_and_classes(reference):
    for row in csv.DictReader((reference / "exports/expected.tsv").read_text().splitlines(), delimiter="\t"):
        dataset = load_dataset(reference / "exports" / row["folder"])
        records = dataset.splits[{"-": "all", "default": "all", "valid": "val"}.get(row["split"], row["split"])]
        counts = collections.Counter(dataset.classes.names[label] for record in records for label in record.labels)
        assert (dataset.format, len(records), counts.total()) == (row["format"], int(row["images"]), int(row["boxes"]))
        assert ",".join(f"{name}={counts[name]}" for name in dataset.classes.names) == row["boxes_per_class"]


@pytest.mark.parametrize(
    ("directory", "format_name", "class_count", "counts"),
    [
        ("bccd", "coco", 4, [(255, 3450), (73, 967), (36, 471)]),
        ("chess", "yolo", 13, [(202, 2107), (58, 386), (29, 376)]),  # Of its 2,108 rows, one repeats another.
        ("bccd_voc", "voc", 3, [(6, 101), (3, 50), (3, 50)]),
    ],
)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_summary_has_expected_counts(reference, tmp_path, directory, format_name, class_count, counts, is_zipped):
    data = shutil.make_archive(tmp_path / "data", "zip", reference, directory) if is_zipped else reference / directory
    assert check_data(data, tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["format"], len(summary["classes"])) == (format_name, class_count)
    expected = zip(("train", "val", "test"), counts, strict=True)
    assert summary["splits"] == {name: {"images": images, "boxes": boxes} for name, (images, boxes) in expected}
    assert (tmp_path / "out/samples.jpg").exists()


def test_ignored_files_and_empty_boxes_are_reported(reference):
    warnings = list_problems(reference / "bccd", fatal=False)
    assert (sum("ignored" in line for line in warnings), sum("zero size" in line for line in warnings)) == (3, 2)


def test_exports_of_all_tools_have_the_same_boxes(reference):
    def read_boxes(directory):
        dataset = load_dataset(directory)
        return {
            record.file_name[-9:-4]: sorted(
                (dataset.classes.names[label], *box.round(1))
                for label, box in zip(record.labels, record.boxes, strict=True)
            )
            for records in dataset.splits.values()
            for record in records
        }

    expected = read_boxes(reference / "bccd_voc")
    directories = [path for path in (reference / "exports").glob("[dl]*_*") if "parts" not in path.name]
    assert len(directories) == 7
    for directory in directories:
        actual = read_boxes(directory)
        assert sorted(actual) == ["00003", "00004", "00005"]
        for key, objects in actual.items():
            assert len(objects) == len(expected[key])
            for name, *box in expected[key]:
                assert min(np.abs(np.subtract(box, other[1:])).max() for other in objects if other[0] == name) <= 1.01


def test_coco_classes_match_official_annotations(reference):
    assert load_dataset(reference / "coco100").classes == COCO_CLASSES
