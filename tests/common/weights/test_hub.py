"""Downloads from a mock Hugging Face Hub on loopback, with single and sharded tensor files."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tiny
from huggingface_hub import constants

import detr_jax
from common.detector import Detector
from common.errors import UserError


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` as any repository. `server.faults` maps file names to a status and an error code."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        content = self.server.files.get(name, b"")
        status, code = self.server.faults.get(name, (200, "") if content else (404, "EntryNotFound"))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content) if status == 200 else 0)
        self.end_headers()
        if self.command == "GET" and status == 200 and code != "truncated":
            self.wfile.write(content)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def detector():
    spec = tiny.make_task("detr", model__backbone__norm="frozen").spec
    return Detector(tiny.get_method("detr"), spec, tiny.make_random_variables(spec))


@pytest.fixture
def hub(detector, tmp_path, monkeypatch):
    file_names = detector.export(tmp_path / "export", "transformers")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.faults = {name: (tmp_path / "export" / name).read_bytes() for name in file_names}, {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)  # More than a socket accepts.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # Skips the delay between retries.
        assert huggingface_hub.hf_hub_url("owner/model", "config.json").startswith(endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("file_name", "fault", "message"),
    [
        ("config.json", (401, "GatedRepo"), "is gated.*HF_TOKEN"),
        ("model.safetensors", (403, "GatedRepo"), "is gated.*HF_TOKEN"),
        ("config.json", (401, "RepoNotFound"), "does not exist or is private.*HF_TOKEN"),
        ("config.json", (404, "EntryNotFound"), "has no config.json"),
        ("model.safetensors", (404, "EntryNotFound"), "has no model.safetensors.*save_pretrained"),
        ("model.safetensors", (200, "truncated"), "(?s)model.safetensors.*complete message body.*retry"),
        ("model.safetensors", (403, ""), "model.safetensors.*403 Forbidden"),
        ("preprocessor_config.json", (503, ""), "preprocessor_config.json.*503"),  # Must not fall back to the defaults.
    ],
)
def test_failed_download_reports_cause_and_can_be_retried(hub, file_name, fault, message):
    hub.faults[file_name] = fault
    with pytest.raises(UserError, match=message):
        detr_jax.load("owner/model")
    hub.faults.clear()
    assert detr_jax.load("owner/model").spec.preprocessing.size == 32


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_sharded_checkpoint_loads_online_and_then_offline(hub, detector, dtype, monkeypatch):
    tensors = safetensors.numpy.load(hub.files.pop("model.safetensors"))
    del hub.files["preprocessor_config.json"]
    weight_map = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": weight_map}).encode()
    for shard_name in set(weight_map.values()):
        shard = {name: tensor.astype(dtype) for name, tensor in tensors.items() if weight_map[name] == shard_name}
        hub.files[shard_name] = safetensors.numpy.save(shard)
    expected = {name: value.astype(dtype).astype(np.float32) for name, value in detector.variables.items()}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        np.testing.assert_equal(detr_jax.load("owner/model").variables, expected)
