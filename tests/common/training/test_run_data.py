"""A run records its images, for its scores and for resuming."""

import json
import os
import shutil

import file_data
import numpy as np
import pytest
import tiny
from PIL import Image

from common.cli.main import main
from common.config.overrides import apply_overrides
from common.data.sources import open_dataset
from common.data.splits import read_training_data
from common.errors import UserError
from common.training.preparation import prepare_new_run

pytestmark = pytest.mark.xdist_group("run_data")
CORRUPT_NAME, LATIN1_NAME = "corrupt.png", os.fsdecode(b"caf\xe9.ppm")


def train_model(workspace, **changes):
    config = tiny.make_config("detr", steps=2, skip_bad_files=True, workers=1)
    return tiny.get_package("detr").train(
        config, **{"data": workspace / "data", "workdir": workspace / "run"} | changes
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished run on 24 unsplit images, a 25th that is corrupt in its middle, and names that are not UTF-8."""
    root = tmp_path_factory.mktemp("trained")
    data = file_data.write_dataset(root / "data")
    for path in list(data.glob("[0-9]*")):
        path.rename(path.with_name(LATIN1_NAME[:4] + path.name))
    file_data.write_example(data / CORRUPT_NAME, *file_data.make_scene(99))
    Image.effect_noise((32, 32), 50).save(data / CORRUPT_NAME)
    content = (data / CORRUPT_NAME).read_bytes()
    (data / CORRUPT_NAME).write_bytes(content[:100] + bytes(200) + content[300:])
    with pytest.raises(UserError, match=r"corrupt\.png.*truncated or corrupt"):
        train_model(root, skip_bad_files=False)
    train_model(root)
    return root


@pytest.fixture
def workspace(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved")


def run_eval(workspace, *arguments, weights="run"):
    paths = {"weights": weights, "data": "data", "output": "out"}
    flags = [f"--{flag}={workspace / name}" for flag, name in paths.items()]
    assert main("detr", ["--mode=eval", "--config.skip_bad_files", *flags, *arguments]) == 0
    return json.loads((workspace / "out/metrics.json").read_text()), (workspace / "out/report.html").read_text()


def test_eval_defaults_to_held_out_images_and_counts_training_images(workspace, capsys):
    expected = json.loads((workspace / "run/eval/metrics.json").read_text())
    assert (expected["images"], expected["trained_on_images"]) == (4, 0)
    detector = tiny.get_package("detr").load(workspace / "run")
    detector.save(workspace / "saved")
    assert run_eval(workspace)[0] == expected == detector.evaluate(workspace / "data", "val", skip_bad_files=True)
    assert "The model trained on" not in capsys.readouterr().out

    (workspace / "data/classes.txt").write_text("disk\nsquare\ntriangle")
    metrics, report = run_eval(workspace, "--split=all", "--threshold=0.123", weights="saved")
    assert (metrics["images"], metrics["trained_on_images"], metrics["validation_images"]) == (24, 20, 4)
    assert metrics["unmatched_classes"] == {"model": ["disc"], "data": ["disk"]}
    for text in (report, capsys.readouterr().out):
        assert "trained on 20 of these 24 images" in text and "score 0: disk." in text and "not scored: disc." in text
    assert "The score threshold 0.123 gives" in report


def test_report_uses_the_models_threshold_on_test_images(workspace):
    for index in range(4):
        file_data.write_example(workspace / f"data/test/{index}.ppm", *file_data.make_scene(index + 50))
    shutil.copytree(tiny.STORED / "detr_files_v2/model", workspace / "stored")
    metrics, report = run_eval(workspace, "--split=test", weights="stored")
    threshold = json.loads((workspace / "stored/config.json").read_text())["threshold"]
    assert metrics["AP50"] > 0 and f"The score threshold {threshold:.3f} gives" in report


@pytest.mark.parametrize("version", [1, 2])
def test_fine_tuning_holds_out_images_that_the_starting_weights_have_not_seen(version, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "common.training.preparation.initialize_variables", lambda method, spec, seed: tiny.make_random_variables(spec)
    )
    pretrained, dataset = tiny.STORED / f"detr_files_v{version}", open_dataset(file_data.write_dataset(tmp_path))
    request = apply_overrides(tiny.load_stored_request(pretrained.name), {"weights": pretrained, "seed": 5})
    data = read_training_data(dataset, skip_bad_files=False)
    _, splits, _, _ = prepare_new_run(tiny.get_method("detr"), request, dataset, data)
    assert [record.file_name for record in splits.val] == json.loads((pretrained / "expected.json").read_text())[
        "held_out"
    ]
    _, _, provenance, _ = prepare_new_run(tiny.get_method("detr"), request, dataset, data._replace(train=splits.val))
    assert all(map(provenance.was_trained_on, data.train))


@pytest.mark.parametrize("is_finished", [True, False])
def test_same_labels_with_other_pixels_are_another_run(workspace, is_finished):
    if not is_finished:
        shutil.rmtree(workspace / "run/eval")
    pixels, objects = file_data.make_scene(5)
    pixels[16, 16] ^= np.uint8(1)
    file_data.write_example(workspace / f"data/{LATIN1_NAME[:4]}05.ppm", pixels, objects)
    with pytest.raises(UserError, match="holds another run: its data"):
        train_model(workspace)


def test_run_resumes_after_bad_images_are_deleted(workspace, capsys):
    for path in (workspace / "data").glob("corrupt.*"):
        path.unlink()
    train_model(workspace, skip_bad_files=False)
    assert "is finished" in capsys.readouterr().out

    shutil.rmtree(workspace / "run/eval")
    for path in (workspace / "data").glob("*05.*"):  # As if it had become corrupt during the run.
        path.unlink()
    with pytest.raises(UserError, match="skip_bad_files=True resumes"):
        train_model(workspace, skip_bad_files=False)
    train_model(workspace)
    output = capsys.readouterr().out
    assert "1 of the run's 24 images" in output and "Resuming from step 2" in output


def test_validation_on_training_images_is_reported(tmp_path, capsys):
    file_data.write_dataset(tmp_path / "data", 4)
    train_model(tmp_path)
    assert "(trained on 4 of these 4 images)" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/eval/metrics.json").read_text())["trained_on_images"] == 4
    assert "trained on 4 of these 4 images" in (tmp_path / "run/report.html").read_text()
