"""The mapping of a model's detections to a dataset's classes."""

import pytest
from random_models import make_variant_detector

from common.data.shapes import Shapes
from common.errors import UserError
from common.inference.evaluate import detect_records
from common.spec import Classes


def test_detect_records_joins_classes_by_name():
    detector, records = make_variant_detector("detr"), Shapes(1, 3)
    original = detect_records(detector.predictor, records, detector.classes)
    expected = [{3: 1, 17: 2, 900: 0}[entry["category_id"]] for entry in original]
    actual = detect_records(detector.predictor, records, Classes((0, 1, 2), ("Triangle", "disc", "square")))
    assert expected and [entry["category_id"] for entry in actual] == expected
    with pytest.raises(UserError, match="share no class name"):
        detect_records(detector.predictor, records, Classes((1,), ("cat",)))
