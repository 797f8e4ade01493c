"""DETR's outputs and loss against a small random model that transformers builds and saves. No data is needed."""

import jax
import numpy as np
import pytest
import tiny

import detr_jax
from common.boxes import to_centred
from common.nn.variables import unflatten_variables
from common.runtime import Runtime
from detr_jax.loss import compute_loss, compute_normalizers
from detr_jax.model import Detr, Predictions
from detr_jax.targets import encode_targets

pytestmark = pytest.mark.peer
QUERY_COUNT = 7


@pytest.fixture(scope="module")
def torch_model():
    """Every element is random, so that no zero bias or unit scale hides a tensor that is converted wrongly."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[32, 64, 128], depths=[1, 2, 1], out_features=["stage3"]
        ),
        d_model=32,
        encoder_layers=2,
        encoder_ffn_dim=48,
        encoder_attention_heads=4,
        decoder_layers=2,
        decoder_ffn_dim=40,
        decoder_attention_heads=2,
        num_queries=QUERY_COUNT,
        id2label=dict(enumerate(tiny.CLASSES.names)),
    )
    model = transformers.DetrForObjectDetection(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim == 1:
            tensor.normal_(0, 0.2)
        else:
            tensor.normal_(0, 1 if "query_position" in name else tensor[0].numel() ** -0.5)
        assert not ((tensor == 0) | (tensor == 1)).any(), name
    return model


@pytest.fixture(scope="module")
def detector(torch_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint")
    torch_model.save_pretrained(directory)
    return detr_jax.load(directory)


@pytest.fixture(scope="module")
def images():
    return np.random.default_rng(0).normal(size=(3, 64, 96, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def predictions(detector, images):
    apply_model = jax.jit(Detr(detector.spec.architecture, Runtime()).apply)
    return apply_model(unflatten_variables(detector.variables), images, np.tile(images.shape[1:3], (len(images), 1)))


def run_torch_model(model, images, **arguments):
    import torch

    with torch.no_grad():
        return model(torch.from_numpy(images).permute(0, 3, 1, 2), **arguments)


def test_logits_and_boxes_match_transformers(torch_model, images, predictions):
    expected = run_torch_model(torch_model, images)
    for axis in (0, 1):  # The outputs depend on the image and on the query, by far more than the tolerance.
        assert expected.logits.std(axis).mean() > 1e-2
    np.testing.assert_allclose(predictions.logits[-1], expected.logits, atol=1e-5)
    np.testing.assert_allclose(predictions.boxes[-1], expected.pred_boxes, atol=1e-5)


def test_loss_matches_transformers(torch_model, images, predictions):
    """Compares the last layer only: with `auxiliary_loss`, transformers feeds the output norm into the next layer."""
    import torch

    rng, task = np.random.default_rng(1), tiny.make_task("detr", model__queries=QUERY_COUNT)
    examples, torch_labels = [], []
    for object_count in (4, 0, 2):
        boxes = np.sort(rng.random((object_count, 2, 2), np.float32), 1).reshape(-1, 4)
        labels = rng.integers(len(tiny.CLASSES), size=object_count)
        examples.append(encode_targets(task, boxes, labels, (1, 1), rng))
        torch_labels.append({"boxes": torch.from_numpy(to_centred(boxes)), "class_labels": torch.from_numpy(labels)})
    targets = jax.tree.map(lambda *rows: np.stack(rows), *examples)

    @jax.jit
    def compute_terms(outputs):
        return compute_loss(task, outputs, targets, compute_normalizers(task, targets))

    actual = compute_terms(Predictions(predictions.logits[-1:], predictions.boxes[-1:]))
    expected = run_torch_model(torch_model, images, labels=torch_labels)
    for name, torch_name, weight in (("classes", "loss_ce", 1), ("l1", "loss_bbox", 5), ("giou", "loss_giou", 2)):
        np.testing.assert_allclose(actual[name] / weight, expected.loss_dict[torch_name], atol=1e-5, err_msg=name)
    np.testing.assert_allclose(sum(actual.values()), expected.loss, atol=1e-5)
