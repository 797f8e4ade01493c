"""Takes one training step and predicts, for each case that has this process's device count.

Usage: run_recipes.py CASES.json OUTPUT.json
"""

import json
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
import optax
import simulation
import tiny

from common.config.overrides import apply_overrides
from common.data.shapes import CLASSES, Shapes
from common.detector import Detector
from common.training import sharding
from common.training.preparation import make_batches
from common.training.resolution import resolve_task
from common.training.state import initialize_state
from common.training.step import compile_step
from common.weights.sources import read_weights


def run_case(hardware, recipe, changes):
    detector, config_name = recipe.split("/")
    method, records = tiny.get_method(detector), Shapes(0, 8)[:]
    request = apply_overrides(tiny.get_package(detector).load_config(config_name), changes)
    pretrained = read_weights(request.weights, method.import_official) if request.weights else None
    task = resolve_task(method, request, pretrained, CLASSES, records)
    variables = tiny.make_random_variables(task.spec)
    variables = method.warm_start(task.spec, variables, pretrained) if pretrained else variables

    simulation.kernel_shapes.clear()
    runtime = simulation.choose_runtime(hardware, jax.devices(), request.dtype, training=True, remat=request.remat)
    state = initialize_state(method, task, runtime.mesh, variables)
    batch = sharding.put_batch(make_batches(method, task, records)(0), runtime.mesh)
    state, metrics = compile_step(method, task, runtime, state)(state, batch, 0, 1, 1e-4)
    # After one step, the first moment is a multiple of the gradient.
    moments = sharding.gather_to_host(optax.tree.get(state.optimizer, "mu"), runtime.mesh)
    training_kernels = list(simulation.kernel_shapes)

    detections = Detector(method, task.spec, variables, dtype=request.dtype)(
        [record.picture() for record in records[:4]], 0
    )
    return {
        "dtype": np.dtype(runtime.dtype).name,
        "loss": float(metrics["loss"]),
        "gradient": np.concatenate([moments[name].ravel()[:200] for name in sorted(moments)]).tolist(),
        "sharded_count": sum(not array.is_fully_replicated for array in state.params.values()),
        "training_kernels": training_kernels,
        "prediction_kernels": simulation.kernel_shapes[len(training_kernels) :],
        "scores": [result.scores.tolist() for result in detections],
    }


if __name__ == "__main__":
    sharding.MIN_SHARDED_SIZE = 16
    results = {}
    for name, (hardware, device_count, recipe, changes) in json.loads(Path(sys.argv[1]).read_text()).items():
        if device_count == jax.device_count():
            try:
                with simulation.simulate(hardware):
                    results[name] = run_case(hardware, recipe, changes)
            except Exception:  # It fails its own test only.
                results[name] = {"error": traceback.format_exc()}
    Path(sys.argv[2]).write_text(json.dumps(results))
