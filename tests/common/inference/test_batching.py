"""Batch sizes, and the independence of an image's detections from its batch."""

import numpy as np
import pytest
import tiny
from PIL import Image
from random_models import VARIANTS, assert_detections_close, make_pixels, make_variant_detector

from common.errors import UserError
from common.inference.batching import choose_batch_size, stream_detections
from common.inference.predictor import Predictor
from common.spec import Preprocessing


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.long
def test_detections_do_not_depend_on_neighbors_or_padding(variant, monkeypatch):
    images = [make_pixels(*size) for size in ((1, 1), (128, 640), (30, 2000), (45, 61), (83, 50))]
    unbatched = make_variant_detector(variant, batch_size=1)(images, 0)
    detector = make_variant_detector(variant, batch_size=8)  # The batch has three padding examples.
    if detector.spec.preprocessing.resize == "short_side":
        monkeypatch.setattr(Preprocessing, "compute_padded_shape", lambda self, sizes: (101, 130))
    for pixels, actual, expected in zip(images, detector(images, 0), unbatched, strict=True):
        assert_detections_close(actual, expected)
        assert (actual.boxes >= 0).all() and (actual.boxes[:, 2:] <= pixels.shape[1::-1]).all()
        assert (np.diff(actual.scores) <= 0).all()


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_decoding_error_does_not_affect_other_images(name, tmp_path):
    detector, paths = make_variant_detector(name, batch_size=2), [tmp_path / f"{index}.png" for index in range(9)]
    for index, path in enumerate(paths):
        Image.fromarray(np.roll(make_pixels(40, 50), 5 * index, 1)).save(path)
    expected = detector(paths, 0)
    paths[2].write_bytes(paths[2].read_bytes()[:2000])  # The header is still valid.
    actual = dict(stream_detections(detector.predictor, paths))
    assert isinstance(actual.pop(2), UserError) and len(actual) == 8
    for index, detections in actual.items():
        assert_detections_close(detections, expected[index])


@pytest.mark.parametrize(
    ("name", "requested", "padded_shape", "image_count", "expected"),
    [
        ("detr", None, (64, 64), 5, 8),
        ("detr", None, (64, 64), 1000, 32),
        ("detr", None, (800, 1344), 1000, 1),
        ("detr", 3, (800, 1344), 1000, 3),
        ("detr", 100, (64, 64), 3, 4),
        ("pix2seq", None, (640, 640), 1000, 4),
    ],
)
def test_batch_size_depends_on_shape_count_and_request(name, requested, padded_shape, image_count, expected):
    predictor = Predictor(tiny.get_method(name), tiny.make_task(name).spec, batch_size=requested)
    assert choose_batch_size(predictor, padded_shape, image_count) == expected


@pytest.mark.parametrize("size", [(1, 10_000), (100_000, 2)])
def test_thin_image_gets_the_padded_shape_of_any_wide_image(size):
    resized_size = Preprocessing().compute_resized_size(size)
    assert max(resized_size) == 1333
    assert sorted(Preprocessing().compute_padded_shape([resized_size])) == [800, 1344]
