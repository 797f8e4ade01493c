"""Training with a researcher's optimizer, metrics, collections and RNG streams."""

import dataclasses
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny

import detr_jax
from common.runtime import Runtime
from common.training.history import read_history
from detr_jax.method import METHOD
from detr_jax.model import Detr, DetrArchitecture


class NoisyDetr(nn.Module):
    """Counts its training steps in a collection, and adds noise from an RNG stream."""

    architecture: DetrArchitecture
    runtime: Runtime

    @nn.compact
    def __call__(self, images, sizes, targets=None):
        step_count = self.variable("counters", "steps", jnp.zeros, ())
        if self.runtime.training:
            step_count.value += 1
            images += 0.1 * jax.random.normal(self.make_rng("noise"), images.shape)
        return Detr(self.architecture, self.runtime)(images, sizes)


def compute_loss_with_metric(task, outputs, targets, normalizers, mesh):
    return METHOD.loss(task, outputs, targets, normalizers, mesh) | {"metric_images": targets["count"].size * 1.0}


def build_lion(task, learning_rate):
    return optax.lion(learning_rate, weight_decay=0, mu_dtype=jnp.bfloat16)


@pytest.mark.long
def test_custom_method_trains_logs_and_resumes(tmp_path):
    method = dataclasses.replace(METHOD, build=NoisyDetr, loss=compute_loss_with_metric, build_optimizer=build_lion)
    optimizer = {"warmup": 0.0, "hold": 1.0}
    config = tiny.make_config("detr", steps=3, checkpoint_every=2, learning_rate=1e-3, keep="last", optimizer=optimizer)
    variables = detr_jax.train(config, workdir=tmp_path, method=method).variables
    assert variables["counters/steps"] == 3
    # Lion moves each parameter by exactly the rate, so three steps from 0 end at an odd multiple of it.
    bias_steps = variables["params/Detr_0/decoder/output_norm/bias"] / 1e-3
    np.testing.assert_allclose(bias_steps % 2, 1, atol=1e-3)
    for line in (expected := read_history(tmp_path / "metrics.jsonl")):
        assert line["metric_images"] == 4
        assert line["loss"] == pytest.approx(line["loss_classes"] + line["loss_l1"] + line["loss_giou"])

    for name in ("eval", "model", "checkpoints/3"):
        shutil.rmtree(tmp_path / name)
    np.testing.assert_equal(detr_jax.train(config, workdir=tmp_path, method=method).variables, variables)
    assert read_history(tmp_path / "metrics.jsonl")[-1]["loss"] == expected[-1]["loss"]
