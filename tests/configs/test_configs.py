"""Every shipped config traces a whole training step."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
import tiny

from common.config.loading import list_config_names
from common.config.overrides import set_key
from common.data.coco_classes import COCO_CLASSES
from common.data.shapes import Shapes
from common.errors import UserError
from common.model_factory import compute_variable_shapes
from common.runtime import Runtime, choose_runtime
from common.training.config_checks import require_matching_factors, require_read_keys
from common.training.preparation import make_batches
from common.training.resolution import resolve_task
from common.training.state import initialize_state, make_abstract_state
from common.training.step import compile_step, train_step


def make_step_arguments(method, task):
    state = make_abstract_state(method, task, choose_runtime(jax.devices()).mesh)
    return state, make_batches(method, task, Shapes(0, 8)[:])(0), 0, 1, 1e-4


@pytest.mark.parametrize(
    ("name", "config"), [(name, config) for name in tiny.DETECTORS for config in list_config_names(name)]
)
def test_shipped_config_traces_training_step(name, config):
    method, request = tiny.get_method(name), tiny.get_package(name).load_config(config)
    request.batch_size = 2
    task = resolve_task(method, request, None, COCO_CLASSES, Shapes(0, 8)[:])
    arguments = make_step_arguments(method, task)
    require_matching_factors(task, arguments[0].params | arguments[0].fixed)
    require_read_keys(method, task, {})
    step = functools.partial(train_step, method, task, Runtime(training=True, dtype=jnp.bfloat16))
    state, metrics = jax.eval_shape(step, *arguments)
    assert metrics["loss"].dtype == jnp.float32
    for name, before in arguments[0].params.items():
        assert (state.params[name].shape, state.params[name].dtype) == (before.shape, jnp.float32)


@pytest.mark.parametrize("key", ["lerning_rate", "model.querys", "loss.focal", "augment.mosaic", "top_p"])
def test_added_key_that_nothing_reads_is_refused(key):
    task = tiny.make_task("detr")
    with task.config.unlocked():
        set_key(task.config, key, 1)
    with pytest.raises(UserError, match=f"Nothing reads the config key {key}"):
        require_read_keys(tiny.get_method("detr"), task, compute_variable_shapes(tiny.get_method("detr"), task.spec))


def test_added_keys_that_the_spec_or_a_custom_loss_reads_are_accepted(tmp_path):
    method, request = tiny.get_method("detr"), tiny.make_config("detr")
    with request.unlocked():
        request.loss.scale, request.model.backbone.pool_padding = 2.0, "same"

    def scale_loss(task, *arguments):
        return {name: task.config.loss.scale * term for name, term in method.loss(task, *arguments).items()}

    with pytest.raises(UserError, match=r"key loss\.scale\."):
        tiny.get_package("detr").train(request, workdir=tmp_path)
    task = resolve_task(method, request, None, tiny.CLASSES, Shapes(0, 8)[:])
    require_read_keys(dataclasses.replace(method, loss=scale_loss), task, compute_variable_shapes(method, task.spec))


@pytest.mark.long
def test_remat_shrinks_the_compiled_step_and_keeps_its_result():
    method, results = tiny.get_method("pix2seq"), {}
    # A CPU always recomputes attention weights, so what remat can save here is the feed-forward layers' activations.
    deep = {"model__encoder__layers": 5, "model__encoder__hidden": 1024}
    task = tiny.make_task("pix2seq", model__encoder_kind="vit", model__patch_size=2, batch_size=1, **deep)
    _, *inputs = make_step_arguments(method, task)
    for remat in (False, True):
        runtime = choose_runtime(jax.devices(), training=True, remat=remat)
        state = initialize_state(method, task, runtime.mesh, tiny.make_random_variables(task.spec))
        step = compile_step(method, task, runtime, state)
        compiled = step.lower(state, *inputs).compile()
        results[remat] = (
            compiled.memory_analysis().temp_size_in_bytes,
            float(compiled(state, *inputs)[1]["gradient_norm"]),
        )
    assert results[True][0] < 0.7 * results[False][0] and results[True][1] == pytest.approx(results[False][1], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("detr", "loss.l1", -1),
        ("detr", "seed", None),
        ("detr", "steps", 2.5),
        ("detr", "optimizer.schedule", "cosine"),
        ("pix2seq", "sequence.per_picture", 0),
        ("pix2seq", "top_p", 2),
    ],
)
def test_invalid_value_is_refused_with_its_key(name, key, value):
    with pytest.raises(UserError, match=f"Bad value for config.{key}"):
        resolve_task(tiny.get_method(name), tiny.make_config(name, **{key: value}), None, tiny.CLASSES, Shapes(0, 8)[:])
