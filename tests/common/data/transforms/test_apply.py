"""The effect of augmentation parameters on pixels and boxes."""

import dataclasses

import numpy as np

from common.config.augmentation import AugmentationConfig
from common.data.shapes import Shapes
from common.data.transforms.apply import apply_transform, transform_boxes
from common.data.transforms.sampling import sample_transform
from common.spec import Preprocessing

RECORD = Shapes(0, 1)[0]
PREPROCESSING = Preprocessing(size=64)


def make_transform(**options):
    return sample_transform((64, 64), AugmentationConfig(**options), PREPROCESSING, np.random.default_rng(0))


def test_default_augmentation_leaves_pixels_unchanged():
    np.testing.assert_array_equal(apply_transform(RECORD, make_transform(), PREPROCESSING), RECORD.picture())


def test_color_jitter_changes_most_pixels():
    assert (apply_transform(RECORD, make_transform(colour=0.5), PREPROCESSING) != RECORD.picture()).mean() > 0.5


def test_transform_boxes_drops_crowds_and_boxes_without_visible_area():
    boxes = np.array([[0, 0, 9, 9], [5, 5, 5, 9], [60, 60, 80, 80], [70, 70, 80, 80]], np.float32)
    record = dataclasses.replace(RECORD, boxes=boxes, labels=np.arange(4), crowd=np.arange(4) == 0)
    actual_boxes, actual_labels = transform_boxes(record, make_transform())
    assert actual_labels.tolist() == [2]
    assert (actual_boxes * 64).tolist() == [[60, 60, 64, 64]]
