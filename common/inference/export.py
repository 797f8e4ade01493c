"""Exports a detector as files that other programs run."""

import os
from collections.abc import Iterator
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt8

from common.boxes import compute_area
from common.errors import UserError
from common.inference.predictor import Predictor, detect_batch
from common.method import Method
from common.nn.backbones.registry import prepare_inference_variables
from common.nn.variables import Variables
from common.runtime import Runtime
from common.spec import Spec
from common.system.outputs import OutputDirectory

PLATFORMS = ("cpu", "cuda", "tpu")


class ExportableDetector(Protocol):
    """The part of `common.detector.Detector` that an export reads."""

    method: Method
    spec: Spec
    variables: Variables
    predictor: Predictor

    def encode_model(self) -> dict[str, bytes]: ...


def export_model(detector: ExportableDetector, output_directory: str | os.PathLike[str], format: str) -> list[str]:
    """Writes the files of `format` and returns their names. Never replaces a file by one with other content."""
    exporters = {"jax": export_jax, **detector.method.exports}
    if format not in exporters:
        raise UserError(f"{detector.method.name} cannot be exported as {format}. Its formats: {', '.join(exporters)}.")
    return OutputDirectory(output_directory, "export").write_files(exporters[format](detector))


def export_jax(detector: ExportableDetector) -> Iterator[tuple[str, bytes]]:
    """Yields the files of a model directory, and a float32 `jax.export` program that embeds the variables."""
    yield from detector.encode_model().items()
    method, spec, seed = detector.method, detector.spec, detector.predictor.seed
    variables = prepare_inference_variables(spec.architecture, detector.variables)
    square_size = spec.preprocessing.size if spec.preprocessing.resize == "square" else None

    def detect_objects(pixels: UInt8[Array, "batch height width 3"], sizes: Int[Array, "batch 2"]) -> dict[str, Array]:
        if square_size:
            _, height, width, _ = pixels.shape
            pixels = jnp.pad(pixels, [(0, 0), (0, square_size - height), (0, square_size - width), (0, 0)])
        detections = detect_batch(method, spec, Runtime(), jax.tree.map(jnp.asarray, variables), pixels, sizes, seed)
        scores = jnp.where((compute_area(detections.boxes) > 0) & (sizes[:, :1] > 0), detections.scores, -1)
        order = jnp.arange(scores.shape[0])[:, None], jnp.argsort(-scores, stable=True)
        return {"boxes": detections.boxes[order], "scores": scores[order], "labels": detections.labels[order]}

    constraints = [f"{axis} <= {square_size}" for axis in ("height", "width") if square_size]
    shape = jax.export.symbolic_shape("batch, height, width, 3", constraints=constraints)
    inputs = jax.ShapeDtypeStruct(shape, jnp.uint8), jax.ShapeDtypeStruct((shape[0], 2), jnp.int32)
    yield "model.jax", bytes(jax.export.export(jax.jit(detect_objects), platforms=PLATFORMS)(*inputs).serialize())
