"""Runs the commands and Python examples of the README and of every page in docs/, in order, with tiny models."""

import contextlib
import re
import shlex
import shutil
import sys
import types
from unittest import mock

import pytest
import random_models
import tiny
from etils import epath

from common import api
from common.cli import main
from common.config.overrides import apply_overrides, flatten_keys
from common.errors import UserError
from common.system.logging import logger
from common.weights import hub

PUBLISHED_DETR = "facebook/detr-resnet-50"
SHORT_RUN = {
    "steps": 2,
    "eval_every": 2,
    "batch_size": 2,
    "image_size": 32,
    "microbatches": 1,
    "preprocessing.max_aspect": 1.0,
}
# Commands that install, download, serve, benchmark or need other hosts.
SKIPPED_COMMANDS = re.compile(
    r"^((\.venv/bin/)?pip |source |\./test|gcloud |tensorboard |python benchmarks/)"
    r"|-m (venv |benchmarks\.|pix2seq_jax\.primer\.train)|--coordinator"
)


@pytest.fixture
def example_directory(reference, tmp_path, monkeypatch):
    """The working directory, with the files that the docs name. The published DETR and every config are tiny."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(reference / "tfds_coco/array_record"))
    shutil.copytree(reference / "bccd_voc", "my_data")
    shutil.copy(reference / "images/progressive.jpg", "street.jpg")
    shutil.copytree(reference / "pix2seq_official/vit", "resnet_640x640")
    random_models.make_detector("detr", model__backbone__norm="frozen").export(tmp_path / "published", "transformers")
    monkeypatch.setattr(hub, "download_model", {PUBLISHED_DETR: epath.Path("published")}.__getitem__)
    prepare = api.Api.prepare

    def prepare_tiny_run(self, *arguments):
        config, workdir = prepare(self, *arguments)
        if config.weights != PUBLISHED_DETR:
            keys = flatten_keys(config.to_dict())  # A custom backbone does not have the ResNet's keys.
            apply_overrides(config, {key: value for key, value in tiny.TINY.items() if key in keys} | {"weights": ""})
        return apply_overrides(config, SHORT_RUN), workdir

    monkeypatch.setattr(api.Api, "prepare", prepare_tiny_run)
    return tmp_path


@contextlib.contextmanager
def restore_logger():
    """Undoes an example's changes to the library's logger."""
    with mock.patch.object(logger, "handlers", list(logger.handlers)), contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        yield


def run_shell_block(block):
    for command in re.split(r"\n|&&", block.replace("\\\n", " ")):
        if (words := shlex.split(command, comments=True)) and not SKIPPED_COMMANDS.search(command.strip()):
            assert words[0] in ("python", ".venv/bin/python") and words[1] == "-m", command
            assert main.main(words[2].removesuffix("_jax.main"), words[3:]) == 0, command


def run_pages(root, directory, monkeypatch):
    """Runs the code blocks of the docs under `root`. Returns the block count, and each page's namespace by its stem.

    A Python block whose first line is `# name.py` is written to that file in `directory`, and is not executed.
    """
    block_count, modules = 0, {}
    for page in [root / "README.md", *sorted((root / "docs").glob("*.md"))]:
        module = modules[page.stem] = types.ModuleType("example")
        monkeypatch.setitem(sys.modules, "example", module)  # `dataclasses` looks up a class's module.
        with restore_logger():
            for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S):
                if language == "sh":
                    run_shell_block(block)
                elif file_comment := re.match(r"# (\w+\.py)\n", block):
                    (directory / file_comment[1]).write_text(block)
                else:
                    exec(compile(block, page, "exec"), vars(module))
                block_count += 1
    return block_count, modules


@pytest.mark.long
def test_examples_run_and_custom_methods_resume(example_directory, monkeypatch, capsys):
    block_count, modules = run_pages(tiny.ROOT, example_directory, monkeypatch)
    assert block_count > 15

    capsys.readouterr()
    for name in ("smoothed", "centers"):
        shutil.rmtree(f"runs/{name}/eval")
        tiny.get_package("pix2seq").train("shapes", workdir=f"runs/{name}", method=getattr(modules["extending"], name))
        assert "Resuming from step 2" in capsys.readouterr().out
    assert "loss_smoothed" in (example_directory / "runs/smoothed/metrics.jsonl").read_text()
    with pytest.raises(UserError, match="Pass the `method`"):
        tiny.get_package("pix2seq").load("runs/centers")
