"""Schedules images onto a predictor: groups them by padded shape, decodes ahead, and streams their detections."""

import collections
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import UInt8

from common.boxes import compute_area
from common.errors import UserError
from common.images.decoding import read_image_size
from common.images.preprocessing import load_resized_image
from common.images.sources import LazyImageSource
from common.inference.detections import Detections
from common.inference.predictor import Predictor
from common.method import BatchDetections
from common.ops.batch_size import choose_device_batch_size
from common.ops.memory import explain_out_of_memory
from common.spec import Classes, Preprocessing, Size, round_up

_PREFETCH_BATCH_COUNT = 2


class _Example(NamedTuple):
    """An image whose header has been read."""

    source_index: int
    source: LazyImageSource
    original_size: Size
    resized_size: Size


class _Batch(NamedTuple):
    """Examples with the same padded shape. Rows beyond them are padding examples."""

    examples: list[_Example]
    batch_size: int
    padded_shape: Size


class _DecodingBatch(NamedTuple):
    """A batch whose `pixels` are being filled, by one of `futures` for each example."""

    examples: list[_Example]
    pixels: UInt8[np.ndarray, "batch height width 3"]
    futures: list[Future[None]]


def stream_detections(
    predictor: Predictor, sources: Sequence[LazyImageSource], *, attention: bool = False
) -> Generator[tuple[int, Detections | UserError]]:
    """Yields each image's index in `sources` with its detections, or with the error that reading it raised.

    Results come in batch order, not in index order, and have no score threshold.
    """
    preprocessing, examples = predictor.spec.preprocessing, []
    for index, source in enumerate(sources):
        try:
            size = read_image_size(source)
        except UserError as error:
            yield index, error
        else:
            examples.append(_Example(index, source, size, preprocessing.compute_resized_size(size)))
    batches = _plan_batches(predictor, examples, attention)

    # While the devices run one batch, threads decode the next ones and the caller consumes the previous one.
    with ThreadPoolExecutor() as pool, explain_out_of_memory("Lower --config.batch_size or --config.image_size."):
        remaining = (_start_decoding(pool, preprocessing, batch) for batch in batches)
        decoding = collections.deque(itertools.islice(remaining, _PREFETCH_BATCH_COUNT))
        running: collections.deque[tuple[dict[int, _Example], BatchDetections]] = collections.deque()
        while decoding:
            decoding.extend(itertools.islice(remaining, 1))
            batch = decoding.popleft()
            sizes, examples_by_row = np.zeros((len(batch.pixels), 2), np.int32), {}
            for row, (example, future) in enumerate(zip(batch.examples, batch.futures, strict=True)):
                try:
                    future.result()
                except UserError as error:  # The row keeps a size of zero, which makes it a padding example.
                    yield example.source_index, error
                else:
                    sizes[row], examples_by_row[row] = example.resized_size, example
            running.append((examples_by_row, predictor.predict_batch(batch.pixels, sizes, attention=attention)))
            while len(running) > (1 if decoding else 0):
                yield from _split_batch(*running.popleft(), predictor.spec.classes)


def choose_batch_size(predictor: Predictor, padded_shape: Size, image_count: int, *, attention: bool = False) -> int:
    """Returns the static batch size for `image_count` images of `padded_shape`, a multiple of the device count.

    `image_count` is rounded up to a power of two, so that few sizes are compiled. Unless the predictor has a
    `batch_size`, the result is halved until the batch fits in the devices' memory.
    """
    device_count = jax.local_device_count()
    automatic_size = device_count * choose_device_batch_size(
        padded_shape, predictor.spec.preprocessing, predictor.runtime
    )
    batch_size = min(predictor.batch_size or automatic_size, 1 << (image_count - 1).bit_length())
    batch_size = round_up(batch_size, device_count)
    if predictor.batch_size is None:
        while batch_size > device_count and not predictor.has_memory_for(batch_size, padded_shape, attention=attention):
            batch_size = round_up(batch_size / 2, device_count)
    return batch_size


def _plan_batches(predictor: Predictor, examples: Iterable[_Example], attention: bool) -> list[_Batch]:
    examples_by_shape = collections.defaultdict(list)
    for example in examples:
        examples_by_shape[predictor.spec.preprocessing.compute_padded_shape([example.resized_size])].append(example)
    batches = []
    for padded_shape, group in examples_by_shape.items():
        batch_size = choose_batch_size(predictor, padded_shape, len(group), attention=attention)
        for start in range(0, len(group), batch_size):
            batches.append(_Batch(group[start : start + batch_size], batch_size, padded_shape))
    return batches


def _start_decoding(pool: Executor, preprocessing: Preprocessing, batch: _Batch) -> _DecodingBatch:
    pixels = np.zeros((batch.batch_size, *batch.padded_shape, 3), np.uint8)

    def decode_row(row: int, example: _Example) -> None:
        height, width = example.resized_size
        pixels[row, :height, :width] = load_resized_image(preprocessing, example.source, example.resized_size)

    futures = [pool.submit(decode_row, row, example) for row, example in enumerate(batch.examples)]
    return _DecodingBatch(batch.examples, pixels, futures)


def _split_batch(
    examples_by_row: dict[int, _Example], outputs: BatchDetections, classes: Classes
) -> Iterator[tuple[int, Detections]]:
    """Waits for `outputs`, and yields each example's index and detections."""
    outputs = jax.device_get(outputs)
    for row, example in examples_by_row.items():
        yield example.source_index, _extract_detections(outputs, row, example, classes)


def _extract_detections(outputs: BatchDetections, row: int, example: _Example, classes: Classes) -> Detections:
    """Returns the non-empty slots of `row` by descending score, in pixels of the original image."""
    height, width = example.original_size
    scores, class_indices = np.asarray(outputs.scores[row]), np.asarray(outputs.labels[row])
    boxes = np.asarray(outputs.boxes[row]) * np.array([width, height] * 2, np.float32)
    order = np.argsort(-scores, kind="stable")
    order = order[(scores[order] >= 0) & (compute_area(boxes[order]) > 0)]
    detections = Detections(boxes[order], scores[order], class_indices[order], classes, example.source)
    if outputs.attention is None:
        return detections
    assert outputs.grid is not None and outputs.stride is not None
    grid = np.asarray(outputs.grid[row])
    maps = np.asarray(outputs.attention[row])[order, :, : grid.prod()]
    bottom, right = (grid * outputs.stride * np.divide(example.original_size, example.resized_size)).tolist()
    return dataclasses.replace(
        detections, attention=maps.reshape(*maps.shape[:2], *grid), attention_box=(0.0, 0.0, right, bottom)
    )
