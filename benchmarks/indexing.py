"""Measures the time and memory to index and check a COCO file of train2017's size, and one of a tenth of it.

    python benchmarks/indexing.py [--images 118000]

The full-size file is generated with 118,000 images and 860,000 boxes with polygons. Each is read in a new process.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))  # A script has only its own directory on the path.

from benchmarks.processes import get_peak_host_bytes, run_in_new_process
from common.data.coco_classes import COCO_CLASSES
from common.data.sources import open_dataset
from common.data.validation.checks import inspect_dataset

BOXES_PER_IMAGE = 860_000 / 118_000
ANNOTATION_FILE = "annotations/instances_train2017.json"


def write_train2017(directory: Path, image_count: int) -> None:
    """Writes a dataset in COCO's own layout. The images are hard links to a few JPEGs, so they take little space."""
    rng = np.random.default_rng(0)
    (directory / "train2017").mkdir()
    (directory / "annotations").mkdir()
    images = [
        {"id": index, "file_name": f"{index:012}.jpg", "height": 480, "width": 640} for index in range(image_count)
    ]
    for index in range(image_count):
        path = directory / "train2017" / f"{index:012}.jpg"
        if index % 1000:
            path.hardlink_to(path.with_name(f"{index - index % 1000:012}.jpg"))
        else:
            Image.effect_noise((640, 480), 30).convert("RGB").save(path)
    categories = [
        {"id": class_id, "name": name} for class_id, name in zip(COCO_CLASSES.ids, COCO_CLASSES.names, strict=True)
    ]
    polygons = [json.dumps(rng.uniform(0, 480, 2 * rng.integers(8, 44)).round(2).tolist()) for _ in range(1000)]
    box_count = round(image_count * BOXES_PER_IMAGE)
    boxes = rng.uniform(1, 240, (box_count, 4)).round(2).tolist()
    image_ids = rng.integers(image_count, size=box_count).tolist()
    class_ids = rng.choice(COCO_CLASSES.ids, box_count).tolist()
    with (directory / ANNOTATION_FILE).open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [')
        for index, (box, image_id, class_id) in enumerate(zip(boxes, image_ids, class_ids, strict=True)):
            file.write(
                f'{"," if index else ""}{{"segmentation": [{polygons[index % 1000]}], "area": {box[2] * box[3] / 2}, '
                f'"iscrowd": 0, "image_id": {image_id}, "bbox": {box}, "category_id": {class_id}, "id": {index}}}'
            )
        file.write("]}")


def measure_dataset(directory: Path) -> list[str]:
    """Indexes the dataset in `directory`, checks it with a cold and then a warm cache, and returns a table row."""
    os.environ["XDG_CACHE_HOME"] = str(directory / ".cache")
    times = [time.perf_counter()]
    dataset = open_dataset(directory)
    times.append(time.perf_counter())
    inspect_dataset(dataset, ["train"])
    times.append(time.perf_counter())
    dataset = inspect_dataset(dataset, ["train"])
    times.append(time.perf_counter())
    assert not dataset.problems, dataset.problems[0]
    records = dataset.splits["train"]
    return [
        f"{len(records):,}",
        f"{sum(len(record.boxes) for record in records):,}",
        f"{(directory / ANNOTATION_FILE).stat().st_size / 1e6:.0f} MB",
        *(f"{seconds:.1f} s" for seconds in np.diff(times)),
        f"{get_peak_host_bytes() / 1e9:.2f} GB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=118_000)
    flags = parser.parse_args()
    print("| Images | Boxes | File | Indexing | First check | Later checks | Peak memory |", flush=True)
    print("|---" * 7 + "|", flush=True)
    for image_count in (flags.images // 10, flags.images):
        with tempfile.TemporaryDirectory() as directory:
            run_in_new_process(write_train2017, Path(directory), image_count)
            print(f"| {' | '.join(run_in_new_process(measure_dataset, Path(directory)))} |", flush=True)


if __name__ == "__main__":
    main()
