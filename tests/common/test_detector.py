"""The inputs, outputs and accessors of `Detector`, with random weights."""

import io

import jax
import numpy as np
import pytest
import tiny
from PIL import Image, ImageSequence
from random_models import assert_detections_close, make_pixels, make_variant_detector

from common.boxes import to_corners
from common.errors import UserError
from common.spec import Classes
from detr_jax.model import Detr


def test_call_accepts_paths_pil_images_and_arrays(tmp_path):
    detector, pixels = make_variant_detector("detr"), make_pixels(40, 50)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "rotated.png", exif=exif)
    expected = detector(pixels, 0)
    for source in (
        tmp_path / "a.png",
        str(tmp_path / "rotated.png"),
        Image.fromarray(pixels).convert("RGBA"),
        jax.numpy.asarray(pixels),
    ):
        assert_detections_close(detector(source, 0), expected)
    assert_detections_close(detector(pixels[None], 0)[0], expected)
    assert detector([]) == [] and len(detector(pixels, 1)) == 0 and detector(pixels, 1).to_coco(1, "a") == []
    with pytest.raises(UserError, match=r"missing\.jpg"):
        detector([pixels, tmp_path / "missing.jpg"])
    with pytest.raises(UserError, match="from 0 to 1"):
        detector(pixels, 50)


def test_call_copies_sources_that_the_caller_reuses(tmp_path):
    detector = make_variant_detector("detr", batch_size=1)
    frames = [np.roll(make_pixels(40, 50), 9 * index, 1) for index in range(3)]
    expected_by_frame, images = detector(frames, 0), list(map(Image.fromarray, frames))
    images[0].save(tmp_path / "a.tif", save_all=True, append_images=images[1:])

    def refill_buffer():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    for sources in (refill_buffer(), ImageSequence.Iterator(Image.open(tmp_path / "a.tif"))):
        for actual, expected in zip(detector(sources, 0), expected_by_frame, strict=True):
            assert_detections_close(actual, expected)
            assert actual.draw() == expected.draw()
    images[0].save(buffer := io.BytesIO(), "PNG")
    with (tmp_path / "a.tif").open("rb") as file:
        for actual in (detector(buffer, 0), *detector([file] * 2, 0), *detector([Image.open(buffer)] * 8, 0)):
            assert_detections_close(actual, expected_by_frame[0])


def test_call_infers_one_range_for_all_float_images():
    detector, bright = make_variant_detector("detr", batch_size=1), make_pixels(40, 50)
    dark = bright // 128
    assert_detections_close(detector([bright.astype(float), dark.astype(float)], 0)[1], detector(dark, 0))
    overshooting = np.where(bright == 255, 1.1, bright / 255)
    assert_detections_close(detector([dark / 255, overshooting], 0)[1], detector(bright, 0))
    with pytest.raises(UserError, match=r"index 1.*ambiguous"):
        detector([bright.astype(float), bright / 255])


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_save_preserves_class_ids_and_names(name, tmp_path):
    detector = make_variant_detector(name, Classes((900, 0, 2**40), ("猫", "<b>", "a b")), threshold=0.0)
    detector.save(tmp_path)
    loaded = tiny.get_package(name).load(tmp_path)
    assert (loaded.spec, loaded.threshold) == (detector.spec, 0.0)
    actual = loaded(make_pixels(40, 50))
    assert_detections_close(actual, detector(make_pixels(40, 50)))
    assert set(zip(actual.labels.tolist(), actual.names, strict=True)) <= {(900, "猫"), (0, "<b>"), (2**40, "a b")}


def test_flax_module_reproduces_detr_detections(tmp_path):
    make_variant_detector("detr").save(tmp_path / "model")
    Image.fromarray(make_pixels(40, 50)).save(path := tmp_path / "a.png")
    detector = tiny.get_package("detr").load(tmp_path / "model")

    images, sizes = detector.preprocess_image(path)
    predictions = jax.jit(detector.module.apply)(detector.flax_variables, images, sizes)

    assert detector.module == Detr(detector.spec.architecture) and "params/decoder/queries" in detector.variables
    assert images.shape == (1, 64, 64, 3) and sizes.tolist() == [[48, 60]]
    scores = jax.nn.softmax(predictions.logits[-1, 0])[:, :-1].max(-1)
    boxes = to_corners(predictions.boxes[-1, 0]).clip(0, 1) * np.array([50, 40, 50, 40])
    expected, order = detector(path, 0), np.argsort(-scores)
    np.testing.assert_allclose(scores[order], expected.scores, atol=1e-5)
    np.testing.assert_allclose(boxes[order], expected.boxes, atol=0.02)


def test_flax_accessors_reproduce_pix2seq_detections():
    detector, pixels = make_variant_detector("pix2seq"), make_pixels(40, 50)

    @jax.jit
    def predict_scores(variables, images, sizes):
        key = jax.random.key(0)
        return detector.method.predict(detector.spec, detector.module, variables, images, sizes, key, False).scores

    actual = predict_scores(detector.flax_variables, *detector.preprocess_image(pixels))[0]
    expected = detector(pixels, 0).scores  # Without the empty boxes.
    assert len(expected) > 0 and np.abs(expected[:, None] - actual).min(1).max() < 1e-5
