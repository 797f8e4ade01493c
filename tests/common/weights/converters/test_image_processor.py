"""DETR checkpoints with each size form of transformers' image processor."""

import json

import numpy as np
import pytest
import tiny

import detr_jax
from common.config.overrides import apply_overrides
from common.data.shapes import CLASSES, Shapes
from common.detector import Detector
from common.errors import UserError
from common.training.resolution import resolve_task
from common.weights.sources import read_weights

SQUARE = {"size": {"max_height": 100, "max_width": 100}}
PADDED_SQUARE = SQUARE | {"do_pad": True, "pad_size": {"height": 100, "width": 100}}  # As in transformers' example.
SHORT_SIDE = {"size": {"shortest_edge": 50, "longest_edge": 100}}


@pytest.fixture
def checkpoint_directory(tmp_path):
    spec = tiny.make_task("detr", model__backbone__norm="frozen", model__backbone__blocks=(1, 1, 1)).spec
    detector = Detector(tiny.get_method("detr"), spec, tiny.make_random_variables(spec))
    detector.export(tmp_path / "checkpoint", "transformers")
    return tmp_path / "checkpoint"


@pytest.mark.peer
@pytest.mark.parametrize(
    "settings",
    [PADDED_SQUARE, SQUARE, SHORT_SIDE, SHORT_SIDE | {"do_normalize": False}, SHORT_SIDE | {"rescale_factor": 0.01}],
)
def test_detections_match_transformers(checkpoint_directory, settings):
    import torch
    import transformers

    processor = transformers.DetrImageProcessor(**settings)
    processor.save_pretrained(checkpoint_directory)
    model = transformers.DetrForObjectDetection.from_pretrained(checkpoint_directory)
    detector = detr_jax.load(checkpoint_directory)
    for height, width in ((50, 100), (100, 50)):  # Neither library resamples these sizes.
        pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        with torch.no_grad():
            inputs = processor(pixels, return_tensors="pt")
            outputs = model(**inputs)
        # transformers' training targets are normalized by the padded size, so its predictions are too.
        [expected] = processor.post_process_object_detection(outputs, 0, [inputs["pixel_values"].shape[2:]])
        boxes = expected["boxes"].numpy().clip(0, [width, height] * 2)
        order = [
            index for index in np.argsort(-expected["scores"].numpy()) if (boxes[index, 2:] > boxes[index, :2]).all()
        ]
        actual = detector(pixels, 0)
        assert len(order) > 3
        np.testing.assert_allclose(actual.scores, expected["scores"][order], atol=1e-5)
        np.testing.assert_allclose(actual.boxes, boxes[order], atol=1e-2)


def test_padded_square_is_preserved_by_saving_and_fine_tuning(checkpoint_directory, tmp_path):
    (checkpoint_directory / "preprocessor_config.json").write_text(json.dumps(PADDED_SQUARE))
    detector = detr_jax.load(checkpoint_directory)
    detector.save(tmp_path / "saved")
    assert detr_jax.load(tmp_path / "saved").spec == detector.spec

    def resolve_spec(name, **overrides):
        method = tiny.get_method(name)
        config = apply_overrides(tiny.get_package(name).load_config("finetune"), overrides)
        pretrained = read_weights(checkpoint_directory, method.import_official)
        return resolve_task(method, config, pretrained, CLASSES, Shapes(0, 8)[:]).spec

    assert resolve_spec("detr").preprocessing == detector.spec.preprocessing
    assert resolve_spec("pix2seq").preprocessing.boxes_relative_to == "picture"
    short_side_spec = resolve_spec("detr", preprocessing={"resize": "short_side", "boxes_relative_to": "picture"})
    assert not short_side_spec.architecture.backbone.convolves_padding


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": {"height": 64, "width": 64}}, "size={'height': 64, 'width': 64}"),
        ({"size": {"max_height": 64, "max_width": 96}}, "'max_width': 96"),
        (SQUARE | {"pad_size": {"height": 128, "width": 128}}, "pad_size={'height': 128"),
        (SHORT_SIDE | {"pad_size": {"height": 100, "width": 100}}, "with pad_size"),
        (SHORT_SIDE | {"do_resize": False}, "do_resize=false"),
    ],
)
def test_load_rejects_unsupported_size_forms(checkpoint_directory, settings, message):
    (checkpoint_directory / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=message):
        detr_jax.load(checkpoint_directory)
