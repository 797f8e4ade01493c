"""The input pipeline's workers: what they receive, how much memory they use, and how they exit."""

import contextlib
import dataclasses
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tiny
from loky.backend.process import LokyProcess

from common.data import prefetch
from common.data.pipeline import Batches
from common.data.shapes import Shapes
from common.errors import RunError, UserError
from common.training.preparation import make_batches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are threads elsewhere")


class UnpicklableList(list):
    def __reduce__(self):
        raise AssertionError("a worker was sent the dataset")


def make_detr_batches(records):
    return make_batches(tiny.get_method("detr"), tiny.make_task("detr"), records)


def list_workers(pid=None):
    return [child for child in psutil.Process(pid).children() if "popen_loky" in " ".join(child.cmdline())]


def test_workers_share_a_bounded_number_of_buffers_outside_dev_shm(monkeypatch):
    task = tiny.make_task("detr", batch_size=7, microbatches=2, image_size=96, augment__recipe="detr")
    method, captured_value = tiny.get_method("detr"), np.float32(3)
    method = dataclasses.replace(
        method, encode=lambda *arguments: tiny.get_method("detr").encode(*arguments) | {"extra": captured_value}
    )
    batches, started_steps = make_batches(method, task, UnpicklableList(Shapes(0, 50)[:])), []
    batch_bytes = np.prod(batches.get_pixel_shape(batches.find_largest_shape()))
    expected, select_examples = [batches(step) for step in range(40)], Batches.select_examples
    monkeypatch.setattr(
        Batches, "select_examples", lambda *arguments: started_steps.append(arguments[1]) or select_examples(*arguments)
    )
    monkeypatch.setattr(prefetch, "PREFETCH_BYTES", 2.5 * batch_bytes)
    monkeypatch.setattr(prefetch, "TASK_BYTES", batch_bytes // 3)
    monkeypatch.setattr(prefetch, "MAX_WORKER_COUNT", 2)

    with contextlib.closing(prefetch.prefetch_batches(batches, range(40), 96)) as iterator:
        first_row = next(iterator)["pixels"][0, 0]  # A view keeps its buffer from being reused.
        for step in range(1, 39):
            np.testing.assert_equal(next(iterator), expected[step])  # A reused buffer holds stale pixels.
            assert max(started_steps) <= step + 1
        workers = list_workers()
        assert len(workers) == 2
        buffers = {
            line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:batch" in line
        }
        assert 2 <= len(buffers) <= 4
        mappings = [mapping for process in (psutil.Process(), *workers) for mapping in process.memory_maps()]
        assert sum(mapping.size for mapping in mappings if mapping.path.startswith("/dev/shm")) < batch_bytes
    np.testing.assert_array_equal(first_row, expected[0]["pixels"][0, 0])
    assert not any(worker.is_running() for worker in workers)


def test_workers_ignore_stop_signals_from_their_start(monkeypatch):
    batches, start_process = make_detr_batches(Shapes(0, 9)), LokyProcess.start

    def start_and_signal_process(process):
        start_process(process)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            os.kill(process.pid, signal_number)

    monkeypatch.setattr(LokyProcess, "start", start_and_signal_process)
    np.testing.assert_equal(list(prefetch.prefetch_batches(batches, range(2), 2)), [batches(0), batches(1)])


def test_error_in_a_worker_is_raised_in_the_parent(tmp_path):
    records = [dataclasses.replace(Shapes(0, 1)[0], picture=tmp_path / "deleted.jpg")]
    with pytest.raises(UserError, match=r"deleted\.jpg: the image is missing"):
        next(prefetch.prefetch_batches(make_detr_batches(records), range(9), 2))


def test_killed_worker_raises_run_error():
    iterator = prefetch.prefetch_batches(make_detr_batches(Shapes(0, 9)), range(999), 2)
    next(iterator)
    list_workers()[0].kill()
    with pytest.raises(RunError, match=r"config\.workers"):
        list(iterator)


@pytest.mark.parametrize(("spare_core_count", "expected"), [(0, 1), (8, 8), (96, 24)])
def test_default_worker_count_is_limited_by_cores_and_devices(monkeypatch, spare_core_count, expected):
    monkeypatch.setattr(prefetch, "count_spare_cores", lambda: spare_core_count)
    monkeypatch.setattr(prefetch.jax, "local_device_count", lambda: 2)
    assert prefetch.get_default_worker_count() == expected


@pytest.mark.long
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_script_without_main_guard_trains_and_leaves_no_workers(signal_number, tmp_path):
    config = 'tiny.make_config("pix2seq", steps=10**5, checkpoint_every=20, workers=2)'
    script = f'import tiny, pix2seq_jax\nprint("script ran")\npix2seq_jax.train({config}, workdir="run")'
    (tmp_path / "script.py").write_text(script)
    process = tiny.start_process(["script.py"], cwd=tmp_path)
    tiny.wait_until((tmp_path / "run/checkpoints/20").exists, process)
    workers = list_workers(process.pid)
    assert len(workers) == 2
    # Slurm sends SIGTERM to every process of a job, and the kernel's SIGKILL goes to only one.
    for pid in [process.pid] + [worker.pid for worker in workers if signal_number == signal.SIGTERM]:
        os.kill(pid, signal_number)
    output = tiny.wait_for_exit(process, 128 + signal_number if signal_number == signal.SIGTERM else -signal_number)
    assert output.count("script ran") == 1 and ("Saved step" in output) == (signal_number == signal.SIGTERM)
    assert not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers)
