"""Imported backbone weights against the PyTorch libraries that they come from."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny

from common.config.overrides import parse_config
from common.detector import Detector
from common.images.preprocessing import normalize_images
from common.model_factory import compute_variable_shapes, create_spec, restore_spec
from common.nn.backbones.resnet import ResNet
from common.nn.variables import unflatten_variables
from common.runtime import Runtime
from common.spec import Backbone
from common.weights.converters.huggingface import RESNET_RULES
from common.weights.converters.renaming import convert_torch_tensors
from common.weights.sources import read_weights
from pix2seq_jax.model import SquareEncoder

pytestmark = pytest.mark.peer


def make_images(height, width):
    return np.random.default_rng(0).normal(size=(1, height, width, 3)).astype(np.float32)


def run_torch(function, pixels):
    import torch

    with torch.no_grad():
        return function(torch.from_numpy(pixels).permute(0, 3, 1, 2))


def compute_resnet_features(backbone, variables, pixels, cpu):
    variables = {collection: tree["encoder"]["backbone"] for collection, tree in unflatten_variables(variables).items()}
    return jax.jit(ResNet(backbone, Runtime(cpu=cpu)).apply)(variables, pixels).transpose(0, 3, 1, 2)


def create_pretrained_model(name, config, weights):
    method, pretrained = tiny.get_method(name), read_weights(weights, lambda directory: None)
    spec = create_spec(method, tiny.get_package(name).load_config(config), pretrained, tiny.CLASSES, 5)
    return spec, method.warm_start(spec, compute_variable_shapes(method, spec), pretrained)


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_imagenet_resnet_matches_timm(name):
    import timm

    spec, variables = create_pretrained_model(name, "coco_r50", "timm/resnet50.tv_in1k")
    assert spec.preprocessing.mean == (0.485, 0.456, 0.406)
    assert spec.architecture.backbone.norm == {"detr": "frozen", "pix2seq": "batch"}[name]
    expected = run_torch(
        timm.create_model("resnet50.tv_in1k", pretrained=True).eval().forward_features, make_images(96, 75)
    )
    actual = compute_resnet_features(spec.architecture.backbone, variables, make_images(96, 75), cpu=name == "detr")
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("depth", "dilated"), [(101, False), (50, True)])
def test_resnet_101_and_dc5_match_torchvision(depth, dilated):
    import torch
    import torchvision

    torch.manual_seed(0)
    model = getattr(torchvision.models, f"resnet{depth}")(replace_stride_with_dilation=[False, False, dilated]).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.8, 1.2) if name.endswith("var") else (0.3, 0.7) if "weight" in name else (-0.1, 0.1)))
    variables = convert_torch_tensors(
        {name: tensor.numpy() for name, tensor in model.state_dict().items()}, RESNET_RULES, {}
    )
    config = tiny.get_package("detr").load_config("coco_r50_dc5" if dilated else "coco_r101").model.backbone
    backbone = parse_config({"blocks": config.blocks, "dilated": config.dilated}, Backbone)
    expected = run_torch(torch.nn.Sequential(*list(model.children())[:-2]), make_images(100, 75))
    assert expected.std() > 0.01
    np.testing.assert_allclose(
        compute_resnet_features(backbone, variables, make_images(100, 75), cpu=True), expected, atol=1e-4
    )


def test_imagenet_vit_matches_transformers():
    import transformers

    spec, variables = create_pretrained_model("pix2seq", "coco_vit_b", "google/vit-base-patch16-224")
    assert spec.preprocessing.mean == spec.preprocessing.deviation == (0.5, 0.5, 0.5)
    assert (spec.architecture.encoder_epsilon, spec.architecture.learned_grid) == (1e-12, 14)
    model = transformers.ViTModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False).eval()
    weights = {"params": unflatten_variables(variables)["params"]["encoder"]}

    def run_transformers(pixels):
        return run_torch(lambda x: model(x, interpolate_pos_encoding=True).last_hidden_state[:, 1:], pixels).numpy()

    def run_square_encoder(pixels):
        encoder = jax.jit(SquareEncoder(spec.architecture, Runtime(dtype=pixels.dtype)).apply)
        return np.asarray(encoder(weights, pixels, np.array([pixels.shape[1:3]])).tokens)

    # A few tokens amplify float32's rounding error to about 1e-4, in both libraries. So the features are compared in
    # float64, and in float32 ours must be as close to them as transformers' own are.
    for side in (224, 96):
        pixels = make_images(side, side)
        model.double()
        expected = run_transformers(pixels.astype(np.float64))
        with jax.enable_x64():
            np.testing.assert_allclose(run_square_encoder(pixels.astype(np.float64)), expected, atol=1e-4)
        model.float()
        actual = run_square_encoder(pixels)
        assert np.linalg.norm(actual - expected) <= np.linalg.norm(run_transformers(pixels) - expected)
        if side == 96:  # At this size, float32 meets the bound too.
            np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("original_names", [True, False])
def test_detr_on_transformers_resnet_matches_transformers(tmp_path, original_names):
    import torch
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32, 64, 128, 256], depths=[1, 2, 1, 1], out_features=["stage4"]
    )
    sizes = {
        f"{part}_{key}": value for part in ("encoder", "decoder") for key, value in (("layers", 1), ("ffn_dim", 32))
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=5, id2label={0: "a", 1: "b"}, init_std=0.3, **sizes
    )
    model = transformers.DetrForObjectDetection(config).eval()
    model.save_pretrained(tmp_path, save_original_format=original_names)
    stored = read_weights(tmp_path, lambda directory: None)
    spec = restore_spec(tiny.get_method("detr"), stored)
    spec = dataclasses.replace(spec, preprocessing=dataclasses.replace(spec.preprocessing, size=64))
    pixels = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    actual = Detector(tiny.get_method("detr"), spec, stored.variables)(pixels, 0)
    expected = run_torch(model, normalize_images(spec.preprocessing, pixels[None], np.array([[64, 96]])))
    np.testing.assert_allclose(
        actual.scores, -np.sort(-expected.logits.softmax(-1)[0, :, :2].amax(-1).numpy()), atol=1e-4
    )
