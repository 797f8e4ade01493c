"""Measures time and memory on inputs that would expose superlinear growth.

    python -m benchmarks.growth

Each row runs in a new process, on generated data.
"""

import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import get_peak_host_bytes, run_in_new_process
from common.data.holdout import hold_out_records
from common.data.records import Record
from common.data.sources import open_dataset
from common.evaluation.coco_metrics import compute_coco_metrics
from common.spec import Classes

LAYOUTS = ("{kind}/clip{clip}", "clip{clip}/{kind}")


def make_records(image_count: int, class_count: int) -> list[Record]:
    """Returns records with 8 random objects each, and with random digests and thumbnails."""
    rng, records, all_false = np.random.default_rng(0), [], np.zeros(8, bool)
    for index in range(image_count):
        corners, sizes = rng.uniform(0, 400, (8, 2)), rng.uniform(10, 200, (8, 2))
        objects = (
            np.hstack([corners, corners + sizes]),
            rng.integers(class_count, size=8),
            all_false,
            all_false,
            sizes.prod(1),
        )
        records.append(Record(index, f"{index}.jpg", "", 640, 640, *objects, rng.bytes(9), rng.bytes(256)))
    return records


def time_scoring(image_count: int, class_count: int) -> float:
    """Returns the seconds to score 100 detections per image: one near each object, and 92 of random classes."""
    rng, records, detections = np.random.default_rng(1), make_records(image_count, class_count), []
    for record in records:
        boxes = np.resize(record.boxes, (100, 4)) + rng.normal(0, 2, (100, 4))
        boxes[:, 2:] -= boxes[:, :2]
        labels = np.append(record.labels, rng.integers(class_count, size=92))
        for box, label, score in zip(boxes.tolist(), labels.tolist(), rng.random(100).tolist(), strict=True):
            detections.append({"image_id": record.image_id, "category_id": label, "bbox": box, "score": score})
    classes = Classes(tuple(range(class_count)), tuple(map(str, range(class_count))))
    start_time = time.perf_counter()
    assert compute_coco_metrics(records, classes, detections)["AP50"] > 0
    return time.perf_counter() - start_time


def time_indexing(layout: str, directory_count: int, has_repeated_names: bool) -> float:
    """Returns the seconds to index 50,000 YOLO images in `directory_count` directories of the given `layout`."""
    Image.new("RGB", (64, 64)).save(jpeg := io.BytesIO(), "JPEG")
    with tempfile.TemporaryDirectory() as root:
        for clip in range(directory_count):
            for kind, suffix, content in (("images", "jpg", jpeg.getvalue()), ("labels", "txt", b"0 .5 .5 .2 .2")):
                directory = Path(root, layout.format(kind=kind, clip=clip))
                directory.mkdir(parents=True)
                for frame in range(50_000 // directory_count):
                    (directory / f"{0 if has_repeated_names else clip}_{frame}.{suffix}").write_bytes(content)
        start_time = time.perf_counter()
        assert sum(len(record.boxes) for record in open_dataset(root).splits["all"]) == 50_000
        return time.perf_counter() - start_time


def time_hold_out(image_count: int) -> float:
    """Returns the seconds to hold out a validation split."""
    records, start_time = make_records(image_count, 80), time.perf_counter()
    assert hold_out_records(records, seed=0)[1]
    return time.perf_counter() - start_time


def measure_case(time_case: Callable[..., float], *arguments: object) -> tuple[float, int]:
    """Returns the case's time in seconds, and the process's peak memory in bytes."""
    return time_case(*arguments), get_peak_host_bytes()


def main() -> None:
    cases: dict[str, tuple] = {
        f"Scoring 5,000 images, {count:,} classes": (time_scoring, 5000, count) for count in (80, 10_000)
    }
    for layout, count in zip(LAYOUTS, (500, 5000), strict=True):
        for names in ("unique", "repeated"):
            name = f"Indexing 50,000 {names} names, {count:,} x `{layout.format(kind='images', clip='N')}`"
            cases[name] = (time_indexing, layout, count, names == "repeated")
    cases |= {f"Holding out from {count:,} images": (time_hold_out, count) for count in (10_000, 100_000)}
    print("| Work | Time | Peak memory |\n|---|---|---|", flush=True)
    for name, case in cases.items():
        seconds, peak_bytes = run_in_new_process(measure_case, *case)
        print(f"| {name} | {seconds:.1f} s | {peak_bytes / 1e9:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
