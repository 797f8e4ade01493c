"""DETR against the official code's outputs, and the published weights against transformers' detections."""

import json

import jax
import numpy as np
import pytest
import tiny

import detr_jax
from common.nn.positions import compute_detr_encoding
from common.spec import Classes, Preprocessing
from detr_jax.loss import compute_layer_losses, compute_loss, compute_normalizers
from detr_jax.matcher import match, matching_cost
from detr_jax.model import Predictions
from detr_jax.postprocess import select_best_classes


@pytest.mark.parametrize("key_prefix", ["", "overflow_", "empty_"])
def test_matching_losses_and_gradients_match_official(reference, key_prefix):
    arrays = np.load(reference / "detr_official/criterion.npz")
    expected = {key.removeprefix(key_prefix): arrays[key] for key in arrays if key.startswith(key_prefix)}
    task = tiny.make_task("detr", Classes(tuple(range(5)), tuple("abcde")), model__queries=12)
    counts = expected["target_count"]
    targets = {
        "boxes": expected["target_boxes"],
        "labels": expected["target_labels"],
        "count": counts,
        "example_mask": np.ones(len(counts), np.float32),
    }
    normalizers = compute_normalizers(task, targets)

    def compute_total_loss(predictions):
        return sum(compute_loss(task, predictions, targets, normalizers).values())

    @jax.jit
    def compute_stages(predictions):
        cost = matching_cost(predictions, targets["boxes"], targets["labels"], {"classes": 1, "l1": 5, "giou": 2})
        matched_queries = match(cost, counts)
        losses = compute_layer_losses(predictions, targets, matched_queries, 0.1)
        return cost, matched_queries, losses, *jax.value_and_grad(compute_total_loss)(predictions)

    cost, matched_queries, losses, total, gradients = compute_stages(Predictions(expected["logits"], expected["boxes"]))
    object_mask = np.arange(cost.shape[-1]) < counts[:, None, None]
    np.testing.assert_allclose(cost * object_mask, expected["cost"], atol=1e-5)
    np.testing.assert_array_equal(matched_queries, expected["matched_query"])
    np.testing.assert_allclose(losses["classes"] / normalizers["classes"], expected["loss_ce"], atol=1e-5)
    np.testing.assert_allclose(losses["l1"] / normalizers["boxes"], expected["loss_bbox"], atol=1e-5)
    np.testing.assert_allclose(losses["giou"] / normalizers["boxes"], expected["loss_giou"], atol=1e-5)
    np.testing.assert_allclose(total, expected["total"], atol=1e-5)
    np.testing.assert_allclose(gradients.logits, expected["grad_logits"], atol=1e-6)
    np.testing.assert_allclose(gradients.boxes, expected["grad_boxes"], atol=1e-5)


def test_postprocessing_matches_official(reference):
    expected = np.load(reference / "detr_official/criterion.npz")
    actual = select_best_classes(Predictions(expected["logits"], expected["boxes"]), tuple(range(5)))
    box_scales = np.tile(expected["post_image_hw"][:, None, ::-1], 2)
    np.testing.assert_array_equal(actual.labels, expected["post_labels"])
    np.testing.assert_allclose(actual.scores, expected["post_scores"], atol=1e-6)
    np.testing.assert_allclose(actual.boxes * box_scales, expected["post_boxes"], atol=1e-3)


@pytest.mark.parametrize("key_suffix", ["", "_dc5"])
def test_position_encoding_matches_official(reference, key_suffix):
    expected = np.load(reference / "detr_official/position.npz")
    actual = compute_detr_encoding(~expected[f"feature_mask{key_suffix}"], 256)
    np.testing.assert_allclose(actual, expected[f"position{key_suffix}"], atol=1e-5)


def test_resized_sizes_match_official(reference):
    rows = np.loadtxt(reference / "detr_official/resize.tsv", int, skiprows=1).tolist()
    assert len(rows) == 35
    for width, height, expected_width, expected_height in rows:
        assert Preprocessing().compute_resized_size((height, width)) == (expected_height, expected_width)


def test_published_weights_reproduce_published_detections(reference):
    """Uses landscape images of several sizes, so that the batch is padded. docs/results.md reports all 100 images."""
    directory = reference / "coco100"
    images_by_size = {
        (image["height"], image["width"]): image
        for image in json.loads((directory / "annotations.json").read_text())["images"]
        if 1.37 < image["width"] / image["height"] < 1.52
    }
    images = list(images_by_size.values())[:4]
    published_detections = json.loads((directory / "detr_r50_detections.json").read_text())
    detector = detr_jax.load("facebook/detr-resnet-50", dtype="float32", batch_size=4)
    sizes = [value.size for name, value in detector.variables.items() if "backbone" not in name or "kernel" in name]
    assert sum(sizes) == 41_524_768

    compared_count = 0
    results = detector([directory / "images" / image["file_name"] for image in images], 0)
    for image, actual in zip(images, results, strict=True):
        assert len(actual) == 100
        for expected in published_detections:
            if expected["image_id"] == image["id"] and expected["score"] > 0.5:
                x, y, width, height = expected["bbox"]
                expected_box = np.clip([x, y, x + width, y + height], 0, [image["width"], image["height"]] * 2)
                has_close_box = np.abs(actual.boxes - expected_box).max(1) < 0.05
                has_close_score = np.abs(actual.scores - expected["score"]) < 5e-4
                assert (has_close_box & has_close_score & (actual.labels == expected["category_id"])).any(), expected
                compared_count += 1
    assert compared_count > 10
