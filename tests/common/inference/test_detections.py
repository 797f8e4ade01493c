"""The display of `Detections`."""

import numpy as np
import tiny

from common.data.shapes import Shapes


def test_detections_display_as_text_and_as_an_image():
    detections = tiny.get_package("pix2seq").load(tiny.STORED / "pix2seq")(Shapes(1, 1)[0].picture(), 0)
    assert detections._repr_jpeg_().startswith(b"\xff\xd8") and detections.names[0] in repr(detections)
    assert not np.array_equal(detections.draw(), detections.filter_by_score(1).draw())
