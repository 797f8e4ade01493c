"""Starting from a saved detector preserves its parameters when the classes and the capacity change."""

import numpy as np
import pytest
import tiny
from random_models import VARIANTS, make_pixels, make_variant_detector

from common.detector import Detector
from common.model_factory import initialize_variables
from common.spec import Classes
from common.weights.sources import read_weights


def warm_start_detector(name, model_directory, classes, max_objects, **overrides):
    """Returns a source detector, and the spec and variables of a model that starts from it."""
    source = make_variant_detector(name)
    source.save(model_directory)
    pretrained = read_weights(model_directory, lambda directory: None)
    spec = tiny.make_task(name, classes, max_objects, pretrained, **VARIANTS[name][1] | overrides).spec
    return source, spec, source.method.warm_start(spec, initialize_variables(source.method, spec, 0), pretrained)


@pytest.mark.parametrize(("requested_count", "max_objects", "query_count"), [(6, 5, 6), (36, 5, 36), (12, 150, 188)])
def test_detr_preserves_rows_when_queries_and_classes_change(tmp_path, requested_count, max_objects, query_count):
    classes = Classes((1, 2), ("cat", "Triangle"))
    source, spec, variables = warm_start_detector(
        "detr", tmp_path, classes, max_objects, model__queries=requested_count
    )
    actual, expected = variables["params/decoder/queries"], source.variables["params/decoder/queries"]
    np.testing.assert_array_equal(actual[:12], expected[:query_count])
    assert len(np.unique(actual, axis=0)) == query_count
    actual, expected = variables["params/class_head/kernel"], source.variables["params/class_head/kernel"]
    np.testing.assert_array_equal(actual[:, 1:], expected[:, 2:])
    assert np.isfinite(Detector(source.method, spec, variables)(make_pixels(40, 50), 0).scores).sum() == query_count


def test_pix2seq_preserves_rows_when_length_and_classes_grow(tmp_path):
    classes = Classes(tuple(range(1000)), ("square", *map(str, range(999))))
    source, spec, variables = warm_start_detector("pix2seq", tmp_path, classes, 150)
    actual, expected = variables["params/decoder/embedding"], source.variables["params/decoder/embedding"]
    np.testing.assert_array_equal(actual[[0, 10, 30, 100]], expected[[0, 10, 30, 101]])
    np.testing.assert_array_equal(actual[1100:], expected[103:])
    actual, expected = variables["params/decoder/positions"], source.variables["params/decoder/positions"]
    np.testing.assert_array_equal(actual[:35], expected[:35])
    assert spec.architecture.max_objects == 151 and len(actual) == 755
