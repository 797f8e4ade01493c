"""No command replaces a file that it did not write, or mixes its results with another command's."""

import json
import os
import shutil
import signal
from unittest import mock

import file_data
import pytest
import tiny
from PIL import Image

from common.cli import modes
from common.cli.main import main
from common.errors import RunError, UserError
from common.inference.detections import Detections
from common.system.files import write_atomic
from common.system.outputs import OutputDirectory

RUN = tiny.STORED / "detr_files_v2"
COMMANDS = {
    "check": ["--mode=check", "--data=data"],
    "eval": ["--mode=eval", "--weights=run", "--data=data"],
    "predict": ["--mode=predict", "--weights=run", "--input=data", "--threshold=0"],
    "export": ["--mode=export", "--weights=run"],
}


@pytest.fixture(scope="module")
def detector():
    return tiny.get_package("detr").load(RUN, batch_size=1)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, detector):
    """A working directory with `data` and a stopped `run`. The commands share one detector, which compiles once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(modes, "load_detector", lambda *_: detector)
    file_data.write_dataset(tmp_path / "data", 3)
    shutil.copytree(RUN, tmp_path / "run")


def run_command(name, output, *arguments):
    return main("detr", [*COMMANDS[name], f"--output={output}", *arguments])


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def list_visible_files(directory):
    return {name for name in read_tree(directory) if not name.startswith(".")}


def read_predicted_names(directory):
    return {entry["file_name"] for entry in json.loads((directory / "detections.json").read_bytes())}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict", "pictures/00.ppm"),
        ("predict", "pictures"),
        ("predict", "detections.json"),
        ("eval", "report.html"),
        ("check", "annotations_all.json"),
        ("export", "config.json"),
    ],
)
def test_command_does_not_replace_a_user_file(tmp_path, capsys, command, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user content")
    original_files = read_tree(tmp_path)
    assert run_command(command, ".") == 2
    assert name in capsys.readouterr().err
    assert read_tree(tmp_path) == original_files


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("output", ["run", "run/eval", "run/model", "link/eval/below", "data/classes.txt/x", "x" * 300])
def test_run_and_unwritable_directories_are_rejected_before_inference(tmp_path, monkeypatch, command, output):
    (tmp_path / "link").symlink_to("run")
    monkeypatch.setattr("common.inference.predictor.Predictor.predict_batch", None)
    original_files = read_tree(tmp_path)
    assert run_command(command, output) == 2 and read_tree(tmp_path) == original_files


def test_results_replace_previous_results_and_keep_user_files(tmp_path):
    expected = {
        "eval": {"detections.json", "detections.jpg", "metrics.json", "report.html"},
        "predict": {"detections.json", *(f"pictures/0{index}.ppm" for index in range(3))},
        "check": {"summary.json", "samples.jpg", "annotations_all.json"},
    }
    output = tmp_path / "run/results"
    output.mkdir()
    (output / "notes.txt").write_text("user content")
    for command in ("eval", "eval", "predict", "predict", "check", "check", "eval"):
        assert run_command(command, output) == 0 and list_visible_files(output) == expected[command] | {"notes.txt"}
    assert not (output / "pictures").exists()
    (output / "report.html").write_text("edited")
    assert (run_command("eval", output), run_command("predict", output)) == (2, 0)
    assert (output / "report.html").read_text() == "edited"


def test_predict_skips_images_that_commands_wrote(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "run/model/preview.png")
    assert (run_command("eval", "a"), run_command("check", "b"), run_command("predict", "c")) == (0, 0, 0)
    for _ in range(2):
        assert run_command("predict", "out", "--input=.") == 0
        assert read_predicted_names(tmp_path / "out") == {f"data/0{index}.ppm" for index in range(3)}


def test_save_replaces_only_a_saved_model(tmp_path, monkeypatch, detector):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    tiny.get_package("pix2seq").load(tiny.STORED / "pix2seq").save("~/model")
    detector.save("~/model")
    assert tiny.get_package("detr").load("~/model").spec == detector.spec and not (tmp_path / "~").exists()
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.json").write_text("{}")
    original_files = read_tree(tmp_path)
    for directory in ("project", "run", "run/model"):
        with pytest.raises(UserError, match=directory):
            detector.save(directory)
    assert run_command("predict", "~/model") == 2 and read_tree(tmp_path) == original_files


def test_training_rejects_an_output_directory_and_entries_of_another_run(tmp_path, capsys):
    assert run_command("check", "out") == 0
    for workdir in ("out", "run/eval"):
        assert main("detr", [*tiny.make_flags(), f"--workdir={workdir}"]) == 2
        assert workdir in capsys.readouterr().err


def test_manifest_cannot_name_files_outside_its_directory(tmp_path):
    OutputDirectory(tmp_path / "out", "results").write_files([("a", (tmp_path / "data/00.txt").read_bytes())])
    manifest = tmp_path / "out/.outputs.0"
    manifest.write_text(manifest.read_text().replace('"a"', '"../data/00.txt"') + '["truncated')
    assert run_command("check", "out") == 0 and (tmp_path / "data/00.txt").exists()


def test_files_of_an_interrupted_write_remain_replaceable(tmp_path):
    def write_version(content):
        OutputDirectory(output, "save").write_files([("a", content), ("b", content)])

    def write_unless_b(path, content):
        if path.name == "b":
            raise RunError("The disk is full.")
        write_atomic(path, content)

    output = tmp_path / "out"
    write_version(b"1")
    with mock.patch("common.system.outputs.write_atomic", write_unless_b), pytest.raises(RunError):
        write_version(b"2")
    assert [(output / name).read_bytes() for name in "ab"] == [b"2", b"1"]
    write_version(b"3")
    assert [(output / name).read_bytes() for name in "ab"] == [b"3", b"3"]


@pytest.mark.parametrize("signal_count", [1, 2])
def test_predict_writes_completed_detections_after_sigint(tmp_path, monkeypatch, signal_count):
    filter_by_score, calls = Detections.filter_by_score, []

    def interrupt_second_image(self, threshold):
        calls.append(1)
        if len(calls) == 2:
            for _ in range(signal_count):
                signal.raise_signal(signal.SIGINT)
        return filter_by_score(self, threshold)

    monkeypatch.setattr(Detections, "filter_by_score", interrupt_second_image)
    assert run_command("predict", "out") == 130
    expected = {"00.ppm", "01.ppm"} if signal_count == 1 else {"00.ppm"}
    assert read_predicted_names(tmp_path / "out") == expected == list_visible_files(tmp_path / "out/pictures")


def test_predict_handles_unusual_file_names_and_encodings(tmp_path):
    names = {os.fsdecode(b"caf\xe9.jpg"): {}, "x" * 251 + ".png": {}, "lzw.tif": {"compression": "tiff_lzw"}}
    names["fax.tif"] = {"compression": "group4"}
    (tmp_path / "images").mkdir()
    for name, options in names.items():
        Image.new("1" if name == "fax.tif" else "RGB", (32, 32)).save(tmp_path / "images" / name, **options)
    for _ in range(2):
        assert run_command("predict", "out", "--input=images") == 0
    assert read_predicted_names(tmp_path / "out") == names.keys() == list_visible_files(tmp_path / "out/pictures")


def test_predict_writes_the_expected_files_for_tiff_inputs(reference, tmp_path):
    case = reference / "user_cases/predict_tiff_crash"
    assert run_command("predict", "out", f"--input={case / 'data'}") == 0
    assert list_visible_files(tmp_path / "out") == set(json.loads((case / "expected.json").read_text())["writes"])
