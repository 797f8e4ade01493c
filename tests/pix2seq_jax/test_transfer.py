"""Starting Pix2Seq from pretrained weights."""

import numpy as np
import pytest
import tiny
from etils import epath

import pix2seq_jax
from common.detector import Detector
from common.errors import UserError
from common.model_factory import compute_variable_shapes, create_spec
from common.spec import Classes, Preprocessing
from common.weights.pretrained import PretrainedWeights
from common.weights.sources import read_weights
from pix2seq_jax.method import METHOD
from pix2seq_jax.official.converter import PREPROCESSING, read_official
from pix2seq_jax.tokenizer import Tokenizer
from pix2seq_jax.transfer import fit_capacity, transfer_weights


def create_finetuning_detector(weights_directory, classes):
    """Returns the detector that fine-tuning from `weights_directory` starts with."""
    pretrained = read_weights(weights_directory, read_official)
    spec = create_spec(METHOD, pix2seq_jax.load_config("finetune"), pretrained, classes, 3)
    return Detector(METHOD, spec, transfer_weights(spec, compute_variable_shapes(METHOD, spec), pretrained))


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [({"encoder_kind": "vit"}, "encoder_kind is 'vit'.*'resnet'"), ({"primed": True}, "primed is True.*DETR")],
)
def test_fit_capacity_rejects_architecture_that_conflicts_with_weights(fields, expected_message):
    with pytest.raises(UserError, match=expected_message):
        fit_capacity(PretrainedWeights("pix2seq", fields, {}, {}), 3, PretrainedWeights("resnet", {}, {}, {}))


def test_transfer_weights_keeps_initial_value_of_added_parameter():
    pretrained = read_weights(tiny.STORED / "pix2seq", read_official)
    spec = create_spec(METHOD, pix2seq_jax.load_config("finetune"), pretrained, tiny.CLASSES, 3)
    expected = np.float32([1, 2])
    actual = transfer_weights(spec, compute_variable_shapes(METHOD, spec) | {"params/gain": expected}, pretrained)
    np.testing.assert_array_equal(actual["params/gain"], expected)


def test_primed_model_keeps_class_weights_when_classes_are_reordered(tmp_path):
    name = "params/bridge/projection/kernel"
    original = create_finetuning_detector(tiny.STORED / "detr", tiny.CLASSES)
    kernel = original.variables[name].copy()
    kernel[:, [0, 5, 6, 7]] = np.random.default_rng(0).normal(0, 0.1, (len(kernel), 4))  # Objectness and three classes.
    original.set_variables(original.variables | {name: kernel})
    original.save(tmp_path)

    reordered = create_finetuning_detector(tmp_path, Classes((1, 2, 3), tiny.CLASSES.names[::-1]))
    assert original.spec.decoding["top_p"] == reordered.spec.decoding["top_p"] == 0
    assert reordered.spec.architecture.primed
    np.testing.assert_allclose(reordered.variables[name], kernel[:, [*range(5), 7, 6, 5, *range(8, 128)]], atol=1e-6)


@pytest.mark.long
def test_finetuning_official_checkpoint_changes_classes_and_size_but_keeps_vocabulary(reference, tmp_path):
    weights_directory = reference / "pix2seq_official/vit"
    overrides = {"data": reference / "bccd_voc", "image_size": 48, "steps": 1, "learning_rate": 0.0}
    detector = pix2seq_jax.train("finetune", weights=weights_directory, workdir=tmp_path, **overrides)
    assert detector.classes.names == ("Platelets", "RBC", "WBC")
    assert detector.spec.preprocessing == Preprocessing(**PREPROCESSING, size=48)
    assert detector.spec.architecture.tokenizer == Tokenizer(1000, "nearest", class_slots=900, unused=1000)
    name = "params/decoder/embedding"
    expected_embedding = read_official(epath.Path(weights_directory)).variables[name]
    np.testing.assert_allclose(detector.variables[name][1000:], expected_embedding[1000:], atol=1e-6, rtol=0)
    assert pix2seq_jax.load(tmp_path).spec == detector.spec
