"""The predictor's casts of kernels to bfloat16, which must not change any result."""

import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from random_models import VARIANTS, make_pixels, make_variant_detector

from common.inference.predictor import Predictor
from common.method import BatchDetections
from common.nn.layers import make_dense
from common.nn.variables import flatten_variables
from common.runtime import Runtime


class CustomModel(nn.Module):
    runtime: Runtime

    @nn.compact
    def __call__(self, images, sizes):
        x = nn.Conv(8, (1, 1), name="stem")(images[:, :2, :2]).reshape(len(images), 4, 8)
        x = make_dense((8,), self.runtime, name="multi_head_input")(x)
        x = nn.MultiHeadAttention(2, name="attention")(x)
        x = nn.Dense(8, dtype=self.runtime.dtype, name="hidden")(x)
        return nn.sigmoid(nn.Dense(5, name="output")(x))


def predict_custom(spec, module, variables, images, sizes, key, attention):
    outputs = module.apply(variables, images, sizes)
    return BatchDetections(outputs[..., :4], outputs[..., 4], jnp.zeros(outputs.shape[:2], int))


def list_bfloat16_variables(predictor):
    return {name for name, value in predictor.variables.items() if value.dtype == jnp.bfloat16}


def test_flax_layers_keep_float32_kernels_unless_they_compute_in_bfloat16():
    method = dataclasses.replace(
        tiny.get_method("detr"), build=lambda architecture, runtime: CustomModel(runtime), predict=predict_custom
    )
    pixels, sizes = make_pixels(32, 32)[None], np.array([[32, 32]], np.int32)
    variables = flatten_variables(jax.jit(CustomModel(Runtime()).init)(jax.random.key(0), pixels / 255, sizes))
    predictor = Predictor(method, tiny.make_task("detr").spec, "bfloat16")
    predictor.set_variables(jax.device_get(variables))
    assert list_bfloat16_variables(predictor) == {"params/multi_head_input/kernel", "params/hidden/kernel"}
    expected = predictor.jitted_detect_batch(variables, pixels, sizes, 0)
    np.testing.assert_allclose(predictor.predict_batch(pixels, sizes).scores, expected.scores, atol=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_shipped_models_cast_every_matrix_except_the_output_heads(variant):
    predictor = make_variant_detector(variant, dtype="bfloat16").predictor
    expected = {
        name
        for name, value in predictor.variables.items()
        if name.endswith("/kernel") and not re.match(r"params/(class|box)_head", name)
        if value.ndim < 4 or len(value) == 1  # A CPU computes spatial convolutions in float32.
    }
    assert expected and list_bfloat16_variables(predictor) == expected
    predictor.release_variables()
    assert predictor.variables == {}
