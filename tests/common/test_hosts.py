"""`hosts.connect` under Slurm and on TPU hosts. JAX's cluster detection stays off, and no connection is opened."""

import importlib.util
from unittest import mock

import jax
import pytest
from jax._src import distributed

from common import hosts
from common.errors import UserError

EIGHT_GPUS = "0,1,2,3,4,5,6,7"


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    """A mock of `jax.distributed.initialize`, in an environment with no cluster variables."""
    for name in (
        "SLURM_STEP_NUM_TASKS",
        "SLURM_GPUS_PER_TASK",
        "CUDA_VISIBLE_DEVICES",
        "JAX_LOCAL_DEVICE_IDS",
        "JAX_PLATFORMS",
        "TPU_SKIP_MDS_QUERY",
        "TPU_WORKER_HOSTNAMES",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    return jax.distributed.initialize


def get_visible_gpus(device_ids, monkeypatch):
    """Returns the GPUs that JAX's own initialization makes visible for `device_ids`, with a mock client."""
    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed._jax, "get_distributed_runtime_client", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        distributed.State().initialize("127.0.0.1:0", 16, 1, device_ids, cluster_detection_method="deactivate")
    return settings["jax_cuda_visible_devices"]


def connect_slurm_task(variables, initialize, monkeypatch):
    """Returns the `local_device_ids` that `hosts.connect` passes to JAX."""
    for name, value in ({"SLURM_STEP_NUM_TASKS": "16"} | variables).items():
        monkeypatch.setenv(name, value)
    hosts.connect()
    initialize.assert_called_once_with(None, None, None, mock.ANY, cluster_detection_method=None)
    return initialize.call_args.args[3]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_GTIDS": "1", "SLURM_LOCALID": "0", "CUDA_VISIBLE_DEVICES": EIGHT_GPUS}, "all"),
        ({"SLURM_GTIDS": "1", "SLURM_LOCALID": "0"}, "all"),
        ({"SLURM_GTIDS": "0,1", "SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": EIGHT_GPUS}, "4,5,6,7"),
        ({"SLURM_GTIDS": EIGHT_GPUS, "SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": EIGHT_GPUS}, "1"),
        ({"SLURM_GTIDS": "0,1", "SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "0"}, "all"),
        (
            {"SLURM_GTIDS": "0,1", "SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"},
            "all",
        ),
    ],
)
def test_slurm_tasks_use_every_gpu_of_their_host(variables, expected, initialize, monkeypatch):
    device_ids = connect_slurm_task(variables, initialize, monkeypatch)
    assert device_ids is not None  # JAX would replace None by SLURM_LOCALID.
    assert get_visible_gpus(device_ids, monkeypatch) == expected


def test_slurm_task_without_visible_gpus_uses_the_jax_default(initialize, monkeypatch):
    assert connect_slurm_task({"SLURM_GTIDS": "0,1", "SLURM_LOCALID": "1"}, initialize, monkeypatch) is None


def test_jax_local_device_ids_overrides_the_slurm_selection(initialize, monkeypatch):
    variables = {"SLURM_GTIDS": "1", "SLURM_LOCALID": "0", "JAX_LOCAL_DEVICE_IDS": "2,3"}
    assert get_visible_gpus(connect_slurm_task(variables, initialize, monkeypatch), monkeypatch) == "2,3"


@pytest.mark.parametrize(
    ("has_libtpu", "variables", "expected"),
    [
        (False, {}, False),
        (False, {"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        (True, {}, True),
        (True, {"JAX_PLATFORMS": "cpu"}, False),
        (True, {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "a"}, False),
    ],
)
def test_connect_initializes_jax_only_on_a_possible_tpu_pod(has_libtpu, variables, expected, initialize, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", {"libtpu": mock.Mock() if has_libtpu else None}.get)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    initialize.side_effect = ValueError("coordinator_address should be defined.")  # Outside a pod, this is no error.
    hosts.connect()
    assert initialize.called == expected


def test_connect_names_the_missing_flags():
    with pytest.raises(UserError, match="Add --coordinator and --process_id"):
        hosts.connect(processes=2)
