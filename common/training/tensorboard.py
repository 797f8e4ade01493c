"""Writes event files for TensorBoard, without TensorFlow.

tensorboardX encodes the events, but does not write them: its writer can neither remove the steps that a resumed run
repeats nor reach every bucket.
"""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath
from PIL import Image, ImageOps

from common.images.encoding import encode_image
from common.system.files import append_bytes, write_atomic

MAX_IMAGE_SIDE = 1600


class ScalarWriter:
    """One file that mirrors metrics.jsonl. Each start replaces it under a later name, which TensorBoard detects."""

    def __init__(self, directory: epath.Path, history: Sequence[Mapping[str, Any]]) -> None:
        earlier_paths = list(directory.glob("events.out.tfevents.*.scalars"))
        self._path = directory / f"events.out.tfevents.{time.time_ns()}.scalars"
        # START makes a running TensorBoard discard the events that it has read.
        header: list[dict[str, Any]] = [
            {"file_version": "brain.Event:2"},
            {"step": 0, "session_log": {"status": "START"}},
        ]
        write_atomic(self._path, _encode_events([*header, *map(_make_scalar_event, history)]))
        for path in earlier_paths:
            path.unlink()

    def append(self, metrics: Mapping[str, Any]) -> None:
        append_bytes(self._path, _encode_events([_make_scalar_event(metrics)]))


def write_image(directory: epath.Path, step: int, image: Image.Image) -> None:
    """Writes `image` to a file of its own, so that a repeated evaluation of `step` replaces it."""
    image = ImageOps.contain(image, (MAX_IMAGE_SIDE,) * 2) if max(image.size) > MAX_IMAGE_SIDE else image
    fields = {"width": image.width, "height": image.height, "encoded_image_string": encode_image(image)}
    event = {"step": step, "summary": {"value": [{"tag": "validation/detections", "image": fields}]}}
    write_atomic(directory / "pictures" / f"events.out.tfevents.{step:012}", _encode_events([event]))


def _make_scalar_event(metrics: Mapping[str, Any]) -> dict[str, Any]:
    values = [
        {"tag": f"{'validation' if name.startswith('AP') else 'train'}/{name}", "simple_value": value}
        for name, value in metrics.items()
        if name != "step" and value is not None
    ]
    return {"step": metrics["step"], "summary": {"value": values}}


def _encode_events(events: Sequence[dict[str, Any]]) -> bytes:
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "events")
        writer = RecordWriter(str(path))
        for event in events:
            writer.write(Event(wall_time=time.time(), **event).SerializeToString())
        writer.close()
        return path.read_bytes()
