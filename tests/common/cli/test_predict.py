"""`--mode predict` on a directory."""

import json

from PIL import Image
from random_models import make_pixels, make_variant_detector

from common.cli.main import main


def test_predict_skips_corrupt_images_and_preserves_inputs(tmp_path, capsys):
    make_variant_detector("detr").save(tmp_path / "model")
    directory, expected_names = tmp_path / "images", {"a/same.jpg", "b/same.jpg", "b/same.png"}
    for index, name in enumerate(sorted(expected_names)):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_pixels(40 + index, 50)).save(directory / name)
    (directory / "truncated.jpg").write_bytes((directory / "a/same.jpg").read_bytes()[:900])
    (directory / "text.jpg").write_text("not an image")
    input_contents = {path: path.read_bytes() for path in directory.rglob("*.*")}

    def run_predict(input_directory):
        flags = [f"--weights={tmp_path / 'model'}", f"--input={input_directory}", f"--output={directory}"]
        return main("detr", ["--mode=predict", "--threshold=0", *flags])

    drawings = directory / "pictures"
    for _ in range(2):  # The second run must not read the first run's outputs as inputs.
        assert run_predict(directory) == 1
        stderr = capsys.readouterr().err
        assert "truncated.jpg" in stderr and "text.jpg" in stderr
        entries = json.loads((directory / "detections.json").read_text())
        assert {entry["file_name"] for entry in entries} == expected_names
        assert {path.relative_to(drawings).as_posix() for path in drawings.rglob("*.*")} == expected_names
    assert run_predict(drawings) == 2
    assert "contains the input" in capsys.readouterr().err
    assert all(path.read_bytes() == content for path, content in input_contents.items())
