"""`load`, `train` and the packages' imports, beyond the examples in the docs."""

import hashlib
import json
import shutil
import threading

import bucket_server
import pytest
import tiny

from common.api import Api
from common.errors import UserError
from common.training.history import read_history

IMPORT_SCRIPT = """
import logging, os, signal, sys, warnings

def get_global_state():
    return dict(os.environ), list(warnings.filters), logging.root.handlers[:], signal.getsignal(signal.SIGINT)

expected = get_global_state()
import detr_jax, pix2seq_jax
assert get_global_state() == expected and not {"jax", "numpy", "PIL"} & set(sys.modules)
"""
CUSTOM_CONFIG = """
import dataclasses
import tiny
from detr_jax.method import METHOD

def get_config(variant="1"):
    return tiny.make_config("detr", steps=int(variant), log_every=1)

def get_method():
    return dataclasses.replace(METHOD, name="custom_detr")
"""
TRAIN_SCRIPT = """
import hashlib, json, sys
from unittest import mock
from orbax.checkpoint._src.path import gcs_utils
import detr_jax, tiny
from common import hosts

workdir, *connection = sys.argv[1:]
if connection:
    hosts.connect(connection[0], 2, int(connection[1]))
lines = []
# As in bucket_server.py: Orbax would ask Google's control plane whether the bucket is flat.
with mock.patch.object(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo()):
    detector = detr_jax.train(tiny.make_config("detr", steps=2, log_every=1), workdir=workdir, on_metrics=lines.append)
tensors = detector.encode_model()["model.safetensors"]
print("RESULT", json.dumps({"digest": hashlib.sha256(tensors).hexdigest(), "steps": [line["step"] for line in lines]}))
"""


def read_training_result(process):
    [line] = [line for line in tiny.wait_for_exit(process).splitlines() if line.startswith("RESULT ")]
    return json.loads(line.removeprefix("RESULT "))


def test_import_changes_no_global_state():
    assert tiny.wait_for_exit(tiny.start_process(["-c", IMPORT_SCRIPT])) == ""


def test_load_reads_a_model_directory_from_a_hugging_face_repository(tmp_path):
    """Uses the real client, on a repository that is already in its cache."""
    repository, commit = tmp_path / "models--someone--shapes", "0" * 40
    shutil.copytree(tiny.STORED / "pix2seq/model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    script = "import pix2seq_jax; print(pix2seq_jax.load('someone/shapes').spec)"
    actual = tiny.wait_for_exit(tiny.start_process(["-c", script], HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1"))
    assert actual.strip() == str(tiny.get_package("pix2seq").load(tiny.STORED / "pix2seq").spec)


def test_load_applies_its_settings():
    detector = tiny.get_package("pix2seq").load(tiny.STORED / "pix2seq", image_size=96, top_p=0, seed=3, batch_size=2)
    assert (detector.spec.preprocessing.size, detector.spec.decoding["top_p"]) == (96, 0)
    assert (detector.predictor.seed, detector.predictor.batch_size) == (3, 2)


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ("shapes", {}, "runs/detr_shapes"),
        ("finetune", {"data": "datasets/cells.zip"}, "runs/detr_finetune_cells"),
        ("custom.py", {}, "runs/detr_custom"),
        ("custom.py:2", {"data": "cells"}, "runs/detr_custom_2_cells"),
        ("any_variant.py:size=0.5,a/b", {}, "runs/detr_any_variant_size=0.5,a-b"),
    ],
)
def test_default_workdir_names_the_config_variant_and_data(tmp_path, monkeypatch, config, overrides, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom.py").write_text(CUSTOM_CONFIG)
    (tmp_path / "any_variant.py").write_text(CUSTOM_CONFIG.replace("int(variant)", "1"))
    assert Api("detr").prepare(config, None, overrides)[1] == expected


def test_train_uses_the_config_files_method_and_reports_metrics(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_CONFIG)
    workdir, lines = tmp_path / "run", []
    for _ in range(2):  # The second call finds a finished run.
        detector = tiny.get_package("detr").train(
            f"{tmp_path}/custom.py:2", workdir=workdir, on_metrics=lines.append, dtype="bfloat16", seed=5
        )
        assert detector.method.name == detector.spec.detector == "custom_detr"
        assert (detector.predictor.runtime.dtype.dtype.name, detector.predictor.seed) == ("bfloat16", 5)
        stored_threshold = json.loads((workdir / "model/config.json").read_text())["threshold"]
        assert detector.threshold == (0.5 if stored_threshold is None else stored_threshold)
        assert detector.encode_model()["model.safetensors"] == (workdir / "model/model.safetensors").read_bytes()
    assert lines == read_history(workdir / "metrics.jsonl") and [line["step"] for line in lines] == [1, 2]


def test_train_rejects_a_get_method_result_that_is_not_a_method(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_CONFIG + "\ndef get_method():\n    return 'detr'\n")
    with pytest.raises(UserError, match=r"get_method\(\) in the config .*custom\.py returned a str"):
        tiny.get_package("detr").train(tmp_path / "custom.py", workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_train_returns_the_model_on_every_host_and_reports_on_the_primary(tmp_path):
    address = tiny.get_free_address()
    processes = [tiny.start_process(["-c", TRAIN_SCRIPT, tmp_path, address, index]) for index in range(2)]
    try:
        primary, secondary = map(read_training_result, processes)
    finally:
        for process in processes:
            process.kill()
    expected_digest = hashlib.sha256((tmp_path / "model/model.safetensors").read_bytes()).hexdigest()
    assert primary == {"digest": expected_digest, "steps": [1, 2]}
    assert secondary == {"digest": expected_digest, "steps": []}


@pytest.mark.long
def test_train_returns_the_model_of_a_run_in_a_bucket():
    with bucket_server.BucketServer() as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        try:
            process = tiny.start_process(["-c", TRAIN_SCRIPT, "gs://bucket/run"], **bucket.get_environment())
            actual = read_training_result(process)
        finally:
            bucket.shutdown()
    assert actual["digest"] == hashlib.sha256(bucket.objects["run/model/model.safetensors"][1]).hexdigest()
