"""Conversion of the official configs and tensor names."""

import json

import numpy as np
import pytest
from etils import epath

import pix2seq_jax
from common.data.coco_classes import COCO_CLASSES
from common.model_factory import compute_variable_shapes, create_spec, restore_spec
from common.weights.converters.renaming import rename_tensors
from common.weights.pretrained import require_matching_shapes
from pix2seq_jax.method import METHOD
from pix2seq_jax.official.converter import RENAME_RULES, read_official


def compute_official_shapes(config_name):
    """Returns the variable shapes of a full-size model with the official vocabulary."""
    config = pix2seq_jax.load_config(config_name)
    config.model.tokenizer.update(bins=1000, unused=1000)  # `coco_r50` uses all 2,000 of these tokens as bins.
    return compute_variable_shapes(METHOD, create_spec(METHOD, config, None, COCO_CLASSES, 93))


@pytest.mark.parametrize(
    ("config_name", "expected_count"),
    [("coco_r50", 36_587_768), ("coco_r50_c4", 84_697_592), ("coco_vit_b", 115_169_976), ("coco_vit_l", 341_161_912)],
)
def test_parameter_count_matches_official(config_name, expected_count):
    shapes = compute_official_shapes(config_name)
    assert sum(shape.size for name, shape in shapes.items() if name.startswith("params/")) == expected_count


@pytest.mark.parametrize("variant", ["r50", "vit_b"])
def test_rename_rules_map_released_tensors_one_to_one(reference, variant):
    _, *lines = (reference / f"pix2seq_official/variables_{variant}.tsv").read_text().splitlines()
    rows = [line.split("\t") for line in lines]
    tensors = {name: np.broadcast_to(np.float32(0), [int(size) for size in shape.split(",")]) for name, shape in rows}
    renamed = rename_tensors(tensors, RENAME_RULES)
    assert len(renamed) == len(rows)
    require_matching_shapes(compute_official_shapes(f"coco_{variant}"), renamed)


def test_read_official_accepts_size_pair_and_omitted_options(checkpoint_directory):
    expected = read_official(epath.Path(checkpoint_directory))
    config_path = checkpoint_directory / "config.json"
    config = json.loads(config_path.read_text())
    config["model"]["image_size"] = config["task"]["image_size"] = [64, 64]
    del config["tasks"], config["task"]["vocab_id"]
    del config["model"]["name"], config["model"]["shared_decoder_embedding"]
    config_path.write_text(json.dumps(config))
    actual = read_official(epath.Path(checkpoint_directory))
    assert restore_spec(METHOD, actual) == restore_spec(METHOD, expected)
    np.testing.assert_equal(actual.variables, expected.variables)


def test_loaded_checkpoint_detects_coco_classes_with_valid_seeded_boxes(reference):
    detector = pix2seq_jax.load(reference / "pix2seq_official/vit", image_size=96)
    image_path = reference / "images/rgb.png"
    detections = detector(image_path, 0)
    assert len(detections) > 10
    actual_classes = set(zip(detections.labels.tolist(), detections.names, strict=True))
    assert actual_classes <= set(zip(COCO_CLASSES.ids, COCO_CLASSES.names, strict=True))
    assert (detections.boxes[:, :2] >= 0).all() and (detections.boxes[:, 2:] <= [240, 160]).all()
    assert (detections.boxes[:, :2] < detections.boxes[:, 2:]).all()
    np.testing.assert_array_equal(detector(image_path, 0).boxes, detections.boxes)
    detector.predictor.seed = 1
    assert not np.array_equal(detector(image_path, 0).boxes, detections.boxes)
