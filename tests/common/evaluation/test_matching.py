import pytest
from evaluation_data import BOX_A, BOX_B, BOX_C, CLASSES, make_detection, make_record

from common.evaluation.matching import find_best_threshold, match_detections


def test_best_threshold_separates_true_from_false_positives():
    detections = list(map(make_detection, [BOX_A, BOX_B, BOX_A, BOX_C], [0.9, 0.6, 0.4, 0.2]))
    assert find_best_threshold([make_record([BOX_A, BOX_B])], CLASSES, detections) == pytest.approx(0.5)


@pytest.mark.parametrize("detections", [[], [make_detection(BOX_B)]])
def test_best_threshold_is_none_without_a_true_positive(detections):
    assert find_best_threshold([make_record([BOX_A])], CLASSES, detections) is None


@pytest.mark.parametrize(("is_class_agnostic", "expected"), [(False, [-1]), (True, [1])])
def test_detection_of_the_wrong_class_matches_only_if_class_agnostic(is_class_agnostic, expected):
    records = [make_record([BOX_A, BOX_B], labels=[0, 1])]
    [actual] = match_detections(records, CLASSES, [make_detection(BOX_B)], is_class_agnostic=is_class_agnostic)
    assert actual.object_indices.tolist() == expected
