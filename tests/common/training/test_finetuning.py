"""The automatic settings and behavior of `finetune`."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image

from common.data.records import Record
from common.data.resize_cache import cache_resized_images
from common.data.shapes import Shapes
from common.runtime import Runtime, choose_runtime
from common.training.history import read_history
from common.training.preparation import make_batches
from common.training.resolution import resolve_task
from common.training.state import initialize_state
from common.training.step import train_step
from common.weights.sources import read_weights


def make_record(source, height, width, side, count):
    corners = np.random.default_rng(count).random((count, 2)) * [width - side, height - side]
    boxes, no_flags = np.hstack([corners, corners + side]), np.zeros(count, bool)
    return Record(
        0, "a.jpg", source, height, width, boxes, np.zeros(count, int), no_flags, no_flags, np.full(count, side**2)
    )


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_automatic_size_steps_and_capacity_follow_dataset(name):
    method, request = tiny.get_method(name), tiny.get_package(name).load_config("finetune")
    pretrained = read_weights(tiny.STORED / "detr", method.import_official)

    def resolve_for(side, image_count=250, object_count=5):
        return resolve_task(
            method, request, pretrained, tiny.CLASSES, [make_record("", 3000, 4000, side, object_count)] * image_count
        )

    tasks = [resolve_for(side) for side in (1500, 225, 20)]
    assert [task.spec.preprocessing.size for task in tasks] == [384, 480, 800]  # 225 becomes 36 pixels at 480.
    assert tasks[0].config.steps == tasks[1].config.steps > tasks[2].config.steps
    assert resolve_for(1500, image_count=1000).config.steps == pytest.approx(2 * tasks[0].config.steps, abs=1)
    crowded = resolve_for(100, object_count=150).spec.architecture
    assert (crowded.queries if name == "detr" else crowded.max_objects) > 150


def test_minority_class_of_small_objects_raises_image_size():
    def choose_size(small_count):
        small = dataclasses.replace(make_record("", 3000, 4000, 225, 1), labels=np.array([1]))
        records = [make_record("", 3000, 4000, 1500, 30)] * 20 + [small] * small_count
        task = resolve_task(
            tiny.get_method("detr"), tiny.get_package("detr").load_config("finetune"), None, tiny.CLASSES, records
        )
        return task.spec.preprocessing.size

    assert (choose_size(2), choose_size(20)) == (384, 480)


@pytest.mark.long
def test_run_stops_early_without_improvement(tmp_path, capsys):
    settings = {"weights": tiny.STORED / "detr", "image_size": 32, "steps": 50, "eval_every": 1, "learning_rate": 0}
    tiny.get_package("detr").train("finetune", data="shapes", workdir=tmp_path, patience=2, **settings)
    assert [line["step"] for line in read_history(tmp_path / "metrics.jsonl")] == [1, 2, 3]
    assert "Stopping early" in capsys.readouterr().out and (tmp_path / "eval/metrics.json").exists()


def test_model_variables_are_exponential_moving_average():
    method, task = tiny.get_method("pix2seq"), tiny.make_task("pix2seq", ema=0.2, model__backbone__frozen_stages=1)
    batch = make_batches(method, task, Shapes(0, 8))(0)
    step, initial = (
        jax.jit(functools.partial(train_step, method, task, Runtime())),
        tiny.make_random_variables(task.spec),
    )
    state, expected = initialize_state(method, task, choose_runtime(jax.devices()).mesh, initial), dict(initial)
    for step_number, decay in enumerate((1 / 10, 2 / 11, 0.2, 0.2), 1):
        state, _ = step(state, batch, 0, step_number, 0.1)
        expected |= {name: decay * expected[name] + (1 - decay) * value for name, value in state.params.items()}
    assert state.fixed and state.get_model_variables().keys() == expected.keys()
    for name, value in state.get_model_variables().items():
        np.testing.assert_allclose(value, expected[name], atol=1e-6)


def test_resize_cache_gives_same_batch_as_original_image(tmp_path):
    pixels = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # As a phone stores an upright image.
    pixels.resize((1200, 800)).save(tmp_path / "a.jpg", exif=exif)
    records, task = [make_record(tmp_path / "a.jpg", 1200, 800, 200, 3)], tiny.make_task("detr", image_size=96)
    batches = make_batches(tiny.get_method("detr"), task, records)
    small = cache_resized_images(records, task.spec.preprocessing, batches.augmentation.max_zoom, tmp_path / "cache")
    expected, actual = batches(0), dataclasses.replace(batches, records=small)(0)
    with Image.open(small[0].picture) as copy:
        assert copy.size == (97, 145)
    np.testing.assert_equal(actual["targets"], expected["targets"])
    assert np.abs(actual["pixels"].astype(int) - expected["pixels"]).mean() < 1.5
