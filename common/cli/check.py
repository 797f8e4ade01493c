"""`--mode check`: a dataset's statistics, sample images and problems."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.data.discovery.paths import SPLITS
from common.data.formats.coco_writer import convert_to_coco
from common.data.records import Dataset, Problem, get_representative_records
from common.data.sources import list_data_inputs, open_dataset
from common.data.validation.checks import describe_missing_objects, describe_repairs, has_objects, inspect_dataset
from common.data.validation.statistics import summarize_dataset
from common.errors import UserError, format_list
from common.images.decoding import ImageError, read_image
from common.images.drawing import draw_boxes, make_image_grid
from common.images.encoding import encode_image
from common.system.files import encode_json
from common.system.logging import logger
from common.system.outputs import OutputDirectory

_SAMPLE_IMAGE_COUNT = 12
_SAMPLE_IMAGE_SIZE = (640, 640)
_GENERATED_RECORD_COUNT = 500  # For each split.


def run_check(flags: argparse.Namespace, overrides: dict[str, str]) -> int:
    """Checks `--data` and returns the exit status. Raises `UserError` if it cannot be trained on."""
    if unused_keys := overrides.keys() - {"font"}:
        raise UserError(f"--mode check does not use --config.{min(unused_keys)}. Its only config key is font.")
    if not check_data(flags.data, flags.output, images=flags.images, data_format=flags.data_format, **overrides):
        raise UserError(f"--data {flags.data} has problems that would stop training. They are listed above.")
    return 0


def check_data(
    data: str | Path,
    output_directory: str | Path,
    *,
    images: str | Path | None = None,
    data_format: str | None = None,
    font: str | None = None,
) -> bool:
    """Logs a summary, and writes it with sample images and the annotations. Returns whether `data` is trainable."""
    file_names = ["summary.json", "samples.jpg", *(f"annotations_{split}.json" for split in SPLITS)]
    output = OutputDirectory(output_directory, "results", file_names, inputs=list_data_inputs(data, output_directory))
    dataset = open_dataset(data, images=images, data_format=data_format)
    if dataset.is_generated:
        logger.info(f"The images are generated; these are the first {_GENERATED_RECORD_COUNT} of each split.")
        splits = {
            split: get_representative_records(records, _GENERATED_RECORD_COUNT)
            for split, records in dataset.splits.items()
        }
        dataset = dataclasses.replace(dataset, splits=splits)
    dataset = inspect_dataset(dataset, list(dataset.splits))
    training_split = dataset.training_split or "test"
    if not (has_training_objects := has_objects(dataset.splits[training_split])):
        message = describe_missing_objects(training_split, dataset.splits[training_split])
        problem = Problem(str(data), "", message, fatal=True, split=training_split)
        dataset = dataclasses.replace(dataset, problems=[*dataset.problems, problem])

    summary = summarize_dataset(dataset)
    files = {"summary.json": encode_json(summary)}
    if samples := _draw_samples(dataset, font):
        files["samples.jpg"] = encode_image(make_image_grid(samples))
    for split, records in dataset.splits.items():
        files[f"annotations_{split}.json"] = encode_json(convert_to_coco(records, dataset.classes), indent=None)
    output.write_files(files.items())

    table = _format_statistics(summary["statistics"])
    logger.info(f"{data}: {dataset.format} format, {len(dataset.classes):,} classes\n\n{table}\n")
    for line in describe_repairs(dataset.problems):
        logger.info(f"Harmless: {line}")
    if errors := [problem for problem in dataset.problems if problem.fatal]:
        logger.warning(f"Problems that stop training ({len(errors):,}):\n  " + format_list(errors, 50, "\n  "))
        if has_training_objects:
            logger.info("Fix them, or train without these files by adding --config.skip_bad_files=True.")
    else:
        logger.info("No problem stops training.")
    logger.info(f"Wrote {', '.join(files)} to {output_directory}")
    return not errors


def _format_statistics(statistics_by_split: dict[str, dict[str, Any]]) -> str:
    """Returns a table with a column for each split. Row names come last, so wide characters do not misalign it."""
    columns = list(statistics_by_split.values())

    def format_row(name: str, counts: list[int]) -> str:
        return "".join(f"{count:>10,}" for count in counts) + f"  {name}"

    header = "".join(f"{split:>10}" for split in statistics_by_split)
    total_rows = [
        format_row(key.replace("_", " "), [column[key] for column in columns])
        for key in columns[0]
        if key != "boxes_per_class" and (key == "boxes" or any(column[key] for column in columns))
    ]
    class_rows = [
        format_row(name, [column["boxes_per_class"][name] for column in columns])
        for name in columns[0]["boxes_per_class"]
    ]
    return "\n".join([header, *total_rows, "", format_list(class_rows, 100, "\n")])


def _draw_samples(dataset: Dataset, font: str | None) -> list[Image.Image]:
    """Returns evenly spaced images of every split, with their boxes drawn."""
    samples = []
    for records in dataset.splits.values():
        candidates = [record for record in records if len(record.boxes)] or records
        sample_count = min(len(candidates), _SAMPLE_IMAGE_COUNT // len(dataset.splits))
        for index in range(sample_count):
            record = candidates[index * len(candidates) // sample_count]
            try:
                image = read_image(record.picture, min_size=_SAMPLE_IMAGE_SIZE).copy()
            except ImageError:
                continue  # `dataset.problems` reports it.
            image.thumbnail(_SAMPLE_IMAGE_SIZE)
            boxes = record.boxes * np.tile([image.width / record.width, image.height / record.height], 2)
            names = [dataset.classes.names[label] for label in record.labels]
            samples.append(draw_boxes(image, boxes, names, font=font))
    return samples
