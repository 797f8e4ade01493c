"""A backbone that a config file adds, through training, loading and export."""

import dataclasses
import json
import runpy

import flax.linen as nn
import jax
import numpy as np
import pytest
import tiny
from ml_collections import ConfigDict

from common.errors import UserError
from common.model_factory import compute_variable_shapes, create_spec, initialize_variables
from common.nn.backbones import registry
from common.spec import Backbone, BackboneConfig
from common.weights.pretrained import PretrainedWeights
from detr_jax.model import Detr

CONFIG_FILE = """
import dataclasses

import flax.linen as nn
import tiny
from ml_collections import ConfigDict

from common.nn.backbones.base import BackboneModule
from common.nn.backbones.registry import register_backbone
from common.spec import BackboneConfig


@dataclasses.dataclass(frozen=True)
class PatchNetConfig(BackboneConfig):
    kind: str = "patch_net"
    width: int = 4
    stride = size_divisor = 6


@register_backbone(PatchNetConfig)
class PatchNet(BackboneModule):
    @nn.compact
    def __call__(self, images, sizes):
        x = nn.Conv(self.config.width, (6, 6), strides=6, padding="VALID", name="patches")(images)
        return nn.BatchNorm(use_running_average=not self.runtime.training, name="norm")(x)

    def is_frozen_parameter(self, name):
        return name.endswith("/bias")


def get_config(detector):
    config = tiny.make_config(detector, steps=2, workers=2 if detector == "detr" else 1)
    config.model.backbone = ConfigDict({"kind": "patch_net", "width": 12})
    return config
"""
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_BACKBONES", dict(registry._BACKBONES))


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "patch_net.py").write_text(CONFIG_FILE)
    return tmp_path / "patch_net.py"


def create_detr_spec(backbone_fields, pretrained=None):
    config = tiny.make_config("detr")
    config.model.backbone = ConfigDict(backbone_fields)
    return create_spec(tiny.get_method("detr"), config, pretrained, tiny.CLASSES, 5)


@pytest.mark.parametrize("name", tiny.DETECTORS)
@pytest.mark.long
def test_registered_backbone_trains_loads_and_exports(name, config_path, tmp_path):
    package = tiny.get_package(name)
    package.train(f"{config_path}:{name}", workdir=tmp_path / "run")

    del registry._BACKBONES["patch_net"]
    with pytest.raises(UserError, match=r"'patch_net', which is not registered. The known kinds are: resnet\."):
        package.load(tmp_path / "run")
    runpy.run_path(str(config_path))
    detector = package.load(tmp_path / "run")
    assert dataclasses.asdict(detector.spec.architecture.backbone) == {"kind": "patch_net", "width": 12}
    assert detector.variables["batch_stats/encoder/backbone/norm/mean"].any()
    assert (detector.variables["params/encoder/backbone/norm/scale"] != 1).any()
    assert detector.variables["params/encoder/projection/bias"].any()

    expected = detector(PIXELS, 0)
    detector.export(tmp_path / "export", "jax")
    program = jax.export.deserialize(bytearray((tmp_path / "export" / "model.jax").read_bytes()))
    actual = program.call(PIXELS[None], np.int32([[32, 32]]))["scores"][0]
    assert len(expected.scores)
    np.testing.assert_allclose(actual[actual >= 0], expected.scores, atol=1e-5)

    stored_path = tmp_path / "run" / "model" / "config.json"
    stored = json.loads(stored_path.read_text())
    stored["architecture"]["backbone"]["blocks"] = [1]
    stored_path.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"architecture\.backbone\.blocks"):
        package.load(tmp_path / "run")


@pytest.mark.long
def test_flax_batch_norm_outside_resnet_trains_and_loads(tmp_path):
    class NormalizedDetr(Detr):
        @nn.compact
        def __call__(self, images, sizes, targets=None):
            images = nn.BatchNorm(use_running_average=not self.runtime.training, name="input_norm")(images)
            return super().__call__(images, sizes, targets)

    package, method = tiny.get_package("detr"), dataclasses.replace(tiny.get_method("detr"), build=NormalizedDetr)
    package.train(tiny.make_config("detr", steps=2, model__backbone__norm="batch"), workdir=tmp_path, method=method)
    detector = package.load(tmp_path, method=method)
    assert detector.variables["batch_stats/input_norm/mean"].any()
    assert len(detector(PIXELS, 0).scores)
    prepared = registry.prepare_inference_variables(detector.spec.architecture, detector.variables)
    statistics = {name for name in prepared if name.startswith("batch_stats/")}
    assert statistics == {"batch_stats/input_norm/mean", "batch_stats/input_norm/var"}


def test_backbone_freezes_only_its_own_parameters(config_path):
    runpy.run_path(str(config_path))
    spec = create_detr_spec({"kind": "patch_net"})
    names = compute_variable_shapes(tiny.get_method("detr"), spec)
    actual = {name for name in names if registry.is_frozen_parameter(spec.architecture, name)}
    assert actual == {"params/encoder/backbone/patches/bias", "params/encoder/backbone/norm/bias"}


def test_absent_kind_means_resnet_with_the_detector_defaults():
    assert create_detr_spec({"width": 8}).architecture.backbone == Backbone(width=8, norm="frozen", frozen_stages=1)


def test_another_kind_inherits_no_resnet_field(config_path):
    runpy.run_path(str(config_path))
    pretrained = PretrainedWeights("detr", {"backbone": {"width": 32}}, {}, {})
    assert create_detr_spec({"kind": "patch_net", "width": None}, pretrained).architecture.backbone.width == 4


def test_resnet_keys_are_refused_for_another_kind(config_path):
    runpy.run_path(str(config_path))
    with pytest.raises(UserError, match=r"does not read these keys of config\.model\.backbone: blocks\."):
        create_detr_spec({"kind": "patch_net", "blocks": (1,), "dilated": None, "width": 8})


def test_registering_a_kind_again_replaces_it(config_path):
    runpy.run_path(str(config_path))
    expected = runpy.run_path(str(config_path))["PatchNetConfig"]
    assert type(registry.parse_backbone_config({"kind": "patch_net"})) is expected


def test_config_class_without_a_kind_field_is_rejected():
    @dataclasses.dataclass(frozen=True)
    class UntaggedConfig(BackboneConfig):
        kind = "untagged"

    with pytest.raises(UserError, match="UntaggedConfig must be a dataclass with a field"):
        registry.register_backbone(UntaggedConfig)


def test_initialization_supports_other_rng_streams_and_collections():
    class NoisyModule(nn.Module):
        @nn.compact
        def __call__(self, images, sizes, targets=None):
            noise = self.variable("constants", "noise", lambda: jax.random.normal(self.make_rng("noise"), (3,)))
            self.sow("losses", "penalty", noise.value.sum())
            return images + noise.value

    method = dataclasses.replace(tiny.get_method("detr"), build=lambda architecture, runtime: NoisyModule())
    spec = create_detr_spec({})
    variables = initialize_variables(method, spec, 0)
    assert variables.keys() == compute_variable_shapes(method, spec).keys() == {"constants/noise"}
    assert variables["constants/noise"].all()
