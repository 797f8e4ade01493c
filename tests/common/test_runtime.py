"""What a complete model computes with each platform's runtime, and what it lowers to on that platform."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulation
import tiny

from common.data.shapes import Shapes
from common.inference.predictor import detect_batch
from common.nn.backbones.registry import prepare_inference_variables
from common.nn.variables import flatten_variables, unflatten_variables
from common.runtime import Runtime
from common.training.preparation import make_batches
from common.training.state import make_abstract_state
from common.training.step import train_step
from detr_jax.model import Detr


def test_map_shards_splits_each_argument_along_its_own_axis():
    script = """
import jax, numpy as np
from common.runtime import choose_runtime

function = choose_runtime(jax.devices()).map_shards(lambda x, y: x + y.sum(), in_axes=(1, 0), out_axis=1)
print(jax.jit(function)(np.zeros((1, 4), int), np.arange(4)).tolist())
"""
    assert "[[1, 1, 5, 5]]" in tiny.wait_for_exit(tiny.start_process(["-c", script], device_count=2))


def test_cpu_runtime_matches_reference_gradients_with_the_same_dropout():
    backbone = {"model__backbone__blocks": (2, 1), "model__backbone__width": 64}  # Wide enough for Winograd's form.
    spec = tiny.make_task("detr", model__dropout=0.2, model__attention_dropout=0.3, **backbone).spec
    variables = unflatten_variables(tiny.make_random_variables(spec))
    images, sizes = np.random.default_rng(0).standard_normal((2, 32, 40, 3), np.float32), np.array([[32, 40], [20, 27]])

    def compute_gradients(runtime):
        def compute_objective(params):
            module, rngs = Detr(spec.architecture, runtime), {"dropout": jax.random.key(0)}
            outputs, _ = module.apply(variables | {"params": params}, images, sizes, rngs=rngs, mutable=["batch_stats"])
            return jnp.sin(outputs.logits).mean() + jnp.sin(outputs.boxes).mean()

        function = jax.jit(jax.grad(compute_objective), compiler_options=runtime.compiler_options)
        return flatten_variables(function(variables["params"]))

    actual, expected = compute_gradients(Runtime(training=True, cpu=True)), compute_gradients(Runtime(training=True))
    assert np.abs(expected["encoder/backbone/stem/kernel"]).max() > 1e-4
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-6, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("detector", tiny.DETECTORS)
@pytest.mark.parametrize(
    ("hardware", "dtype"),
    [("ampere", "auto"), ("ampere", "float32"), ("t4", "auto"), ("tpu", "auto"), ("tpu", "float32")],
)
def test_lowered_float32_products_have_full_precision(detector, hardware, dtype, monkeypatch):
    """At the default precision, a TPU rounds their operands to bfloat16 and an Ampere GPU to TF32."""
    # A callback cannot be lowered for a platform other than the current one.
    monkeypatch.setattr(
        jax, "pure_callback", lambda function, result, *arguments: jnp.zeros(result.shape, result.dtype)
    )
    method, task = tiny.get_method(detector), tiny.make_task(detector, microbatches=2, model__backbone__norm="batch")
    batch = make_batches(method, task, Shapes(0, 8)[:])(0)
    choose_runtime = functools.partial(simulation.choose_runtime, hardware, jax.devices(), dtype)
    step_arguments = make_abstract_state(method, task, choose_runtime().mesh), batch, 0, 1, 1e-4
    variables = prepare_inference_variables(task.spec.architecture, tiny.make_random_variables(task.spec))
    detect_arguments = variables, batch["pixels"][0], batch["sizes"][0], 0
    programs = [
        (functools.partial(train_step, method, task, choose_runtime(training=True, remat=True)), step_arguments),
        (functools.partial(detect_batch, method, task.spec, choose_runtime()), detect_arguments),
    ]
    is_bfloat16 = dtype == "auto" and hardware != "t4"
    for function, arguments in programs:
        with simulation.simulate(hardware):
            traced = jax.jit(function).trace(*arguments)
            text = traced.lower(lowering_platforms=("tpu" if hardware == "tpu" else "cuda",)).as_text()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution)\b(.*) : \(tensor<[\dx]*(\w+)>", text)
        assert {dtype for _, dtype in products} <= {"bf16", "f32"} and "stablehlo.convolution" in text
        assert any(dtype == "bf16" for _, dtype in products) == is_bfloat16
        assert all(("HIGHEST" in attributes) == (dtype == "f32") for attributes, dtype in products)
        assert ("CustomSPMDPartitioning" in text or "cudnn" in text) == (is_bfloat16 and hardware == "ampere")
    assert {leaf.dtype for leaf in traced.out_info[:2]} == {np.dtype("float32")}


@pytest.mark.parametrize("detector", tiny.DETECTORS)
def test_cpu_products_keep_the_default_precision(detector):
    """It is exact on a CPU, where HIGHEST selects much slower kernels."""
    method, spec = tiny.get_method(detector), tiny.make_task(detector).spec
    variables = prepare_inference_variables(spec.architecture, tiny.make_random_variables(spec))
    detect = jax.jit(functools.partial(detect_batch, method, spec, Runtime(cpu=True)))
    text = detect.lower(variables, np.zeros((1, 32, 32, 3), np.uint8), np.full((1, 2), 32), 0).as_text()
    assert "stablehlo.dot_general" in text and "HIGHEST" not in text
