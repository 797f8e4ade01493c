"""Builds the wheel, and trains with it outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import tiny

PACKAGES = ("common", "configs", "detr_jax", "pix2seq_jax")


@pytest.mark.long
def test_wheel_contains_every_file_and_runs_outside_checkout(tmp_path):
    source = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(tiny.ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(tiny.ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        actual = {name for name in wheel.namelist() if name.startswith(PACKAGES)}
        assert actual == expected
        wheel.extractall(tmp_path / "installed")

    (tmp_path / "configs").mkdir()  # A user's package of the same name must not shadow the shipped configs.
    (tmp_path / "configs/__init__.py").touch()
    script = "import sys, common.cli.main; print(common.__file__); sys.exit(common.cli.main.main('pix2seq'))"
    output = tiny.wait_for_exit(
        tiny.start_process(
            ["-c", script, *tiny.make_flags()], cwd=tmp_path, PYTHONPATH=os.fspath(tmp_path / "installed")
        )
    )
    assert output.startswith(str(tmp_path / "installed")) and (tmp_path / "runs/pix2seq_shapes/report.html").exists()
