"""Training from pretrained weights, with a module that adds parameters to `Detr`."""

import dataclasses

import flax.linen as nn
import numpy as np
import pytest
import tiny

import detr_jax
from common.detector import Detector
from common.errors import UserError
from common.model_factory import compute_variable_shapes
from common.weights.sources import read_weights
from detr_jax.method import METHOD
from detr_jax.model import Detr
from detr_jax.transfer import transfer_weights


class CalibratedDetr(Detr):
    """Adds a scalar parameter and a submodule."""

    @nn.compact
    def __call__(self, images, sizes, targets=None):
        predictions = super().__call__(images, sizes, targets)
        logit_scale = self.param("logit_scale", nn.initializers.constant(1.5), ())
        offsets = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros, name="offset")(predictions.boxes)
        return predictions._replace(logits=(logit_scale * predictions.logits).at[..., -1:].add(offsets))


CALIBRATED = dataclasses.replace(METHOD, build=CalibratedDetr)
ADDED_VARIABLES = {"params/logit_scale": np.float32(1.5), "params/offset/kernel": np.zeros((4, 1), np.float32)}
PRETRAINED_OVERRIDES = {"model__backbone__blocks": (2,), "model__decoder__layers": 2}


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    directory, spec = tmp_path_factory.mktemp("weights"), tiny.make_task("detr", **PRETRAINED_OVERRIDES).spec
    Detector(METHOD, spec, tiny.make_random_variables(spec)).save(directory)
    return directory


@pytest.fixture
def pretrained(weights_directory):
    return read_weights(weights_directory, METHOD.import_official)


def transfer_to_method(method, pretrained, **overrides):
    spec = tiny.make_task("detr", **PRETRAINED_OVERRIDES | overrides).spec
    return transfer_weights(spec, compute_variable_shapes(method, spec), pretrained)


@pytest.mark.long
def test_training_starts_added_parameters_from_initial_values(weights_directory, pretrained, tmp_path, capsys):
    config = tiny.make_config("detr", **PRETRAINED_OVERRIDES, weights=weights_directory, learning_rate=1e-5)
    actual = detr_jax.train(config, workdir=tmp_path, method=CALIBRATED).variables
    assert "initial values: params/logit_scale, params/offset/kernel." in capsys.readouterr().out
    expected = pretrained.variables | ADDED_VARIABLES
    assert actual.keys() == expected.keys()
    for name in expected:  # Each of the 4 steps changes an element by about the learning rate.
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name, strict=True)
    for name in ADDED_VARIABLES:
        assert (actual[name] != expected[name]).all(), f"{name} was not trained"


def test_transfer_loads_added_parameters_that_the_weights_have(pretrained, capsys):
    pretrained.variables.update(ADDED_VARIABLES)
    np.testing.assert_equal(transfer_to_method(CALIBRATED, pretrained), pretrained.variables)
    assert "initial values" not in capsys.readouterr().out


def test_transfer_rejects_added_parameters_that_the_module_lacks(pretrained):
    pretrained.variables.update(ADDED_VARIABLES)
    with pytest.raises(UserError, match="2 not used: params/logit_scale"):
        transfer_to_method(METHOD, pretrained)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__decoder__layers": 3}, "missing: params/decoder/layer2"),
        ({"model__decoder__layers": 1}, "not used: params/decoder/layer1"),
        ({"model__backbone__blocks": (3,)}, "missing: params/encoder/backbone/stage1_block2"),
        ({"model__decoder__hidden": 48}, "of another shape: params/decoder/layer0/mlp"),
    ],
)
def test_transfer_rejects_different_architecture(pretrained, overrides, message):
    with pytest.raises(UserError, match=message) as error:
        transfer_to_method(CALIBRATED, pretrained, **overrides)
    assert "logit_scale" not in str(error.value)


@pytest.mark.parametrize("prefix", ["params/class_head/", "params/decoder/queries", "params/box_head1/bias"])
def test_transfer_rejects_weights_without_stock_tensors(pretrained, prefix):
    variables = {name: value for name, value in pretrained.variables.items() if not name.startswith(prefix)}
    with pytest.raises(UserError, match=f"missing: {prefix}"):
        transfer_to_method(CALIBRATED, dataclasses.replace(pretrained, variables=variables))
