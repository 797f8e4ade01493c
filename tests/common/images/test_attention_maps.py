import numpy as np
import pytest
import random_models as models
import tiny
from PIL import Image

from common.cli.main import main
from common.images.attention_maps import resample_attention_map


@pytest.mark.parametrize(("name", "tokens_per_object"), [("detr", 1), ("pix2seq", 5)])
def test_attention_maps_are_available_from_python_and_the_command_line(name, tokens_per_object, tmp_path):
    detector = models.make_detector(name, **({"eos_offset": 9.0} if name == "pix2seq" else {}))
    image = models.make_image(90, 150)
    actual = detector(image, 0, attention=True)
    np.testing.assert_allclose(actual.boxes, detector(image, 0).boxes, atol=1e-3)
    assert actual.attention.shape[:2] == (len(actual), tokens_per_object)
    np.testing.assert_allclose(actual.attention.sum((2, 3)), 1, atol=1e-4)
    assert actual.attention_box[2:] == pytest.approx((150, 90) if name == "detr" else (150, 150), rel=0.06)

    detector.save(tmp_path / "model")
    image.save(tmp_path / "a.png")
    flags = [f"--weights={tmp_path / 'model'}", f"--input={tmp_path / 'a.png'}", f"--output={tmp_path / 'out'}"]
    assert main(name, ["--mode=predict", "--attention", "--threshold=0", *flags]) == 0
    assert Image.open(tmp_path / "out/attention/a.png").width > 800


def test_resampled_map_is_aligned_with_the_image():
    attention_map = np.zeros((10, 10))
    attention_map[2, 7] = 1
    heatmap = resample_attention_map(attention_map, (0, 0, 200, 200), (200, 100))
    centroid = (np.indices(heatmap.shape) * heatmap).sum((1, 2)) / heatmap.sum() + 0.5
    assert centroid == pytest.approx([50, 150], abs=0.1)


def test_pretrained_detr_attention_peaks_near_each_box(reference):
    path = reference / "coco100/images/000000021167.jpg"
    detections = tiny.get_package("detr").load("facebook/detr-resnet-50", image_size=320)(path, 0.9, attention=True)
    assert len(detections) >= 2
    for box, attention_map in zip(detections.boxes, detections.attention[:, 0], strict=True):
        heatmap = resample_attention_map(attention_map, detections.attention_box, Image.open(path).size)
        peak = np.unravel_index(heatmap.argmax(), heatmap.shape)[::-1]
        assert (box[:2] - 50 < peak).all() and (peak < box[2:] + 50).all()
