"""Annotations whose image size differs from the actual size."""

import numpy as np
import pytest
from data_writers import (
    get_contents,
    load_dataset,
    write_image,
    write_voc,
)
from PIL import Image

from common.data.validation.sizes import orient_boxes
from common.errors import UserError
from common.images.decoding import ImageHeader, read_image

WIDE, TALL, SMALL = (0, 50, 5, 78, 25), (0, 5, 50, 25, 78), (0, 5, 10, 25, 30)


@pytest.mark.parametrize(
    ("annotated_size", "stored_size", "orientation", "boxes", "expected"),
    [
        ((80, 60), (60, 80), 6, [WIDE], [WIDE]),  # Labeled upright.
        ((60, 80), (60, 80), 6, [WIDE], [WIDE]),  # Labeled upright, with the size from the header.
        ((60, 80), (60, 80), 6, [TALL], [(0, 2, 5, 30, 25)]),  # Labeled as stored.
        ((60, 80), (60, 80), 6, [TALL, SMALL], [(0, 2, 5, 30, 25), (0, 50, 5, 70, 25)]),
        ((60, 80), (60, 80), 6, [SMALL], None),
        ((60, 80), (80, 60), None, [WIDE, SMALL], [WIDE, SMALL]),  # Width and height swapped.
        ((60, 80), (80, 60), None, [TALL], None),  # Rotated after labeling.
        ((160, 120), (80, 60), None, [(0, 100, 10, 156, 50)], [WIDE]),
        ((40, 30), (80, 60), None, [(0, 25, 2.5, 39, 12.5)], [WIDE]),
        ((40, 30), (80, 60), None, [WIDE], [WIDE]),  # The boxes were scaled, and the size was not.
        ((800, 600), (80, 60), None, [WIDE] * 12, None),
        ((100, 100), (80, 60), None, [SMALL], None),  # Cropped or stretched.
    ],
)
def test_size_mismatch_is_repaired_only_if_unambiguous(
    tmp_path, annotated_size, stored_size, orientation, boxes, expected
):
    for index, box in enumerate(boxes):
        write_image(tmp_path / f"{index}.jpg", stored_size, orientation)
        write_voc(tmp_path / f"{index}.xml", [box], size=annotated_size)
    if expected is None:
        width, height = annotated_size
        with pytest.raises(UserError, match=rf"0\.jpg.*labeled as {width}x{height}, but the image is 80x60"):
            load_dataset(tmp_path)
    else:
        assert get_contents(tmp_path) == {"all": [[box] for box in expected]}
        assert {(record.width, record.height) for record in load_dataset(tmp_path).splits["all"]} == {(80, 60)}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_oriented_boxes_match_oriented_pixels(tmp_path, orientation):
    image, exif = Image.new("L", (60, 80)), Image.Exif()
    image.paste(255, SMALL[1:])
    exif[0x0112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    upright = read_image(tmp_path / "a.png")
    [box] = orient_boxes(np.array([SMALL[1:]], float), ImageHeader(upright.height, upright.width, orientation))
    assert tuple(box) == upright.getbbox()
