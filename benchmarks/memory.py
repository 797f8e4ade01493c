"""Measures how each `coco_*` config fits on each of 8 devices, or the host's memory over a long run.

    python -m benchmarks.memory compiled [DETECTOR/CONFIG ...] [--gigabytes N] [--gpu-spec FILE] [--config.KEY=VALUE]
    python -m benchmarks.memory host

`compiled` runs no step. It gives each device an eighth of the recipe's batch, and chooses microbatches and remat as
training does. --gigabytes replaces the memory that the devices report. A CPU reports none, and is given 16.

--gpu-spec compiles for 8 GPUs without needing them. FILE is one of XLA's GPU descriptions, such as a100_sxm_40.txtpb.
It requires the `cuda` extra, JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES=8. Attention is then plain, as on a TPU, because
cuDNN needs a driver, and DETR's matcher is omitted.
"""

import argparse
import dataclasses
import math
import os
import re
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from benchmarks import inputs
from common.api import Api
from common.config.loading import list_config_names
from common.config.overrides import apply_overrides
from common.data.coco_classes import COCO_CLASSES
from common.data.shapes import Shapes
from common.ops.memory import USABLE_MEMORY_FRACTION, get_free_memory
from common.runtime import choose_runtime
from common.training.history import read_history
from common.training.memory import plan_step
from common.training.preparation import make_batches
from common.training.resolution import resolve_task
from common.training.state import make_abstract_state

CPU_GIGABYTES = 16
COCO_MAX_OBJECTS = 93


def print_step_plan(recipe: str, devices: Sequence[Any], gigabytes: float | None, overrides: dict[str, str]) -> None:
    """Plans `recipe`, such as "detr/coco_r50", for its largest padded shape and COCO's most crowded image."""
    detector, config_name = recipe.split("/")
    api, records = Api(detector), Shapes(0, 8)[:]
    method, request = api.get_default_method(), apply_overrides(api.load_config(config_name), overrides)
    request.batch_size = request.batch_size * len(devices) // 8
    request.most_objects = COCO_MAX_OBJECTS
    task = resolve_task(method, request, None, COCO_CLASSES, records)
    runtime = choose_runtime(devices, task.settings.dtype, training=True)
    runtime = dataclasses.replace(runtime, cudnn=runtime.cudnn and jax.default_backend() == "gpu")
    assert runtime.mesh is not None
    state = make_abstract_state(method, task, runtime.mesh)
    state_bytes = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(state))
    device_bytes = None if gigabytes else get_free_memory()
    free_bytes = (device_bytes or int(USABLE_MEMORY_FRACTION * (gigabytes or CPU_GIGABYTES) * 1e9)) - state_bytes
    plan = plan_step(method, task, runtime, state, make_batches(method, task, records), free_bytes)
    print(f"{recipe}, {state_bytes / 1e9:.1f} GB of state. {plan.describe_memory(free_bytes)}", flush=True)


def make_compile_only_gpus(spec_path: Path) -> Sequence[Any]:
    """Returns devices that can only compile. Host callbacks need a real device, so this replaces them with a stub."""
    jax.pure_callback = lambda _, result, *arrays: jnp.full(result.shape, sum(map(jnp.sum, arrays)), result.dtype)
    topology = f"1x1x{jax.device_count()}"
    return topologies.get_topology_desc("gpus", "cuda", target_config=spec_path.read_text(), topology=topology).devices


def print_host_memory() -> None:
    """Prints resident memory every 500 of 5,000 steps of a tiny DETR, with the paper's augmentation on 9 sizes."""
    with tempfile.TemporaryDirectory() as temporary:
        run_directory, is_done = Path(temporary) / "run", threading.Event()
        sizes = [(width // 6, height // 6) for width, height in inputs.SIZES]
        data = inputs.write_dataset(Path(temporary) / "data", 200, sizes)

        def poll_memory() -> None:
            step = 500
            while not is_done.wait(0.2):
                if any(line["step"] >= step for line in read_history(run_directory / "metrics.jsonl")):
                    page_count = int(Path("/proc/self/statm").read_text().split()[1])
                    print(f"Memory at step {step}: {page_count * os.sysconf('SC_PAGE_SIZE') / 1e6:.0f} MB", flush=True)
                    step += 500

        threading.Thread(target=poll_memory, daemon=True).start()
        model = {"backbone": {"blocks": (1, 1), "width": 8}, "decoder": {"layers": 1}}
        Api("detr").train(
            "shapes",
            data=data,
            workdir=run_directory,
            steps=5000,
            batch_size=2,
            augment={"recipe": "detr"},
            model=model,
        )
        is_done.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("compiled", "host"))
    parser.add_argument("configs", nargs="*")
    parser.add_argument("--gigabytes", type=float)
    parser.add_argument("--gpu-spec", type=Path)
    flags, override_flags = parser.parse_known_args()
    overrides = {}
    for flag in override_flags:
        if not (match := re.fullmatch(r"--config\.(.+?)=(.*)", flag)):
            parser.error(f"unknown flag {flag!r}; set config keys as --config.KEY=VALUE")
        overrides[match[1]] = match[2]
    if flags.mode == "host":
        return print_host_memory()
    devices = make_compile_only_gpus(flags.gpu_spec) if flags.gpu_spec else jax.devices()
    recipes = [f"{detector}/{name}" for detector in ("detr", "pix2seq") for name in list_config_names(detector)]
    for recipe in flags.configs or [recipe for recipe in recipes if "coco" in recipe]:
        print_step_plan(recipe, devices, flags.gigabytes, overrides)


if __name__ == "__main__":
    main()
