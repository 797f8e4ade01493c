"""A run loses nothing to SIGKILL, signals, corrupt files, a full disk or a different command."""

import dataclasses
import os
import random
import resource
import shutil
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
import tiny

from common.errors import RunError, UserError
from common.system.files import read_json
from common.training.history import read_history
from common.training.run_directory import RunDirectory
from common.weights.tensors import read_tensors

pytestmark = pytest.mark.long
KILLS = int(os.environ.get("KILLS", 2))
STEPS = 30 * (KILLS + 2)
SETTINGS = {"steps": STEPS, "log_every": 1, "checkpoint_every": 5, "eval_every": 40, "ema": 0.9, "model__dropout": 0.1}


def start_training(name, workdir):
    return tiny.start_process(["-m", f"{name}_jax.main", *tiny.make_flags(**SETTINGS), f"--workdir={workdir}"])


def list_saved_steps(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/*") if path.name.isdigit())


def read_log(run):
    return [line | {"images_per_second": None} for line in read_history(run / "metrics.jsonl")]


def assert_same_run(run, uninterrupted):
    assert read_log(run) == read_log(uninterrupted) and [line["step"] for line in read_log(run)] == list(
        range(1, STEPS + 1)
    )
    for file in ("model/model.safetensors", "model/config.json", f"checkpoints/{STEPS}/extra/metadata"):
        assert read_content(run / file) == read_content(uninterrupted / file), file


def read_content(path):
    """Returns the file's bytes, or for a checkpoint's metadata the checksum of the state."""
    return read_json(path)["checksum"] if path.name == "metadata" else path.read_bytes()


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in tiny.DETECTORS]
)
def uninterrupted(request, tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    tiny.wait_for_exit(start_training(request.param, run))
    return request.param, run


def test_resume_after_sigkill_signal_and_full_disk_matches_uninterrupted_run(uninterrupted, tmp_path):
    name, expected_run = uninterrupted
    rng = random.Random(0)

    def start_and_wait_for_step(step):
        process = start_training(name, tmp_path)
        tiny.wait_until(lambda: max([0, *list_saved_steps(tmp_path)]) > step, process)
        return process

    for kill in range(KILLS):
        process = start_and_wait_for_step(max([0, *list_saved_steps(tmp_path)]))
        if kill % 2:
            time.sleep(rng.uniform(0, 0.3))
        else:  # During a save.
            tiny.wait_until(lambda: any(tmp_path.glob("checkpoints/*tmp*")), process)
            time.sleep(rng.uniform(0, 0.02))
        process.kill()
        tiny.wait_for_exit(process, -signal.SIGKILL)

    process, signal_number = (
        start_and_wait_for_step(list_saved_steps(tmp_path)[-1]),
        {"detr": signal.SIGTERM, "pix2seq": signal.SIGINT}[name],
    )
    process.send_signal(signal_number)
    output = tiny.wait_for_exit(process, 128 + signal_number)
    assert f"Saved step {list_saved_steps(tmp_path)[-1]:,}." in output

    # No file may grow past 50 kB, which the log stays under for a while and a checkpoint does not.
    before = list_saved_steps(tmp_path)
    limit = max(50_000, (tmp_path / "metrics.jsonl").stat().st_size + 10_000)
    process = start_training(name, tmp_path)
    tiny.wait_until(lambda: process.stdout.readline().startswith("Compiling"), process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    output = tiny.wait_for_exit(process, 1)
    assert "Cannot write" in output and "Traceback" not in output
    assert list_saved_steps(tmp_path)[-1] == before[-1]

    tiny.wait_for_exit(start_training(name, tmp_path))
    assert_same_run(tmp_path, expected_run)
    assert len(list_saved_steps(tmp_path)) == 2


def train_model(name, run, **changes):
    return tiny.get_package(name).train(tiny.make_config(name, **SETTINGS | changes), workdir=run)


def flip_one_bit(state):
    """Writes through TensorStore, since the files also hold unread bytes, at offsets that vary between saves."""
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{state}/"}).result()
    name = max(key.decode() for key in store.list().result() if key.endswith(b".kernel/.zarray"))
    kernel = tensorstore.open({"driver": "zarr"}, kvstore=store / name.removesuffix(".zarray")).result()
    values = kernel.read().result()
    values.view(np.uint32).flat[0] ^= 1
    kernel.write(values).result()


def truncate_files(state):
    for path in state.glob("*/d/*"):
        os.truncate(path, 1)


def change_logged_step(state):
    path = state.parent / "extra/metadata"
    path.write_text(path.read_text().replace(f'"step": {STEPS}', f'"step": {STEPS + 1}'))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [(flip_one_bit, "its checksum"), (change_logged_step, "its checksum"), (truncate_files, "")],
)
def test_corrupt_checkpoint_is_reported_and_previous_one_restored(uninterrupted, corrupt, cause, tmp_path):
    name, expected_run = uninterrupted
    run = shutil.copytree(expected_run, tmp_path / "run")
    shutil.rmtree(run / "eval")
    corrupt(run / f"checkpoints/{STEPS}/state")
    output = tiny.wait_for_exit(start_training(name, run))
    assert "Traceback" not in output
    assert f"step {STEPS} is corrupt ({cause}" in output and f"Resuming from step {STEPS - 5:,}" in output
    assert_same_run(run, expected_run)


def test_saved_model_has_highest_validation_ap(uninterrupted):
    _, run = uninterrupted
    best = max(line["AP"] for line in read_log(run) if "AP" in line)
    assert (
        read_json(run / "model/config.json")["validation"]["AP"] == best == read_json(run / "eval/metrics.json")["AP"]
    )


def test_resumed_run_keeps_better_saved_model(tmp_path):
    run = shutil.copytree(tiny.STORED / "detr", tmp_path / "run")
    shutil.rmtree(run / "eval")
    before, method = read_json(run / "model/config.json"), tiny.get_method("detr")

    def predict_wrong_boxes(*arguments):
        detections = method.predict(*arguments)
        return detections._replace(boxes=detections.boxes / 4)

    changed = dataclasses.replace(method, predict=predict_wrong_boxes)
    tiny.get_package("detr").train(tiny.load_stored_request("detr"), workdir=run, method=changed)
    assert (
        read_log(run)[-1]["AP"] < 0.01 < before["validation"]["AP"] and read_json(run / "model/config.json") == before
    )


def test_different_command_is_refused_without_changing_files(uninterrupted, reference, capsys):
    name, run = uninterrupted
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    train_model(name, run)
    assert "is finished" in capsys.readouterr().out
    with pytest.raises(UserError, match=f"steps was {STEPS} and is now 999"):
        train_model(name, run, steps=999)
    with pytest.raises(UserError, match="learning_rate was"):
        train_model(name, run, learning_rate=0.5)
    with pytest.raises(UserError, match="other images, labels or classes"):
        train_model(name, run, data=reference / "bccd_voc")
    with pytest.raises(UserError, match=f"it trains {name}"):
        train_model({"detr": "pix2seq", "pix2seq": "detr"}[name], run)
    with RunDirectory(str(run)).lock(), pytest.raises(UserError, match="Another run is writing"):
        train_model(name, run)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_non_finite_step_is_skipped_and_ten_in_a_row_raise(name, tmp_path, capsys):
    method, nan_filter = tiny.get_method(name), {"steps": lambda step: step == 2}

    def encode_with_factor(*arguments):
        return method.encode(*arguments) | {"factor": np.float32(1)}

    def compute_scaled_loss(task, outputs, targets, *rest):
        return {
            key: term * jnp.prod(targets["factor"]) for key, term in method.loss(task, outputs, targets, *rest).items()
        }

    def train_in(directory_name, steps):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("common.training.loop.prefetch_batches", yield_nan_batches)
            changed = dataclasses.replace(method, encode=encode_with_factor, loss=compute_scaled_loss)
            config = tiny.make_config(name, steps=steps, log_every=1, checkpoint_every=3)
            return tiny.get_package(name).train(config, workdir=tmp_path / directory_name, method=changed)

    def yield_nan_batches(batches, steps, *rest):
        for step in steps:
            batch = batches(step)
            batch["targets"]["factor"][0, 0] = np.nan if nan_filter["steps"](step) else 1
            yield batch

    train_in("once", 5)
    assert "Step 3 was skipped" in capsys.readouterr().out
    assert [line["skipped_steps"] for line in read_log(tmp_path / "once")] == [0, 0, 1, 0, 0]
    assert all(np.isfinite(value).all() for value in read_tensors(tmp_path / "once/model").values())
    nan_filter["steps"] = lambda step: step >= 2
    with pytest.raises(RunError, match=r"10 steps in a row.*learning_rate"):
        train_in("streak", 14)
    nan_filter["steps"] = lambda step: False
    assert all(np.isfinite(value).all() for value in train_in("streak", 14).variables.values())


def test_out_of_memory_error_names_config_keys(tmp_path):
    method = tiny.get_method("pix2seq")

    def compute_huge_loss(task, outputs, *rest):
        row = jnp.resize(jax.lax.stop_gradient(outputs.logits), 2**23)  # XLA aborts on the gradient of such a sort.
        return method.loss(task, outputs, *rest) | {"huge": jnp.sort(jnp.arange(2.0**23)[:, None] * row)[1, 1]}

    with pytest.raises(RunError, match=r"out of memory.*microbatches"):
        tiny.get_package("pix2seq").train(
            tiny.make_config("pix2seq"), workdir=tmp_path, method=dataclasses.replace(method, loss=compute_huge_loss)
        )
