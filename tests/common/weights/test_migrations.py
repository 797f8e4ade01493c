"""Run and model directories that a release wrote keep opening. tests/stored/README.md says how these were made."""

import dataclasses
import functools
import json
import shutil

import file_data
import numpy as np
import pytest
import tiny

from common.config.overrides import apply_overrides
from common.data.provenance import Provenance
from common.data.sources import open_dataset
from common.errors import UserError
from common.training.history import read_history
from common.training.run_directory import RunDirectory
from common.weights.sources import read_weights


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_stored_model_reproduces_its_score(name):
    expected = json.loads((tiny.STORED / name / "eval/metrics.json").read_text())
    actual = tiny.get_package(name).load(tiny.STORED / name / "model").evaluate("shapes")
    assert expected["AP50"] > 0.1 and actual["AP50"] == pytest.approx(expected["AP50"], abs=0.005)


@pytest.mark.parametrize("name", tiny.DETECTORS)
@pytest.mark.long
def test_stored_run_resumes_to_same_loss(name, tmp_path, capsys):
    run = shutil.copytree(tiny.STORED / name, tmp_path / "run")
    expected = read_history(run / "metrics.jsonl")
    shutil.rmtree(run / "eval")
    tiny.get_package(name).train(tiny.load_stored_request(name), workdir=run)
    actual = read_history(run / "metrics.jsonl")
    assert "Resuming from step" in capsys.readouterr().out
    assert actual[:-1] == expected[:-1] and actual[-1]["loss"] == pytest.approx(expected[-1]["loss"], rel=0.01)


@pytest.mark.parametrize(
    ("name", "resumed_step"),
    [("detr_files_v1", 390), ("detr_files_v2", 390), ("detr_files_v3", 390), ("pix2seq_finetune_v1", 290)],
)
def test_stopped_run_on_image_files_detects_evaluates_and_resumes(name, resumed_step, tmp_path, capsys):
    package = tiny.get_package(name.partition("_")[0])
    run, data = shutil.copytree(tiny.STORED / name, tmp_path / "run"), tmp_path / "data"
    file_data.write_dataset(data)
    expected, history = json.loads((run / "expected.json").read_text()), read_history(run / "metrics.jsonl")
    detector = package.load(run)
    images = [file_data.make_scene(100)[0], file_data.make_scene(101)[0].astype(np.uint16) * 100]
    for actual, rows in zip(detector(images, 0), expected["detections"], strict=True):
        np.testing.assert_allclose(np.c_[actual.boxes, actual.scores], rows, atol=1e-3)
    evaluation = detector.evaluate_dataset(open_dataset(data), None, skip_bad_files=False)
    assert [record.file_name for record in evaluation.records] == expected["held_out"]
    assert (evaluation.metrics["trained_on_images"], evaluation.metrics["validation_images"]) == (0, 4)

    package.train(tiny.load_stored_request(name), data=data, workdir=run)
    assert f"Resuming from step {resumed_step}" in capsys.readouterr().out
    assert read_history(run / "metrics.jsonl")[-1]["loss"] == pytest.approx(history[-1]["loss"], rel=0.01)


def test_resumed_run_keeps_its_original_defaults(tmp_path):
    def restore_task(directory, **changes):
        changes = {"epochs": 10, "eval_every": 126} | changes
        request, run = (
            apply_overrides(tiny.get_package("detr").load_config("finetune"), changes),
            RunDirectory(directory),
        )
        return run.restore_task(tiny.get_method("detr"), request, run.read_record())

    assert restore_task(tiny.STORED / "detr_finetune", learning_rate=2e-4).settings.learning_rate == 2e-4
    task = restore_task(tiny.STORED / "detr_finetune")
    assert (task.config.learning_rate, task.config.loss.classes, task.config.steps) == (2e-4, 1, 505)
    assert dict(task.config.optimizer.factors) == {"backbone": 0.25, "class_head": 10}
    with pytest.raises(UserError, match=r"learning_rate was 0.0002 and is now 0.0003"):
        restore_task(tiny.STORED / "detr_finetune", learning_rate=3e-4)

    # In a later run, the old default is the user's own choice, and leaving it out is another command.
    request = apply_overrides(tiny.get_package("detr").load_config("finetune"), {"epochs": 10, "eval_every": 126})
    provenance, data = Provenance.from_splits([], []), {"data_fingerprint": "", "examples": None}
    RunDirectory(str(tmp_path)).write_record(apply_overrides(request, {"learning_rate": 2e-4}), task, provenance, data)
    with pytest.raises(UserError, match=r"learning_rate was 0.0002 and is now 0.0001"):
        restore_task(tmp_path)


def test_key_added_after_the_start_does_not_apply_to_a_resumed_run(capsys):
    request, run = tiny.load_stored_request("detr_files_v2"), RunDirectory(str(tiny.STORED / "detr_files_v2"))
    with request.unlocked():
        request.augment.mosaic = 0.5
    task = run.restore_task(tiny.get_method("detr"), request, run.read_record())
    assert "mosaic" not in task.config.augment and "augment.mosaic" in capsys.readouterr().out


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_saved_model_stores_every_field(name, tmp_path):
    detector = tiny.get_package(name).load(tiny.STORED / name)
    detector.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for section in ("preprocessing", "architecture"):
        assert list(config[section]) == [field.name for field in dataclasses.fields(getattr(detector.spec, section))]
    assert (
        config["preprocessing"]["sixteen_bit"] == "divide"
        and tiny.get_package(name).load(tmp_path).spec == detector.spec
    )
    assert tiny.make_task(name, pretrained=read_weights(tmp_path, None)).spec.preprocessing.sixteen_bit == "stretch"


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(
    ("file", "section"),
    [
        *(("model/config.json", name) for name in ("", "preprocessing", "architecture.encoder", "decoding", "classes")),
        *(("config.json", name) for name in ("", "config.augment", "spec", "spec.architecture")),
    ],
)
def test_unknown_stored_field_is_refused(version, file, section, tmp_path):
    run = shutil.copytree(tiny.STORED / f"detr_files_v{version}", tmp_path / "run")
    content = json.loads((run / file).read_text())
    functools.reduce(dict.get, filter(None, section.split(".")), content)["novel"] = 1
    (run / file).write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"does not know.*novel"):
        if file == "config.json":
            tiny.get_package("detr").train(
                tiny.load_stored_request(f"detr_files_v{version}"), data="shapes", workdir=run
            )
        else:
            tiny.get_package("detr").load(run)


def test_newer_formats_are_refused(tmp_path):
    run = shutil.copytree(tiny.STORED / "detr", tmp_path / "run")
    for path in (run / "config.json", run / "model/config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 4}))
    with pytest.raises(UserError, match=r"format version 4.*Upgrade"):
        tiny.get_package("detr").load(run)
    with pytest.raises(UserError, match=r"format version 4.*Upgrade"):
        tiny.get_package("detr").train(tiny.load_stored_request("detr"), workdir=run)
