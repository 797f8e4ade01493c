"""Run as a script, on any devices and processes: one real training step and one evaluation of each detector."""

import json
import sys

import jax
import numpy as np
import optax
import tiny

from common import hosts
from common.data.shapes import CLASSES, Shapes
from common.evaluation.coco_metrics import compute_coco_metrics
from common.inference.evaluate import detect_records
from common.runtime import choose_runtime
from common.training import sharding
from common.training.preparation import make_batches
from common.training.state import initialize_state
from common.training.step import compile_step

# Batch norm's statistics must cover all devices. Microbatches have their own, so they are tested with it frozen.
VARIANTS = {
    "plain": {},
    "fsdp": {"fsdp": True, "remat": True},
    "frozen": {"model__backbone__norm": "frozen"},
    "microbatches": {"model__backbone__norm": "frozen", "microbatches": 2},
}


def run_step(name, **changes):
    """Trains on seven images, which the devices cannot share equally. One has no objects."""
    settings = {"batch_size": 7, "optimizer__clip": 0.0, "model__backbone__norm": "batch"} | changes
    task, method = tiny.make_task(name, CLASSES, **settings), tiny.get_method(name)
    runtime = choose_runtime(jax.devices(), "float32", training=True, remat=bool(task.settings.remat))
    sharding.MIN_SHARDED_SIZE = 16
    state = initialize_state(method, task, runtime.mesh, tiny.make_random_variables(task.spec))
    records = Shapes(0, 7)[:]
    records[0].crowd[:] = True
    batch = make_batches(method, task, records)(0)
    arguments = state, sharding.put_batch(batch, runtime.mesh), 0, 1, 1e-3
    compiled = compile_step(method, task, runtime, state).lower(*arguments).compile()
    state, metrics = compiled(*arguments)
    # After one step, the first moment is a tenth of the gradient.
    moments = sharding.gather_to_host(optax.tree.get(state.optimizer, "mu"), runtime.mesh)
    return {
        "loss": float(metrics["loss"]),
        "gradient": np.concatenate([moments[key].ravel() for key in sorted(moments)]).tolist(),
        "sharded": sum(not array.is_fully_replicated for array in optax.tree.get(state.optimizer, "nu").values()),
        "callbacks": [
            line for line in compiled.as_text().splitlines() if "custom-call(" in line and "callback" in line
        ],
        "gathers": compiled.as_text().count(" all-gather("),
    }


def evaluate_model(name):
    records = Shapes(1, 21)
    detections = detect_records(tiny.get_package(name).load(tiny.STORED / name).predictor, records, CLASSES)
    return {
        "AP": compute_coco_metrics(records, CLASSES, detections)["AP"],
        "images": [entry["image_id"] for entry in detections],
    }


if __name__ == "__main__":
    output, variants, *job = sys.argv[1:]
    if job:
        hosts.connect(job[0], 2, int(job[1]))
    results = {
        name: {"evaluation": evaluate_model(name)}
        | {variant: run_step(name, **VARIANTS[variant]) for variant in variants.split(",")}
        for name in tiny.DETECTORS
    }
    if hosts.is_primary_process():
        with open(output, "w") as file:
            json.dump(results, file)
