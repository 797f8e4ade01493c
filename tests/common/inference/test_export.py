"""The `jax.export` program, and the protection of existing files in every export's output directory."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tiny
from random_models import assert_same_detections, make_detector, make_image, resize_for_detector

from common.cli.main import main
from common.errors import UserError

STANDALONE_SCRIPT = """
import sys
import jax, numpy as np

with open(f"{sys.argv[1]}/model.jax", "rb") as file:
    program = jax.export.deserialize(bytearray(file.read()))
assert set(program.platforms) == {"cpu", "cuda", "tpu"}, program.platforms
assert "custom_call @cu" not in program.mlir_module() and "callback" not in program.mlir_module()
for path in sys.argv[2:]:
    inputs = np.load(path)
    np.savez(path, **program.call(inputs["pixels"], inputs["sizes"]))
assert not {"common", "detr_jax", "pix2seq_jax", "flax"} & set(sys.modules)
"""
VARIANTS = {
    "detr": ("detr", {"model__backbone__norm": "frozen", "model__backbone__width": 64}),
    "pix2seq": ("pix2seq", {"preprocessing__boxes_relative_to": "canvas", "eos_offset": 9.0, "top_p": 0.9}),
    "pix2seq-detr-encoder": (
        "pix2seq",
        {"model__encoder_kind": "detr", "model__ending": "noise", "preprocessing__resize": "short_side", "top_p": 0.9},
    ),
}


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.long
def test_exported_program_needs_only_jax_and_takes_any_shape(variant, tmp_path):
    name, overrides = VARIANTS[variant]
    detector, output_directory = make_detector(name, **overrides), tmp_path / "export"
    detector.save(tmp_path / "model")
    flags = [f"--weights={tmp_path / 'model'}", f"--output={output_directory}", "--config.seed=7"]
    assert main(name, ["--mode=export", *flags]) == 0

    images = [make_image(90, 120), make_image(95, 124), make_image(70, 95)]
    arrays = [resize_for_detector(detector, image) for image in images]
    sizes = np.array([array.shape[:2] for array in arrays] + [(0, 0)], np.int32)
    pixels = np.full((4, *sizes.max(0), 3), 200, np.uint8)
    for row, array in zip(pixels, arrays, strict=False):
        row[: array.shape[0], : array.shape[1]] = array
    np.savez(tmp_path / "batch.npz", pixels=pixels, sizes=sizes)
    np.savez(tmp_path / "single.npz", pixels=arrays[1][None], sizes=sizes[1:2])
    command = [sys.executable, "-I", "-c", STANDALONE_SCRIPT, output_directory, "batch.npz", "single.npz"]
    subprocess.run(command, cwd=tmp_path, check=True)

    batch, single, expected = np.load(tmp_path / "batch.npz"), np.load(tmp_path / "single.npz"), detector(images, 0)
    for outputs, row, image_index in [(batch, 0, 0), (batch, 1, 1), (batch, 2, 2), (single, 0, 1)]:
        assert_same_detections(expected[image_index], *(outputs[key][row] for key in ("boxes", "scores", "labels")))
    assert (batch["scores"][3] < 0).all()
    assert json.loads((output_directory / "config.json").read_text())["classes"]["ids"] == [3, 17, 900]
    loaded = tiny.get_package(name).load(output_directory)
    assert (loaded.spec, loaded.threshold) == (detector.spec, detector.threshold)


def test_export_is_idempotent(tmp_path):
    make_detector("detr").save(tmp_path / "model")
    command = ["-m", "detr_jax.main", "--mode=export", "--weights=model", "--output=export"]
    tiny.wait_for_exit(tiny.start_process(command, cwd=tmp_path))
    expected = read_tree(tmp_path)
    tiny.wait_for_exit(tiny.start_process(command, cwd=tmp_path))
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("format", ["jax", "transformers"])
@pytest.mark.parametrize("output", ["run", "run/model", "other_model", "user_files", "notes.txt", "notes.txt/below"])
def test_export_does_not_overwrite_existing_files(format, output, tmp_path, capsys):
    make_detector("detr", model__backbone__norm="frozen").save(tmp_path / "run" / "model")
    make_detector("pix2seq").save(tmp_path / "other_model")
    (tmp_path / "user_files").mkdir()
    (tmp_path / "user_files" / "model.safetensors").write_bytes(b"the user's weights")
    (tmp_path / "notes.txt").write_text("notes")
    expected = read_tree(tmp_path)
    flags = [f"--weights={tmp_path / 'run'}", f"--output={tmp_path / output}", "--config.image_size=96"]
    assert main("detr", ["--mode=export", f"--format={format}", *flags]) == 2
    assert str(tmp_path / output) in capsys.readouterr().err
    assert read_tree(tmp_path) == expected


def test_export_rejects_a_format_that_the_method_lacks(tmp_path):
    with pytest.raises(UserError, match=r"pix2seq cannot be exported as onnx\. Its formats: jax"):
        make_detector("pix2seq").export(tmp_path / "export", "onnx")
    assert not (tmp_path / "export").exists()


def test_export_rejects_an_unused_config_key(capsys):
    assert main("detr", ["--mode=export", "--weights=anything", "--config.dtype=bfloat16"]) == 2
    assert "Remove --config.dtype" in capsys.readouterr().err
