"""The command line, from flags to files."""

import dataclasses
import importlib.metadata
import json
import runpy
import shutil
from unittest import mock

import numpy as np
import pytest
import tiny
from PIL import Image

from common.cli.main import main
from common.data.sources import open_dataset
from common.detector import Detector
from common.nn.backbones import registry
from common.training.history import read_history
from common.training.preparation import make_batches
from common.training.resolution import resolve_task

CUSTOM_CONFIG = """
import dataclasses
import tiny
from detr_jax.method import METHOD
from detr_jax.model import DetrArchitecture

@dataclasses.dataclass(frozen=True)
class CustomArchitecture(DetrArchitecture):
    version: int = 2

def get_config(variant):
    return tiny.make_config("detr", steps=int(variant))

def get_method():
    exports = {"name": lambda detector: [("name.txt", detector.method.name.encode())]}
    return dataclasses.replace(METHOD, name="custom_detr", architecture=CustomArchitecture, exports=exports)
"""
BACKBONE_FILE = """
import dataclasses
import flax.linen as nn
from common.nn.backbones.base import BackboneModule
from common.nn.backbones.registry import register_backbone
from common.spec import BackboneConfig

@dataclasses.dataclass(frozen=True)
class PatchConfig(BackboneConfig):
    kind: str = "patches"
    stride = size_divisor = 8

@register_backbone(PatchConfig)
class PatchBackbone(BackboneModule):
    @nn.compact
    def __call__(self, images, sizes):
        return nn.Conv(4, (8, 8), strides=8)(images)
"""


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory, spec = tmp_path_factory.mktemp("model"), tiny.make_task("detr").spec
    Detector(tiny.get_method("detr"), spec, tiny.make_random_variables(spec)).save(directory)
    return directory


