"""The generated dataset."""

import numpy as np
import pytest

from common.data.shapes import Shapes


def test_streams_have_no_record_in_common():
    train_boxes, val_boxes = (
        {record.boxes.tobytes() for record in split} for split in (Shapes(0, 300), Shapes(1, 100))
    )
    assert train_boxes.isdisjoint(val_boxes)


def test_images_have_one_to_five_objects():
    assert {len(record.boxes) for record in Shapes(0, 300)} == {1, 2, 3, 4, 5}


def test_each_class_fills_its_own_fraction_of_the_box():
    for record in (record for record in Shapes(0, 300) if len(record.boxes) == 1):
        actual = (record.picture().max(-1) > 135).sum() / record.areas[0]
        assert actual == pytest.approx([np.pi / 4, 1, 0.5][record.labels[0]], abs=0.12)
