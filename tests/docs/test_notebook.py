"""The Colab notebook, executed on the CPU with few steps. On Python 3.13, it starts from Colab's package versions."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import tiny

# What Colab's kernel has imported before the first cell, and a mock upload dialog that returns `path`.
KERNEL_STARTUP = """
import sys, types, numpy
sys.modules["google.colab.files"] = types.ModuleType("files")
sys.modules["google.colab.files"].upload = lambda: {{{path!r}: b""}}
"""


def read_notebook(reference, upload_path, **parameters):
    """Returns the notebook with a local image, short runs, and `parameters` set in its first cell."""
    notebook = nbformat.read(tiny.ROOT / "notebooks/colab.ipynb", 4)
    [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters["PICTURE"] = (reference / "coco100/images/000000021167.jpg").as_uri()
    parameters["CHANGES"] = {"steps": 2, "eval_every": 2, "image_size": 64, "batch_size": 2, "workers": 2}
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    cell.source = KERNEL_STARTUP.format(path=str(upload_path)) + cell.source
    return notebook


def create_colab_kernel(directory, monkeypatch):
    """Returns the name of a new Jupyter kernel that has Colab's package versions."""
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    python, requirements = str(directory / "venv/bin/python"), Path(__file__).with_name("colab_requirements.txt")
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", "-r", requirements], check=True)
    (directory / "kernels/colab").mkdir(parents=True)
    kernel = {"argv": [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"], "language": "python"}
    (directory / "kernels/colab/kernel.json").write_text(json.dumps(kernel | {"display_name": "colab"}))
    monkeypatch.setenv("JUPYTER_PATH", str(directory))
    monkeypatch.setenv("PIP_NO_COMPILE", "0")  # pip reads any value as --no-compile.
    return "colab"


def archive_project(directory):
    """Returns the path of a ZIP of the project, laid out like GitHub's source archives."""
    ignored = shutil.ignore_patterns(".*", "tests", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(tiny.ROOT, directory / "project-main", ignore=ignored)
    return shutil.make_archive(directory / "project-main", "zip", directory, "project-main")


@pytest.mark.colab
def test_notebook_installs_restarts_and_runs_on_two_datasets(reference, tmp_path, monkeypatch):
    options = {"cwd": tmp_path / "content", "timeout": 900}
    options["cwd"].mkdir()
    if sys.version_info[:2] == (3, 13):
        monkeypatch.delenv("PYTHONPATH", raising=False)
        options["kernel_name"] = create_colab_kernel(tmp_path, monkeypatch)
        with pytest.raises(nbclient.exceptions.CellExecutionError, match=r"SystemExit.*Installed.*Run all again"):
            nbclient.execute(read_notebook(reference, archive_project(tmp_path)), **options)

    # The second dataset continues in the same kernel, as when a user sets DATA and runs the cells from there.
    notebook = read_notebook(reference, reference / "images/progressive.jpg")
    fine_tuning_cells = [cell for cell in notebook.cells[11:] if cell.cell_type == "code"]
    notebook.cells.append(nbformat.v4.new_code_cell(f"DATA = {str(reference / 'bccd_voc')!r}"))
    notebook.cells += [nbformat.v4.new_code_cell(cell.source) for cell in fine_tuning_cells]
    nbclient.execute(notebook, **options)

    def has_image(cell):
        outputs = cell.get("outputs", ())
        return any(mime_type.startswith("image/") for output in outputs for mime_type in output.get("data", ()))

    assert sum(map(has_image, notebook.cells)) == 5 and has_image(notebook.cells[-1])
    assert "is finished" in "".join(output.get("text", "") for output in notebook.cells[-2].outputs)
    actual = {tiny.get_package("detr").load(path).classes.names for path in options["cwd"].glob("runs/*_model")}
    assert actual == {("disc", "square", "triangle"), ("Platelets", "RBC", "WBC")}
