"""This package's workloads in `benchmarks.speed`.

Each `prepare_*` function does the untimed setup, and returns a function that runs one iteration. `directory` holds the
dataset in `data/` and the weights in `detr/`.
"""

import dataclasses
import functools
import itertools
import json
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import inputs
from common.api import Api
from common.config.overrides import apply_overrides
from common.data.pipeline import Batches
from common.data.prefetch import get_default_worker_count, prefetch_batches
from common.data.sources import open_dataset
from common.inference.batching import choose_batch_size
from common.method import Method, Task
from common.model_factory import compute_variable_shapes, initialize_variables
from common.nn.detr_encoder import EncoderOutput
from common.nn.variables import unflatten_variables
from common.runtime import choose_runtime
from common.training import sharding
from common.training.preparation import make_batches
from common.training.resolution import resolve_task
from common.training.state import initialize_state
from common.training.step import compile_step
from common.weights.sources import read_weights
from pix2seq_jax import decoding

Workload = Callable[[], Any]
PIX2SEQ_640 = {"image_size": 640, "model.tokenizer.bins": 1000, "model.tokenizer.unused": 1000}


def get_peak_device_bytes() -> int:
    """Returns the first device's peak memory, or 0 on a CPU."""
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def _create_task(detector: str, directory: Path, batch_size: int, dropout: float = 0.0) -> tuple[Method, Task, Batches]:
    """Resolves `coco_r50` for the dataset. Attention `dropout` is off by default, as in the baseline."""
    api, dataset = Api(detector), open_dataset(directory / "data")
    overrides = {"batch_size": batch_size, "model.attention_dropout": dropout}
    config = apply_overrides(api.load_config("coco_r50"), overrides | (PIX2SEQ_640 if detector == "pix2seq" else {}))
    method, records = api.get_default_method(), dataset.splits["all"]
    task = resolve_task(method, config, None, dataset.classes, records)
    return method, task, make_batches(method, task, records)


class _Trainer:
    """The jitted training step and its state."""

    def __init__(self, method: Method, task: Task, directory: Path, dtype: str) -> None:
        runtime = choose_runtime(jax.devices(), dtype, training=True)
        assert runtime.mesh is not None
        self.mesh = runtime.mesh
        if method.name == "detr":
            variables = read_weights(directory / "detr", method.import_official).variables
        else:
            variables = initialize_variables(method, task.spec, 0)
        self.state = initialize_state(method, task, self.mesh, variables)
        self.train_step = compile_step(method, task, runtime, self.state)

    def put_batch(self, batch: Any) -> Any:
        return sharding.put_batch(batch, self.mesh)

    def compile_step(self, batch: Any) -> None:
        self.train_step.lower(self.state, batch, 0, 1, 1e-6).compile()

    def run_steps(self, batches: Iterable[Any]) -> None:
        for batch in batches:
            self.state, metrics = self.train_step(self.state, batch, 0, 1, 1e-6)
        assert np.isfinite(metrics["loss"])


def prepare_training_step(
    directory: Path, dtype: str, batch_size: int, steps: int, detector: str = "detr", dropout: float = 0.0
) -> Workload:
    """Returns a workload that takes `steps` steps on one batch that is already on the device."""
    method, task, batches = _create_task(detector, directory, batch_size, dropout)
    trainer, batch = _Trainer(method, task, directory, dtype), batches(0)
    if detector == "detr":
        batch["pixels"] = inputs.generate_pixels(batch_size)[None]
        batch["sizes"] = np.tile(np.array([800, 1333], np.int32), (1, batch_size, 1))
    batch = trainer.put_batch(batch)
    return lambda: trainer.run_steps([batch] * steps)


def prepare_file_training(directory: Path, dtype: str, batch_size: int, steps: int, detector: str = "detr") -> Workload:
    """Returns a workload that takes `steps` steps from JPEG files, through the input pipeline."""
    method, task, batches = _create_task(detector, directory, batch_size)
    trainer = _Trainer(method, task, directory, dtype)
    # Every iteration repeats the same steps, so the first one compiles every shape.
    prefetched = prefetch_batches(
        dataclasses.replace(batches), itertools.cycle(range(steps)), get_default_worker_count()
    )

    @functools.cache
    def compile_shapes() -> None:
        """Compiles in parallel, which is faster on many cores."""
        batch_by_shape = {batch["pixels"].shape: batch for batch in map(batches, range(steps))}
        with ThreadPoolExecutor(get_default_worker_count()) as pool:
            list(pool.map(trainer.compile_step, map(trainer.put_batch, batch_by_shape.values())))

    def run_steps() -> None:
        compile_shapes()
        trainer.run_steps(trainer.put_batch(next(prefetched)) for _ in range(steps))

    return run_steps


