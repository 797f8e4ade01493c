import json

import numpy as np
import pytest
from evaluation_data import BOX_A, BOX_B, CLASSES, make_detection, make_record
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from common.data.sources import open_dataset
from common.evaluation.coco_metrics import compute_coco_metrics, get_class_ap
from common.evaluation.matching import match_detections
from common.spec import Classes


def test_metrics_match_the_cocoapi_example_and_print_nothing(reference, capfd):
    directory = reference / "cocoapi"
    dataset = open_dataset(directory / "instances_val2014_100.json")
    detections = json.loads((directory / "instances_val2014_fakebbox100_results.json").read_text())
    expected = json.loads((directory / "expected.json").read_text())["stats"]
    actual = compute_coco_metrics(dataset.splits["val"], dataset.classes, detections)
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-12)
    assert np.mean([ap for ap in actual["per_class"].values() if ap is not None]) == pytest.approx(actual["AP"])
    assert capfd.readouterr() == ("", "")


def test_metrics_and_matches_agree_with_pycocotools(reference):
    directory = reference / "coco100"
    dataset = open_dataset(directory)
    detections = json.loads((directory / "detr_r50_detections.json").read_text())
    ground_truth = COCO(directory / "annotations.json")
    evaluator = COCOeval(ground_truth, ground_truth.loadRes([dict(detection) for detection in detections]), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    metrics = compute_coco_metrics(dataset.splits["all"], dataset.classes, detections)
    np.testing.assert_allclose(list(metrics.values())[:12], evaluator.stats, atol=1e-12)

    expected = [entry for entry in evaluator.evalImgs if entry and entry["aRng"] == [0, 1e10]]
    actual = match_detections(dataset.splits["all"], dataset.classes, detections)
    expected_match_count = sum((entry["dtMatches"][0] > 0).sum() for entry in expected)
    expected_ignored_count = sum(entry["dtIgnore"][0].sum() for entry in expected)
    assert sum((image.object_indices >= 0).sum() for image in actual) == expected_match_count
    assert sum(image.is_ignored.sum() for image in actual) == expected_ignored_count > 0


def test_detection_limit_grows_with_the_object_count():
    boxes, image_id = [[6 * index, 0, 6 * index + 5, 5] for index in range(150)], 2**40
    detections = [make_detection(box, image_id=image_id) for box in boxes]
    actual = compute_coco_metrics([make_record(boxes, image_id)], CLASSES, detections)
    assert (actual["AP"], actual["AR100"], actual["max_detections"]) == (pytest.approx(1), 1, 150)
    assert (actual["APl"], actual["per_class"]["dog"]) == (None, None)


def test_images_without_objects_are_scored():
    records = [make_record([BOX_A]), make_record([], image_id=0)]
    detections = [make_detection(BOX_A, 0.5), make_detection(BOX_A, 0.9, image_id=0)]
    actual = compute_coco_metrics(records, CLASSES, detections)
    assert (actual["AP"], actual["images"]) == (pytest.approx(0.5), 2)


def test_ap_is_zero_without_detections_and_undefined_without_objects():
    assert compute_coco_metrics([make_record([BOX_A])], CLASSES, [])["AP"] == 0
    assert compute_coco_metrics([make_record([])], CLASSES, [make_detection(BOX_A)])["AP"] is None


def test_classes_with_the_same_name_have_separate_aps():
    classes, records = Classes((0, 17), ("dog", "dog")), [make_record([BOX_A, BOX_B], labels=[0, 1])]
    actual = compute_coco_metrics(records, classes, [make_detection(BOX_A)])["per_class"]
    assert actual == pytest.approx({"dog": 1, "dog (17)": 0})
    assert [get_class_ap(actual, classes, label) for label in (0, 1)] == pytest.approx([1, 0])


@pytest.mark.parametrize(
    ("flags", "extra_boxes", "expected_ap"),
    [
        ({"difficult": [1]}, [], 1),
        ({"difficult": [1]}, [BOX_B], 1),
        ({"difficult": [1]}, [[30, 30, 35, 35]], 0.5),
        ({"crowd": [1]}, [[30, 30, 35, 35], BOX_B], 1),
    ],
)
def test_detections_of_difficult_objects_and_crowds_are_ignored(flags, extra_boxes, expected_ap):
    records = [make_record([BOX_A, BOX_B], **flags)]
    detections = [*map(make_detection, extra_boxes), make_detection(BOX_A, 0.5)]
    assert compute_coco_metrics(records, CLASSES, detections)["AP"] == pytest.approx(expected_ap)
    expected_ignored_count = len(extra_boxes) if expected_ap == 1 else 0
    assert match_detections(records, CLASSES, detections)[0].is_ignored.sum() == expected_ignored_count
