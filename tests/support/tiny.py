"""Detectors small enough to train in a test, and ways to run them as users do."""

import importlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from common.config.overrides import apply_overrides, flatten_keys
from common.method import Task
from common.model_factory import compute_variable_shapes, create_spec
from common.spec import Classes
from common.training.resolution import parse_request

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
DETECTORS = ("detr", "pix2seq")
CLASSES = Classes((3, 17, 900), ("disc", "square", "triangle"))
TRANSFORMER = {"layers": 1, "width": 16, "hidden": 32, "heads": 2}
TINY = {
    "image_size": 32,
    "batch_size": 4,
    "steps": 4,
    "eval_every": 1000,
    "model.backbone.blocks": (1,),
    "model.backbone.width": 8,
    **{f"model.{part}.{key}": value for part in ("encoder", "decoder") for key, value in TRANSFORMER.items()},
}


def get_package(name):
    return importlib.import_module(f"{name}_jax")


def get_method(name):
    return importlib.import_module(f"{name}_jax.method").METHOD


def make_config(name, **changes):
    """Returns the `shapes` config at a reduced size. In keywords, __ stands for a dot."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return apply_overrides(get_package(name).load_config("shapes"), TINY | changes)


def make_task(name, classes=CLASSES, max_object_count=5, pretrained=None, **changes):
    method, config = get_method(name), make_config(name, most_objects=max_object_count, **changes)
    spec = create_spec(method, config, pretrained, classes, max_object_count)
    return Task(spec, config, parse_request(method, config))


def make_random_variables(spec, seed=0):
    """Returns variables in which every tensor is random, so that no zero scale or bias hides a bug."""
    rng, variables = np.random.default_rng(seed), {}
    for name, shape in compute_variable_shapes(get_method(spec.detector), spec).items():
        if name.endswith(("scale", "variance")):
            value = rng.uniform(0.5, 1.5, shape.shape)
        else:
            fan_in = shape.shape[0] if "attention" in name else np.prod(shape.shape[:-1])
            value = rng.normal(0, fan_in**-0.5 if name.endswith("kernel") else 0.3, shape.shape)
        variables[name] = value.astype(np.float32)
    return variables


def make_flags(**changes):
    return [
        "--config",
        "shapes",
        *(f"--config.{key.replace('__', '.')}={value}" for key, value in (TINY | changes).items()),
    ]


def start_process(arguments, device_count=1, cwd=None, **variables):
    """Starts a Python process that can import the project and these helpers."""
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support")]),
        "JAX_NUM_CPU_DEVICES": str(device_count),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env | variables, cwd=cwd, **pipes)


def wait_for_exit(process, status=0, timeout=600):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, process=None, timeout=300):
    """Polls `condition`. Fails after `timeout` seconds, or with the output of `process` if that exits first."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.002)


def get_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def load_stored_request(name):
    """Returns the config that a stored run was started with."""
    record = json.loads((STORED / name / "config.json").read_text())
    record["request"].pop("revised", None)
    return apply_overrides(get_package(record["spec"]["detector"]).load_config("base"), flatten_keys(record["request"]))
