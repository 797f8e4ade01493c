"""Training and inference fit themselves to the memory that the devices report."""

import functools
import math
import re

import jax
import numpy as np
import pytest
import simulation
import tiny

from common.data.shapes import Shapes
from common.system.files import read_json
from common.training import memory
from common.training.history import read_history
from common.training.preparation import make_batches
from common.training.state import make_abstract_state


def make_plan(free_bytes, **changes):
    method, task = tiny.get_method("pix2seq"), tiny.make_task("pix2seq", **{"batch_size": 32} | changes)
    runtime = simulation.choose_runtime("tpu", jax.devices(), training=True)
    state = make_abstract_state(method, task, runtime.mesh)
    return memory.plan_step(method, task, runtime, state, make_batches(method, task, Shapes(0, 8)[:]), free_bytes)


@pytest.fixture
def compiled_plans(monkeypatch):
    """Replaces the compiler's figure by 10 MB a row, or 2 MB with remat. Lists the (rows, remat) that it is asked."""
    plans = []

    def measure_program(program):
        plans.append((program.args_info[0][1]["sizes"].shape[1], "optimization_barrier" in program.as_text()))
        return plans[-1][0] * (2e6 if plans[-1][1] else 10e6)

    monkeypatch.setattr(memory, "measure_program_memory", measure_program)
    return plans


@pytest.mark.parametrize(
    ("free_bytes", "changes", "expected", "compile_count"),
    [
        (400e6, {}, (1, False), 1),
        (50e6, {}, (8, False), 2),
        (5e6, {"batch_size": 5}, (3, True), 3),
        (50e6, {"model__backbone__norm": "batch"}, (2, True), 3),  # Batch norm keeps 16 examples.
        (50e6, {"model__backbone__norm": "batch", "remat": False}, (8, False), 2),
        (50e6, {"microbatches": 2}, (2, True), 2),
        (1, {}, (32, True), 1),
        (1, {"microbatches": 2, "remat": False}, (2, False), 0),
        (None, {}, (1, False), 0),
    ],
)
def test_plan_is_the_fastest_that_fits_and_keeps_user_settings(
    compiled_plans, free_bytes, changes, expected, compile_count
):
    plan = make_plan(free_bytes, **changes)
    assert (plan.batches.microbatches, plan.remat) == expected and len(compiled_plans) == compile_count
    assert plan.batches(0)["sizes"].any((1, 2)).all(), "an empty microbatch would reset batch norm's statistics"


def test_program_that_the_compiler_refuses_does_not_fit():
    class Program:
        def __init__(self, message):
            self.message = message

        def compile(self):
            raise jax.errors.JaxRuntimeError(self.message)

    assert memory.measure_program_memory(Program("RESOURCE_EXHAUSTED: Ran out of memory in hbm")) == math.inf
    with pytest.raises(jax.errors.JaxRuntimeError):
        memory.measure_program_memory(Program("INTERNAL: a bug"))


@pytest.mark.long
def test_training_prints_its_plan_compiles_it_once_and_keeps_the_losses(tmp_path, monkeypatch, capsys, caplog):
    def train_with_memory(name, free_bytes):
        monkeypatch.setattr("common.training.loop.get_free_memory", lambda: free_bytes)
        with simulation.simulate("t4"), jax.log_compiles():
            tiny.get_package("detr").train(
                tiny.make_config("detr", batch_size=16, log_every=1), workdir=tmp_path / name
            )
        microbatches = re.search(r"microbatches=(\d+).* remat=False need", capsys.readouterr().out)[1]
        return int(microbatches), [line["loss"] for line in read_history(tmp_path / name / "metrics.jsonl")]

    measured, measure = [], memory.measure_program_memory
    monkeypatch.setattr(memory, "measure_program_memory", lambda step: measured.append(measure(step)) or measured[-1])
    microbatches, expected = train_with_memory("large", 10**9)
    assert microbatches == 1 and caplog.text.count("Finished XLA compilation of jit(train_step)") == 1
    microbatches, actual = train_with_memory("small", int(measured[0] / 2))
    assert microbatches > 1 and measured[-1] < measured[0] / 2
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert read_json(tmp_path / "small/config.json")["config"]["microbatches"] is None  # Other devices choose anew.


def test_inference_halves_its_batch_until_it_fits(monkeypatch):
    images, batch_sizes = [record.picture() for record in Shapes(1, 8)], []
    detector = tiny.get_package("detr").load(tiny.STORED / "detr")
    expected, function = detector(images, 0), detector.predictor.jitted_detect_batch

    @functools.wraps(function)
    def record_batch_size(variables, pixels, *arguments, **options):
        batch_sizes.append(len(pixels))
        return function(variables, pixels, *arguments, **options)

    record_batch_size.lower, detector.predictor.jitted_detect_batch = function.lower, record_batch_size
    monkeypatch.setattr("common.inference.predictor.get_free_memory", lambda: 10**9)
    detector(images, 0)
    [required_bytes] = detector.predictor._program_bytes.values()
    monkeypatch.setattr("common.inference.predictor.get_free_memory", lambda: 0.7 * required_bytes)
    actual = detector(images, 0)
    assert batch_sizes == [8, 4, 4]
    np.testing.assert_allclose([one.scores for one in actual], [one.scores for one in expected], atol=1e-5)
