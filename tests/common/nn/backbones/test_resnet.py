"""ResNet's normalization and frozen parameters. test_pretrained.py compares the complete network with PyTorch's."""

import flax.linen as nn
import numpy as np
import pytest

from common.nn.backbones.resnet import ConvNorm, ResNet
from common.runtime import Runtime
from common.spec import Backbone


def test_group_norm_matches_flax():
    rng = np.random.default_rng(0)
    x, scale, bias = (rng.standard_normal(shape, np.float32) for shape in ((2, 6, 5, 16), 16, 16))
    affine, identity = {"scale": scale, "bias": bias}, np.eye(16, dtype=np.float32)[None, None]
    module = ConvNorm(16, 1, "group", Runtime())
    actual = module.apply({"params": {"kernel": identity, **affine}}, x, np.array([[6, 5]] * 2))
    np.testing.assert_allclose(actual, nn.GroupNorm(8, epsilon=1e-5).apply({"params": affine}, x), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (Backbone(), []),
        (Backbone(frozen_stages=1), ["stem/kernel", "stage1_block0/conv1/kernel"]),
        (Backbone(norm="frozen"), ["stage2_block0/conv1/scale"]),
    ],
)
def test_frozen_parameters_follow_the_stages_and_the_norm(config, expected):
    names = ["stem/kernel", "stage1_block0/conv1/kernel", "stage2_block0/conv1/kernel", "stage2_block0/conv1/scale"]
    actual = [name for name in names if ResNet(config).is_frozen_parameter(f"params/encoder/backbone/{name}")]
    assert actual == expected