@pytest.mark.parametrize(
    ("name", "command", "expected"),
    [
        ("detr", "--config shaeps", "no config 'shaeps'"),
        ("detr", "--config shapes --config.batchsize=4", "Did you mean batch_size"),
        ("detr", "--config shapes --config.flip=false", "augment.flip"),
        ("detr", "--config shapes --config.steps=many", "config.steps"),
        ("detr", "--config shapes --config.batch_size=0", "config.batch_size"),
        ("detr", "--config shapes --config.dtype=half", "config.dtype"),
        ("detr", "--config shapes --config.model.encoder.heads=5", "5 heads"),
        ("detr", "--config shapes --config.augment.recipe=mosaic", "config.augment.recipe"),
        ("detr", "--config shapes --epochs 3", "Unknown flag --epochs"),
        ("detr", "--config shapes --config.optimizer.factors=[('backbnoe',0.1)]", "'backbnoe', which matches no"),
        ("detr", "--config shapes --config.optimizer.factors=[('(',0.1)]", "invalid regular expression"),
        ("detr", "--mode check --data shapes --data_format coco", "is in the shapes format"),
        ("detr", "--config shapes --config.font=absent.ttf", "the font absent.ttf"),
        ("detr", "--config finetune", "needs --data"),
        ("detr", "--config finetune --data nowhere", "nowhere"),
        ("detr", "--config shapes --weights MODEL", "do not fit the model"),
        ("detr", "--weights MODEL --input a.jpg", "needs --config"),
        ("detr", "--mode eval --weights nowhere --data shapes", "nowhere do not exist"),
        ("detr", "--mode eval --weights MODEL --data shapes --config.top_p=0.5", "no config key 'top_p'"),
        ("detr", "--mode predict --weights MODEL --input nowhere.jpg", "nowhere.jpg does not exist"),
        ("detr", "--mode predict --weights MODEL --input . --workdir run", "--workdir applies to --mode train"),
        ("detr", "--mode check --data shapes --config.seed=1", "does not use --config.seed"),
        ("detr", "--mode eval --weights MODEL --data shapes --config absent.py", "no config 'absent.py'"),
        ("detr", "--mode export --weights MODEL --format tflite", "cannot be exported as tflite"),
        ("pix2seq", "--mode eval --weights MODEL --data shapes", "Use detr_jax"),
        ("pix2seq", "--config coco_vit_b", "obj365_pretrain/vit_b"),
    ],
)
def test_user_error_prints_a_short_message_and_writes_no_run(
    name, command, expected, model_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(name, [str(model_directory) if word == "MODEL" else word for word in command.split()]) == 2
    stderr = capsys.readouterr().err
    assert expected in stderr and len(stderr.splitlines()) < 7
    assert not list(tmp_path.rglob("*.json"))


def test_eval_lists_tensors_that_do_not_match_the_config(model_directory, tmp_path, capsys):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    config["architecture"]["decoder"].update(layers=2, heads=4)
    (directory / "config.json").write_text(json.dumps(config))
    assert main("detr", ["--mode=eval", f"--weights={directory}", "--data=shapes"]) == 2
    stderr = capsys.readouterr().err
    assert "missing: params/decoder/layer1" in stderr and "of another shape" in stderr


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_informational_flag_imports_nothing_heavy(flag):
    version = importlib.metadata.version("pix2seq-detr-jax")
    expected = {"--help": "--workdir", "--version": f"pix2seq-detr-jax {version}\n"}[flag]
    output = tiny.wait_for_exit(tiny.start_process(["-X", "importtime", "-m", "pix2seq_jax.main", flag]))
    assert expected in output and "numpy" not in output


@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_import_error_names_a_module_that_shadows_common(name, tmp_path):
    (tmp_path / "common.py").write_text("raise SystemExit(7)")
    process = tiny.start_process(["-m", f"{name}_jax.main", "--help"], cwd=tmp_path)
    assert "common.py shadows" in tiny.wait_for_exit(process, 1)


@pytest.mark.long
def test_config_file_supplies_its_variant_and_method_to_every_mode(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom.py").write_text(CUSTOM_CONFIG)
    Image.new("RGB", (32, 32)).save("a.png")
    assert main("detr", ["--config", "custom.py:2"]) == 0
    assert read_history(tmp_path / "runs/detr_custom_2/metrics.jsonl")[-1]["step"] == 2
    for mode, flag in (("eval", "--data=shapes"), ("predict", "--input=a.png"), ("export", "--format=name")):
        arguments = [f"--mode={mode}", "--weights=runs/detr_custom_2", f"--output={mode}", flag]
        assert main("detr", arguments) == 2 and "custom_detr weights" in capsys.readouterr().err
        assert main("detr", [*arguments, "--config=custom.py"]) == 0
    assert (tmp_path / "export/name.txt").read_text() == "custom_detr"


def test_predict_runs_a_file_that_only_registers_a_backbone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "backbone.py").write_text(BACKBONE_FILE)
    Image.new("RGB", (32, 32)).save("a.png")
    with mock.patch.dict(registry._BACKBONES):
        backbone, spec = runpy.run_path("backbone.py")["PatchConfig"](), tiny.make_task("detr").spec
        spec = dataclasses.replace(spec, architecture=dataclasses.replace(spec.architecture, backbone=backbone))
        Detector(tiny.get_method("detr"), spec, tiny.make_random_variables(spec)).save("model")
    arguments = ["--mode=predict", "--weights=model", "--input=a.png"]
    assert main("detr", arguments) == 2 and "'patches'" in capsys.readouterr().err
    with mock.patch.dict(registry._BACKBONES):
        assert main("detr", [*arguments, "--config=backbone.py"]) == 0


@pytest.mark.parametrize(
    ("name", "training_format", "evaluation_format"),
    [("detr", "array_record", "tfrecord"), ("pix2seq", "tfrecord", "array_record")],
)
@pytest.mark.long
def test_train_and_eval_agree_across_tfds_formats(
    name, training_format, evaluation_format, reference, tmp_path, monkeypatch
):
    monkeypatch.setenv("TFDS_DATA_DIR", str(reference / "tfds_coco" / training_format))
    flags = tiny.make_flags(preprocessing__max_aspect=1.0)  # One padded shape compiles once.
    assert main(name, [*flags, "--data=tfds:coco/2017", f"--workdir={tmp_path}"]) == 0
    assert all(np.isfinite(line["loss"]) for line in read_history(tmp_path / "metrics.jsonl"))

    monkeypatch.setenv("TFDS_DATA_DIR", str(reference / "tfds_coco" / evaluation_format))
    flags = [f"--weights={tmp_path}", "--data=tfds:coco/2017", f"--output={tmp_path / 'out'}"]
    assert main(name, ["--mode=eval", *flags]) == 0
    assert json.loads((tmp_path / "out/metrics.json").read_text())["images"] == 4
    actual = json.loads((tmp_path / "out/detections.json").read_text())
    assert actual == json.loads((tmp_path / "eval/detections.json").read_text())
    assert actual and {entry["image_id"] for entry in actual} <= {58636, 79565, 182021, 289417}


@pytest.mark.parametrize("name", tiny.DETECTORS)
@pytest.mark.long
def test_train_handles_empty_batches_and_keeps_150_objects(name, tmp_path):
    image_ids, annotation_path = ["img_a", 2**40, 3, 4], tmp_path / "annotations.json"
    for image_id in image_ids:
        Image.new("RGB", (150, 150), "gray").save(tmp_path / f"{image_id}.png")
    boxes = [[10 * (index % 15), 10 * (index // 15), 8, 8] for index in range(150)]
    coco = {
        "images": [
            {"id": image_id, "file_name": f"{image_id}.png", "height": 150, "width": 150} for image_id in image_ids
        ],
        "annotations": [{"id": 0, "image_id": "img_a", "category_id": 900, "bbox": box} for box in boxes],
        "categories": [{"id": 900, "name": "cell"}],
    }
    annotation_path.write_text(json.dumps(coco))
    overrides = {"batch_size": 1, "augment__scales": (1.0, 1.0)} | ({"eos_offset": 30.0} if name == "pix2seq" else {})
    assert (
        main(name, [*tiny.make_flags(**overrides), f"--data={annotation_path}", f"--workdir={tmp_path / 'run'}"]) == 0
    )
    assert [np.isfinite(line["loss"]) for line in read_history(tmp_path / "run/metrics.jsonl")] == [True] * 4
    metrics = json.loads((tmp_path / "run/eval/metrics.json").read_text())
    assert metrics["images"] == 4 and metrics["max_detections"] >= 150
    entries = json.loads((tmp_path / "run/eval/detections.json").read_text())
    actual = {(entry["image_id"], entry["category_id"]) for entry in entries}
    assert actual == {(image_id, 900) for image_id in image_ids}

    method, dataset = tiny.get_method(name), open_dataset(annotation_path)
    task = resolve_task(method, tiny.make_config(name, **overrides), None, dataset.classes, dataset.splits["all"])
    targets = make_batches(method, task, dataset.splits["all"][:1])(0)["targets"]
    assert (targets["count"].sum() if name == "detr" else (targets["targets"] == 100).sum()) == 150
