"""Small detectors with random weights, images for them, and comparisons of their detections."""

import numpy as np
import tiny
from PIL import Image

from common.detector import Detector
from common.images.preprocessing import load_resized_image

VARIANTS = {
    "detr": (
        "detr",
        {"model__backbone__norm": "frozen", "model__backbone__blocks": (1, 2), "model__backbone__dilated": True},
    ),
    "detr-group-norm": ("detr", {"model__backbone__blocks": (1, 1)}),
    "pix2seq": ("pix2seq", {"model__backbone__norm": "batch", "eos_offset": 9.0}),
    "pix2seq-detr-encoder": (
        "pix2seq",
        {"model__encoder_kind": "detr", "preprocessing__resize": "short_side", "eos_offset": 9.0},
    ),
}
"""Each variant's detector and config overrides. Together they cover the norms, encoders and resize rules."""


def make_detector(name, classes=tiny.CLASSES, **overrides):
    """Returns a "detr" or "pix2seq" detector with these config `overrides`, and a non-default threshold and seed."""
    spec = tiny.make_task(name, classes, **{"image_size": 64, "model__backbone__blocks": (1, 2)} | overrides).spec
    return Detector(tiny.get_method(name), spec, tiny.make_random_variables(spec), threshold=0.125, seed=7)


def make_variant_detector(variant, classes=tiny.CLASSES, **options):
    """Returns the detector of a key of `VARIANTS`. `options` are keyword arguments of `Detector`."""
    name, overrides = VARIANTS[variant]
    spec = tiny.make_task(name, classes, image_size=48, **overrides).spec
    return Detector(tiny.get_method(name), spec, tiny.make_random_variables(spec), **options)


def make_image(height, width):
    """Returns a PIL image of low-frequency noise, which resizing preserves."""
    low_resolution = np.random.default_rng(height * width).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(low_resolution).resize((width, height), Image.Resampling.BICUBIC)


def make_pixels(height, width):
    """Returns an RGB array of white noise."""
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


def resize_for_detector(detector, image):
    """Returns the pixels of the PIL `image` at the detector's input size, without padding."""
    preprocessing = detector.spec.preprocessing
    return load_resized_image(preprocessing, image, preprocessing.compute_resized_size(image.size[::-1]))


def assert_detections_close(actual, expected):
    """Compares two non-empty `Detections` in order."""
    assert len(expected) > 0 and actual.names == expected.names
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)


def assert_same_detections(expected, boxes, scores, labels):
    """Compares one row of an export's outputs with `Detections`. Near-equal scores may swap, so order is ignored."""
    is_object = scores >= 0
    assert len(expected) == is_object.sum() > 1
    assert (np.diff(scores) <= 0).all()
    actual_rows = np.column_stack([boxes, scores, labels])[is_object]
    normalized_boxes = expected.boxes / np.tile(expected.image_source.size, 2)
    expected_rows = np.column_stack([normalized_boxes, expected.scores, expected.class_indices])
    errors = np.abs(expected_rows[:, None] - actual_rows).max(-1)
    assert max(errors.min(0).max(), errors.min(1).max()) < 1e-5
