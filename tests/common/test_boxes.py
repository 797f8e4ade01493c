"""Properties of the box geometry, on seeded random boxes."""

import jax.numpy as jnp
import numpy as np
import pytest
from pycocotools import mask

from common.boxes import compute_area, compute_giou, swap_xy, to_centred, to_corners


def make_boxes(seed, count=64):
    """Returns float32 corner boxes with sides of 1 to 50, of which many pairs overlap and many do not."""
    rng = np.random.default_rng(seed)
    top_left, size = rng.uniform(-25, 25, (count, 2)), rng.uniform(1, 50, (count, 2))
    return np.concatenate([top_left, top_left + size], axis=1).astype(np.float32)


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_format_conversions_are_inverses_and_preserve_the_array_type(to_array):
    boxes = to_array(make_boxes(0).reshape(4, 16, 4))
    for actual in (to_corners(to_centred(boxes)), swap_xy(swap_xy(boxes))):
        assert type(actual) is type(boxes) and actual.dtype == boxes.dtype
        np.testing.assert_allclose(actual, boxes, atol=1e-5)


def test_format_conversions_use_the_documented_coordinate_order():
    box = np.array([1.0, 2, 5, 10])
    assert to_centred(box).tolist() == [3, 6, 4, 8]
    assert swap_xy(box).tolist() == [2, 1, 10, 5]


def test_area_is_width_times_height_and_zero_for_inverted_boxes():
    boxes = make_boxes(1)
    np.testing.assert_allclose(compute_area(boxes), to_centred(boxes)[:, 2:].prod(axis=1), rtol=1e-6)
    for inverted_order in ([2, 1, 0, 3], [0, 3, 2, 1], [2, 3, 0, 1]):
        assert not compute_area(boxes[:, inverted_order]).any()


def test_giou_is_symmetric_and_between_minus_one_and_the_iou():
    first, second = make_boxes(2), make_boxes(3)
    actual = np.asarray(compute_giou(first[:, None], second))
    xywh_boxes = [np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]) for boxes in (first, second)]
    iou = mask.iou(*xywh_boxes, [0] * len(second))
    assert 0.1 < (iou > 0).mean() < 0.9
    assert (actual > -1).all() and (actual <= iou + 1e-6).all()
    np.testing.assert_allclose(compute_giou(second, first[:, None]), actual, atol=1e-6)


def test_giou_is_invariant_to_scaling_translation_and_transposition():
    first, second = make_boxes(4), make_boxes(5)
    for transform in (lambda boxes: boxes / 1000, lambda boxes: boxes + 7, swap_xy):
        actual = compute_giou(transform(first), transform(second))
        np.testing.assert_allclose(actual, compute_giou(first, second), atol=1e-5)


@pytest.mark.parametrize("scale", [1, 0.5, 0.1])
def test_giou_of_nested_boxes_is_their_area_ratio(scale):
    outer = make_boxes(6)
    inner = to_corners(to_centred(outer) * np.float32([1, 1, scale, scale]))
    np.testing.assert_allclose(compute_giou(outer, inner), scale**2, atol=1e-5)


@pytest.mark.parametrize(
    ("first", "second", "expected"), [([0, 0, 1, 1], [2, 0, 3, 1], -1 / 3), ([1, 1, 1, 1], [1, 1, 1, 1], 0)]
)
def test_giou_of_disjoint_and_empty_boxes_matches_the_definition(first, second, expected):
    assert compute_giou(np.float32(first), np.float32(second)) == pytest.approx(expected)
