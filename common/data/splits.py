"""Selects the images for training, validation and evaluation."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from common.data.discovery.paths import infer_split_from_name
from common.data.holdout import hold_out_records
from common.data.provenance import Provenance
from common.data.records import Dataset, GeneratedRecords, Record
from common.data.validation.checks import describe_missing_objects, has_objects, validate_dataset
from common.data.validation.duplicates import find_copies
from common.errors import UserError, format_list
from common.system.logging import logger


class Splits(NamedTuple):
    """The training and validation records of a run."""

    train: Sequence[Record]
    val: Sequence[Record]


def list_training_splits(dataset: Dataset) -> list[str]:
    """Returns the name of the split to train on, followed by `val` if that is another split. Never `test`."""
    if (training_split := dataset.training_split) is None:
        raise UserError("The data has only a test split, which is never trained on. Add a train split, or rename it.")
    return [training_split, "val"] if training_split != "val" and "val" in dataset.splits else [training_split]


def read_training_data(dataset: Dataset, *, skip_bad_files: bool) -> Splits:
    """Returns the validated training and `val` records as the dataset divides them. `val` may be empty."""
    training_split, *other_splits = names = list_training_splits(dataset)
    if training_split == "val":
        logger.warning("The data has no train split, so its val split is the training data.")
    splits = validate_dataset(dataset, names, skip_bad_files=skip_bad_files).splits
    if not has_objects(train := splits[training_split]):
        raise UserError(f"The data has {describe_missing_objects(training_split, train)}.")
    return Splits(train, splits["val"] if other_splits else [])


def choose_splits(data: Splits, seed: int, inherited: Provenance | None = None) -> Splits:
    """Returns the records that a new run trains and validates on.

    Args:
        data: The result of `read_training_data`. Copies of training images are removed from its `val` split. If no
            boxes remain there, training images are held out.
        seed: Selects the held-out images.
        inherited: The provenance of the run's pretrained weights.
    """
    train, val = data
    reason = "The val split has no boxes" if val else "No validation split"
    if not isinstance(train, GeneratedRecords) and val and (copies := find_copies(val, train)):
        logger.warning(
            f"{len(copies):,} of the {len(val):,} val images are copies of training images, and are excluded from "
            "validation. --mode check lists them all."
        )
        val = [record for index, record in enumerate(val) if index not in copies]
        reason = "No other val image has boxes"
    if has_objects(val):
        return Splits(train, val)
    remaining, held_out = hold_out_records(train, seed, inherited)
    if not held_out:
        logger.warning(
            f"{reason}, and too few of the {len(train):,} images are distinct to hold some out: validating on the "
            "training images. The scores will be higher than on new images."
        )
        return Splits(train, train)
    logger.info(f"{reason}: holding out {len(held_out):,} of the {len(train):,} training images as val (seed {seed}).")
    return Splits(remaining, held_out)


def select_evaluation_split(
    dataset: Dataset, name: str | None, *, skip_bad_files: bool, provenance: Provenance | None = None
) -> Sequence[Record]:
    """Returns the validated records of the split `name`: by default `val`, or the only split.

    If the model with this `provenance` trained on `dataset`, the default is the images that its run held out. So is
    `val`, if the dataset has no such split.
    """

    @functools.cache
    def validate_split(split: str) -> Sequence[Record]:
        # A split that cannot be read at all stops training, but need not stop the evaluation of another.
        problems = [problem for problem in dataset.problems if problem.split in (None, split)]
        subset = dataclasses.replace(dataset, problems=problems)
        return validate_dataset(subset, [split], skip_bad_files=skip_bad_files).splits[split]

    available = list(dataset.splits)
    default_split = available[0] if len(available) == 1 else "val"
    split = (infer_split_from_name(name) or name.lower()) if name else default_split
    is_held_out_requested = not name or (split == "val" and split not in available)
    if provenance and provenance.held_out and is_held_out_requested and dataset.training_split:
        for candidate in reversed(list_training_splits(dataset)):
            records = validate_split(candidate)
            unseen = [record for record in records if not provenance.was_trained_on(record)]
            held_out = [record for record in unseen if record.digest in provenance.held_out]
            if len(unseen) < len(records) and has_objects(held_out):
                logger.warning(
                    f"Scoring the {len(held_out):,} images that the model's run held out. --split {candidate} scores "
                    f"all {len(records):,}, of which it trained on {len(records) - len(unseen):,}."
                )
                return held_out
            if has_objects(unseen):
                break
    if split not in available:
        raise UserError(f"The data has no {name or split} split. Choose one with --split: {format_list(available)}.")
    if not has_objects(records := validate_split(split)):
        logger.warning(f"The {split} split has no boxes, so there are detections but no scores.")
    return records
