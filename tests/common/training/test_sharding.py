"""The same numbers on any devices and processes. Devices are simulated, and processes meet on loopback."""

import json

import numpy as np
import pytest
import tiny

from common.training.history import read_history

SCRIPT = tiny.ROOT / "tests/support/one_step.py"
LAYOUTS = {  # Processes, devices in each, and what they compute.
    "1 device": (1, 1, "plain,frozen"),
    "2 devices": (1, 2, "plain,microbatches"),
    "8 devices": (1, 8, "plain,fsdp"),
    "2 processes": (2, 2, "fsdp"),
}
pytestmark = [pytest.mark.long, pytest.mark.xdist_group("devices")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    actual = {}
    for layout, (processes, devices, variants) in LAYOUTS.items():
        output, address = tmp_path_factory.mktemp("step") / "results.json", tiny.get_free_address()
        jobs = [[address, rank] for rank in range(processes)] if processes > 1 else [[]]
        for process in [tiny.start_process([SCRIPT, output, variants, *job], devices) for job in jobs]:
            tiny.wait_for_exit(process)
        actual[layout] = json.loads(output.read_text())
    return actual


@pytest.mark.parametrize("name", tiny.DETECTORS)
@pytest.mark.parametrize(
    ("layout", "variant"),
    [(layout, variant) for layout in list(LAYOUTS)[1:] for variant in LAYOUTS[layout][2].split(",")],
)
def test_loss_and_gradient_match_one_device(results, name, layout, variant):
    actual = results[layout][name][variant]
    expected = results["1 device"][name]["frozen" if variant == "microbatches" else "plain"]
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    error = np.linalg.norm(np.subtract(actual["gradient"], expected["gradient"]))
    assert error < 1e-5 * np.linalg.norm(expected["gradient"])
    assert (actual["sharded"] > 10) == (variant == "fsdp")


@pytest.mark.parametrize("name", tiny.DETECTORS)
@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
def test_evaluation_of_21_images_matches_one_device(results, name, layout):
    actual, expected = (results[key][name]["evaluation"] for key in (layout, "1 device"))
    assert expected["AP"] > 0.02 and actual["AP"] == pytest.approx(expected["AP"], abs=1e-6)
    assert actual["images"] == expected["images"] and set(actual["images"]) == set(range(21))


def test_matcher_callback_gets_only_its_devices_image(results):
    step = results["8 devices"]["detr"]["plain"]
    [callback] = step["callbacks"]
    assert "s32[1,1,5]" in callback  # One layer, one image of the eight, five objects.
    assert step["gathers"] == 0


def start_job(name, workdirs, **changes):
    command = [
        "-m",
        f"{name}_jax.main",
        *tiny.make_flags(**changes),
        f"--coordinator={tiny.get_free_address()}",
        "--processes=2",
    ]
    return [
        tiny.start_process([*command, f"--process_id={rank}", f"--workdir={workdir}"])
        for rank, workdir in enumerate(workdirs)
    ]


def test_hosts_without_shared_workdir_are_refused(tmp_path):
    for process in start_job("detr", [tmp_path / "a", tmp_path / "b"]):
        assert "do not share" in tiny.wait_for_exit(process, 2)


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_killed_process_fails_job_and_run_resumes_on_other_devices(name, tmp_path):
    settings = {"steps": 300, "log_every": 1, "checkpoint_every": 10}
    first, second = start_job(name, [tmp_path] * 2, **settings)
    tiny.wait_until(lambda: (tmp_path / "checkpoints/10").exists(), first)
    second.kill()
    second.communicate()
    tiny.wait_until(lambda: first.poll() is not None)
    assert first.poll() not in (None, 0)
    first.communicate()

    command = ["-m", f"{name}_jax.main", *tiny.make_flags(**settings), f"--workdir={tmp_path}", "--config.fsdp=True"]
    assert "Resuming from step" in tiny.wait_for_exit(tiny.start_process(command, device_count=3))
    assert [line["step"] for line in read_history(tmp_path / "metrics.jsonl")] == list(range(1, 301))