def write_training_sizes(directory: Path, batch_size: int, steps: int) -> None:
    """Writes DETR's image sizes in `prepare_file_training`, so that the baseline trains on as many pixels."""
    _, _, batches = _create_task("detr", directory, batch_size)
    sizes = [size for step in range(steps) for size in batches(step)["sizes"][0].tolist()]
    (directory / "sizes.json").write_text(json.dumps(sizes))


def prepare_inference(directory: Path, dtype: str, batch_size: int) -> Workload:
    """Returns a workload that runs DETR on `batch_size` images of 800x1333 that are already on the device."""
    predictor = Api("detr").load(directory / "detr", dtype=dtype).predictor
    row_count = choose_batch_size(predictor, (800, 1333), batch_size)  # The batch size that predict would choose.
    batches = jax.device_put(np.split(inputs.generate_pixels(batch_size), batch_size // row_count))
    sizes = jnp.tile(jnp.array([800, 1333]), (row_count, 1))

    def run_inference() -> list[float]:
        detections = [predictor.jitted_detect_batch(predictor.variables, pixels, sizes, 0) for pixels in batches]
        return np.sort(jax.block_until_ready(detections)[0].scores[0]).tolist()

    return run_inference


def prepare_file_inference(directory: Path, dtype: str, image_count: int) -> Workload:
    """Returns a workload that calls a DETR detector on `image_count` JPEG files."""
    detector = Api("detr").load(directory / "detr", dtype=dtype)
    paths = sorted(directory.glob("data/*.jpg"))[:image_count]
    return lambda: np.sort(detector(paths, 0)[0].scores).tolist()


def prepare_decoding(directory: Path, dtype: str, batch_size: int) -> Workload:
    """Returns a workload that generates 500 tokens per image with Pix2Seq-R50's decoder, over 400 encoder tokens."""
    method, task, _ = _create_task("pix2seq", directory, batch_size)
    runtime = choose_runtime(jax.devices()[:1], dtype)
    decoder = decoding.make_step_decoder(task.spec.architecture, runtime)
    rng = np.random.default_rng(0)
    # Like the baseline, the process holds no encoder weights.
    shapes = unflatten_variables(compute_variable_shapes(method, task.spec))["params"]["decoder"]

    def sample_parameter(path: Any, shape: jax.ShapeDtypeStruct) -> jax.Array:
        # A loaded detector keeps its kernels in the compute dtype too.
        parameter_dtype = decoder.runtime.dtype if path[-1].key == "kernel" else shape.dtype
        return jax.device_put((0.05 * rng.standard_normal(shape.shape, shape.dtype)).astype(parameter_dtype))

    variables = {"params": jax.tree.map_with_path(sample_parameter, shapes)}
    unused: Any = None  # The decoder reads neither the position encodings nor the grid.
    encoded = EncoderOutput(jnp.array(rng.standard_normal((batch_size, 400, 256), np.float32)), unused, unused, None)

    @functools.partial(jax.jit, compiler_options=runtime.compiler_options)
    def generate_tokens(variables: Any, encoded: EncoderOutput) -> jax.Array:
        is_finished = jnp.zeros(batch_size, bool)
        return decoding.generate_tokens(task.spec, decoder, variables, encoded, is_finished, jax.random.key(0)).tokens

    return lambda: np.testing.assert_equal(np.count_nonzero(generate_tokens(variables, encoded)), 501 * batch_size)


def prepare_augmentation(directory: Path, image_count: int) -> Workload:
    """Returns a workload that decodes and augments `image_count` images on one core, in batches of 2."""
    cv2.setNumThreads(0)
    _, _, batches = _create_task("detr", directory, 2)
    return lambda: len([batches(step) for step in range(image_count // 2)])


def prepare_predict_command(directory: Path) -> Workload:
    """Returns a workload that runs the predict command on one image."""
    flags = [f"--weights={directory}/detr", f"--input={directory}/data/00000.jpg", f"--output={directory}/out"]
    command = [sys.executable, "-m", "detr_jax.main", "--mode=predict", *flags]
    return lambda: subprocess.run(command, check=True, capture_output=True).returncode
