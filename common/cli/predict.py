"""`--mode predict`: from image files to detections.json and drawings."""

import collections
import contextlib
import os
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from common import hosts
from common.errors import UserError
from common.images.decoding import find_images
from common.images.encoding import encode_image
from common.inference.batching import stream_detections
from common.inference.detections import Detections
from common.inference.host_shards import HostResults, get_host_indices, merge_host_results
from common.inference.predictor import Predictor
from common.system.files import encode_json
from common.system.logging import logger, make_progress_bar
from common.system.outputs import OutputDirectory
from common.system.signals import StopRequest, exit_with_signal

DRAWING_DIRECTORY = "pictures"
ATTENTION_DIRECTORY = "attention"
DETECTIONS_FILE = "detections.json"
_MAX_PENDING_DRAWINGS = 64


def find_inputs(source: str) -> dict[str, Path]:
    """Returns the path of each image in the file or directory `source`, by its name relative to the directory."""
    path = Path(source).expanduser()
    if not os.path.exists(path):
        raise UserError(f"--input {source} does not exist.")
    if not path.is_dir():
        return {path.name: path}
    if paths := {image_path.relative_to(path).as_posix(): image_path for image_path in find_images(path)}:
        return paths
    raise UserError(f"--input {source} contains no images.")


def list_outputs(image_names: Iterable[str], *, attention: bool) -> list[str]:
    """Returns the names of the files that `predict_files` may write."""
    directories = (DRAWING_DIRECTORY, ATTENTION_DIRECTORY) if attention else (DRAWING_DIRECTORY,)
    return [DETECTIONS_FILE, *(f"{directory}/{name}" for name in image_names for directory in directories)]


def predict_files(
    predictor: Predictor,
    paths: dict[str, Path],
    output: OutputDirectory,
    threshold: float,
    *,
    attention: bool,
    font: str,
) -> bool:
    """Writes the detections and drawings of `paths`, and returns whether every image was read and drawn.

    `paths` is the result of `find_inputs`. After a signal or an exception, the detections so far are still written.
    """
    names = list(paths)
    host_indices = get_host_indices(len(names))
    results: HostResults = []
    failures: list[str] = []

    def write_drawings(name: str, detections: Detections) -> None:
        suffix = os.path.splitext(name)[1]
        try:
            output.write_file(f"{DRAWING_DIRECTORY}/{name}", encode_image(detections.draw(font), suffix))
            if attention and len(detections):
                attention_maps = detections.draw_attention(font)
                output.write_file(f"{ATTENTION_DIRECTORY}/{name}", encode_image(attention_maps, suffix))
        except (OSError, ValueError) as error:  # An encoder's size limit, or an input that was deleted meanwhile.
            failures.append(f"Cannot draw {name}: {error}")

    hosts.all_gather(None)  # A barrier: every host has read the manifests.
    output.remove_previous_outputs()
    hosts.all_gather(None)
    pending_drawings: collections.deque[Future[None]] = collections.deque()
    stream = stream_detections(predictor, [paths[names[index]] for index in host_indices], attention=attention)
    with StopRequest() as stop, ThreadPoolExecutor() as pool, contextlib.closing(stream):
        try:
            with make_progress_bar("Predicting", len(host_indices), unit="image") as progress_bar:
                for shard_index, detections in stream:
                    index = host_indices[shard_index]
                    if isinstance(detections, UserError):
                        failures.append(f"Skipped: {detections}")
                    else:
                        detections = detections.filter_by_score(threshold)
                        results.append((index, detections.to_coco(index, names[index])))
                        pending_drawings.append(pool.submit(write_drawings, names[index], detections))
                    while len(pending_drawings) > _MAX_PENDING_DRAWINGS:
                        pending_drawings.popleft().result()
                    progress_bar.update()
                    if stop.signal_number:
                        break
        except BaseException:
            _write_detections(output, [results], threshold)  # The other hosts may never reach `all_gather`.
            raise
        image_count = _write_detections(output, hosts.all_gather(results), threshold)
        for future in pending_drawings:
            future.result()

    for failure in failures:
        print(failure, file=sys.stderr)
    if stop.signal_number:
        logger.info(f"Stopped after {image_count:,} of {len(names):,} images.")
        exit_with_signal(stop.signal_number)
    return image_count == len(names) and not failures


def _write_detections(output: OutputDirectory, results_by_host: list[HostResults], threshold: float) -> int:
    """Writes detections.json on the primary process, and returns the number of images that it covers."""
    entries, image_count = merge_host_results(results_by_host), sum(map(len, results_by_host))
    if hosts.is_primary_process():
        output.write_file(DETECTIONS_FILE, encode_json(entries, indent=None))
    logger.info(f"Images: {image_count:,}. Objects with a score of {threshold:.2f} or more: {len(entries):,}.")
    logger.info(f"Results are in {output.path / DETECTIONS_FILE} and {output.path / DRAWING_DIRECTORY}")
    return image_count
