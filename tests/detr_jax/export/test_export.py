"""DETR's exports, run in transformers and in onnxruntime."""

import dataclasses
import importlib.util
import logging

import numpy as np
import pytest
import random_models

import detr_jax
from common.detector import Detector
from common.errors import UserError
from common.spec import Backbone, Classes

CLASSES = Classes((3, "b", 900), ("圆盘", "N/A", "triangle"))
EXPORTABLE = {"model__backbone__norm": "frozen", "model__decoder__layers": 2, "preprocessing__mean": (0.4, 0.5, 0.6)}
DC5 = EXPORTABLE | {"model__backbone__dilated": True}
FORMATS = ["transformers", "onnx"]


def make_detector(*, has_unused_rows=False, **overrides):
    """With `has_unused_rows`, a row of the class head belongs to no class, as in the published weights."""
    detector = random_models.make_detector("detr", CLASSES, **overrides)
    if not has_unused_rows:
        return detector
    spec = dataclasses.replace(detector.spec, classes=Classes((7, 9), ("cat", "dog")), class_rows=(0, 2))
    return Detector(detector.method, spec, detector.variables)


@pytest.mark.parametrize("has_unused_rows", [False, True])
def test_transformers_export_round_trips(has_unused_rows, tmp_path):
    expected = make_detector(has_unused_rows=has_unused_rows, **EXPORTABLE)
    expected.export(tmp_path, "transformers")
    actual = detr_jax.load(tmp_path)
    assert actual.classes == expected.classes
    assert actual.spec.class_rows == expected.spec.class_rows
    assert actual.threshold == expected.threshold
    assert actual.spec.preprocessing.max_size == expected.spec.preprocessing.max_size
    np.testing.assert_equal(actual.variables, expected.variables)


@pytest.mark.parametrize("format", FORMATS)
def test_export_rejects_group_norm(format, tmp_path):
    with pytest.raises(UserError, match=r"group norm.*--format jax"):
        make_detector().export(tmp_path / "export", format)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_export_rejects_custom_backbone(format, tmp_path):
    class CustomBackbone(Backbone):
        pass

    detector = make_detector(**EXPORTABLE)
    architecture = dataclasses.replace(detector.spec.architecture, backbone=CustomBackbone())
    detector.spec = dataclasses.replace(detector.spec, architecture=architecture)
    with pytest.raises(UserError, match=r"backbone of type CustomBackbone.*--format jax"):
        detector.export(tmp_path, format)


@pytest.mark.parametrize("format", FORMATS)
def test_export_rejects_added_parameter(format, tmp_path):
    detector = make_detector(**EXPORTABLE)
    detector.set_variables(detector.variables | {"params/logit_scale": np.ones((), np.float32)})
    with pytest.raises(UserError, match=r"params/logit_scale.*--format jax"):
        detector.export(tmp_path, format)


def test_transformers_export_rejects_dilated_nonstandard_resnet(tmp_path):
    with pytest.raises(UserError, match="can dilate only ResNet-50"):
        make_detector(**DC5).export(tmp_path, "transformers")


def test_onnx_export_names_missing_extra(tmp_path, monkeypatch):
    detector = make_detector(**EXPORTABLE)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else name)
    with pytest.raises(UserError, match=r"needs torch\. Install the `onnx` extra"):
        detector.export(tmp_path, "onnx")


def assert_transformers_export_matches(detector, directory):
    import torch
    from transformers import AutoModelForObjectDetection, DetrImageProcessorPil

    detector.export(directory, "transformers")
    model, loading_info = AutoModelForObjectDetection.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    processor, image = DetrImageProcessorPil.from_pretrained(directory), random_models.make_image(90, 120)
    with torch.no_grad():
        [result] = processor.post_process_object_detection(model(**processor(image, return_tensors="pt")), 0)
    order = result["scores"].argsort(descending=True)
    boxes, scores, labels = (result[key][order].numpy() for key in ("boxes", "scores", "labels"))
    random_models.assert_same_detections(detector(image, 0), boxes.clip(0, 1), scores, labels)
    assert [model.config.id2label[row] for row in range(len(CLASSES))] == list(CLASSES.names)


@pytest.mark.peer
def test_transformers_export_matches_detector(tmp_path):
    assert_transformers_export_matches(make_detector(**EXPORTABLE), tmp_path)


@pytest.mark.peer
def test_transformers_export_matches_detector_with_dilated_resnet_50(tmp_path):
    detector = make_detector(**DC5, model__backbone__blocks=(3, 4, 6, 3), model__backbone__width=64)
    # Without smaller residual scales, the activations of 16 random blocks saturate the attention's softmax.
    scales = {name: value / 4 for name, value in detector.variables.items() if name.endswith("conv3/scale")}
    detector.set_variables(detector.variables | scales)
    assert_transformers_export_matches(detector, tmp_path)
    assert detr_jax.load(tmp_path).spec.architecture.backbone.dilated


@pytest.mark.peer
@pytest.mark.parametrize("is_dilated", [False, True])
@pytest.mark.long
def test_onnx_export_matches_detector_at_any_batch_size_and_shape(is_dilated, tmp_path, monkeypatch):
    import onnxruntime

    monkeypatch.setattr(logging, "disable", lambda *arguments: pytest.fail("The export muted its host's loggers."))

    detector = make_detector(has_unused_rows=is_dilated, **(DC5 if is_dilated else EXPORTABLE))
    detector.export(tmp_path, "onnx")
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    landscape, portrait, panorama = (random_models.make_image(*size) for size in ((90, 120), (131, 83), (20, 400)))
    for images in ([landscape, landscape.rotate(180), landscape.rotate(10)], [portrait], [panorama]):
        pixels = np.stack([random_models.resize_for_detector(detector, image) for image in images])
        outputs = session.run(None, {"pixels": pixels})
        for detections, boxes, scores, labels in zip(detector(images, 0), *outputs, strict=True):
            random_models.assert_same_detections(detections, boxes, scores, labels)
    assert detr_jax.load(tmp_path).spec == detector.spec
