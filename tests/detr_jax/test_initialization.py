"""DETR's initial weights against the PyTorch modules that the official code is built from.

The official backbone starts from ImageNet weights, as in every `coco_*` config.
tests/common/nn/backbones/test_pretrained.py checks their import.
"""

import jax
import numpy as np
import pytest

import detr_jax
from common.config.overrides import apply_overrides
from common.data.coco_classes import COCO_CLASSES
from common.model_factory import create_spec
from common.nn.variables import flatten_variables
from common.runtime import Runtime
from detr_jax.method import METHOD

pytestmark = pytest.mark.peer
MIN_SAMPLE_COUNT = 20_000  # A standard deviation then has a standard error of 0.5%.


def sample_official_tensors():
    """Yields (Flax name, sample) for one encoder and one decoder layer. Small tensors are drawn repeatedly."""
    from torch import nn

    def sample_tensor(module_type, *sizes, tensor="weight"):
        draws = [getattr(module_type(*sizes), tensor).detach().ravel()]
        draw_count = min(MIN_SAMPLE_COUNT // len(draws[0]), 10**8 // (sizes[0] * sizes[1]))
        return np.concatenate(draws + [getattr(module_type(*sizes), tensor).detach() for _ in range(draw_count)], None)

    # Like the official transformer, PyTorch's reinitializes every matrix as Xavier uniform, but no vector.
    transformer = nn.Transformer(256, 8, 1, 1, 2048, batch_first=True)
    for part in ("encoder", "decoder"):
        [layer], prefix = getattr(transformer, part).layers, f"{part}/layer0"
        attentions = {"self": layer.self_attn} | ({"cross": layer.multihead_attn} if part == "decoder" else {})
        for kind, attention in attentions.items():
            for name, weight in zip(("query", "key", "value"), attention.in_proj_weight.chunk(3), strict=True):
                yield f"{prefix}/{kind}_attention/{name}/kernel", weight
                yield f"{prefix}/{kind}_attention/{name}/bias", attention.in_proj_bias
            yield f"{prefix}/{kind}_attention/output/kernel", attention.out_proj.weight
            yield f"{prefix}/{kind}_attention/output/bias", attention.out_proj.bias
        for name, linear in (("up", layer.linear1), ("down", layer.linear2)):
            yield f"{prefix}/mlp/{name}/kernel", linear.weight
            yield (
                f"{prefix}/mlp/{name}/bias",
                sample_tensor(nn.Linear, linear.in_features, linear.out_features, tensor="bias"),
            )
        for norm in (*(f"{prefix}/{kind}_norm" for kind in (*attentions, "mlp")), "decoder/output_norm"):
            yield f"{norm}/scale", layer.norm1.weight
            yield f"{norm}/bias", layer.norm1.bias
    yield "decoder/queries", sample_tensor(nn.Embedding, 100, 256)
    head_widths = {"class_head": 81, "box_head0": 256, "box_head1": 256, "box_head2": 4}
    layers = {name: (nn.Linear, 256, width) for name, width in head_widths.items()}
    for name, arguments in (layers | {"encoder/projection": (nn.Conv2d, 2048, 256, 1)}).items():
        yield f"{name}/kernel", sample_tensor(*arguments)
        yield f"{name}/bias", sample_tensor(*arguments, tensor="bias")


def test_initial_standard_deviations_are_within_5_percent_of_pytorch():
    import torch

    torch.manual_seed(0)
    expected = {
        f"params/{name}": torch.as_tensor(tensor).detach().double().numpy()
        for name, tensor in sample_official_tensors()
    }
    overrides = {"encoder": {"layers": 1}, "decoder": {"layers": 1}, "backbone": {"blocks": (1, 1, 1, 1)}}
    config = apply_overrides(detr_jax.load_config("coco_r50"), {"model": overrides})
    spec = create_spec(METHOD, config, None, COCO_CLASSES, 10)
    module = METHOD.build(spec.architecture, Runtime())
    inputs = np.zeros((1, 32, 32, 3)), np.full((1, 2), 32)
    shapes = flatten_variables(jax.eval_shape(module.init, jax.random.key(0), *inputs))
    assert expected.keys() == {name for name in shapes if "/backbone/" not in name}

    def sample_variables(names, draw_count):
        def initialize_variables(key):
            variables = flatten_variables(module.init(key, *inputs))
            return {name: variables[name] for name in names}

        keys = jax.random.split(jax.random.key(0), draw_count)
        return jax.jit(lambda keys: jax.lax.map(initialize_variables, keys))(keys)

    small_names = {name for name in expected if shapes[name].size < MIN_SAMPLE_COUNT}
    samples = sample_variables(small_names, MIN_SAMPLE_COUNT // 4) | sample_variables(expected.keys() - small_names, 1)
    for name, sample in samples.items():
        actual, expected_deviation = np.float64(sample), expected[name].std()
        assert actual.std() == pytest.approx(expected_deviation, rel=0.05), name
        assert actual.mean() == pytest.approx(expected[name].mean(), abs=0.05 * expected_deviation), name
