"""Resolves a config's automatic values for the dataset and the devices, once, when a run starts."""

import copy
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from common.config.overrides import merge_overrides, parse_config, set_key
from common.config.training import TrainingConfig
from common.data.records import GeneratedRecords, Record, get_representative_records
from common.errors import UserError
from common.method import Method, Task
from common.model_factory import create_spec
from common.ops.training_defaults import get_default_batch_size, get_default_epochs
from common.spec import Classes
from common.weights.pretrained import PretrainedWeights

SMALL_OBJECT_PIXELS = 36
"""The side that the automatic `image_size` gives to small objects, within `AUTOMATIC_SIZE_RANGE`."""
AUTOMATIC_SIZE_RANGE = (384, 800)


def parse_request(method: Method, request: ConfigDict) -> TrainingConfig:
    """Returns the validated keys of `request`, whose automatic values are not resolved yet."""
    return parse_config(merge_overrides({}, request.to_dict()), method.config_type)


def resolve_task(
    method: Method,
    request: ConfigDict,
    pretrained: PretrainedWeights | None,
    classes: Classes,
    records: Sequence[Record],
) -> Task:
    """Returns the model and the complete config of a new run that trains on `records`."""
    requested = parse_request(method, request)
    config = ConfigDict(dataclasses.asdict(requested), type_safe=False)  # With any key that `request` lacks.
    config.update(copy.deepcopy(request.to_dict()))
    sample = get_representative_records(records)
    config.most_objects = max(requested.most_objects or 1, *(int((~record.crowd).sum()) for record in sample))
    config.image_size = requested.image_size or _choose_image_size(sample, pretrained)
    config.batch_size = batch_size = requested.batch_size or get_default_batch_size()
    if requested.microbatches and requested.microbatches > batch_size:
        raise UserError(f"batch_size={batch_size} cannot be split into {requested.microbatches} microbatches.")

    if not requested.steps:
        if requested.epochs and isinstance(records, GeneratedRecords):
            raise UserError("Generated data has no epochs. Set --config.steps.")
        epochs = requested.epochs or requested.length * get_default_epochs(len(sample), config.image_size)
        config.steps = math.ceil(epochs * len(sample) / batch_size)
    # About ten evaluations, and in a long run at least one per epoch.
    steps_per_epoch = math.ceil(len(records) / batch_size)
    config.eval_every = requested.eval_every or min(math.ceil(config.steps / 10), max(steps_per_epoch, 1000))
    config.checkpoint_every = requested.checkpoint_every or min(config.eval_every, 1000)
    config.log_every = requested.log_every or min(math.ceil(config.steps / 100), 100)

    spec = create_spec(method, config, pretrained, classes, config.most_objects)
    for key, value in method.defaults(spec).items():
        if config[key] is None:
            set_key(config, key, value)
    return Task(spec, config.lock(), parse_config(config.to_dict(), method.config_type))


def _choose_image_size(records: Sequence[Record], pretrained: PretrainedWeights | None) -> int:
    """Returns the side of the pretrained weights' square, or else the short side that resolves the small objects."""
    if pretrained and pretrained.preprocessing.get("resize") == "square":
        return pretrained.preprocessing["size"]
    labels = np.concatenate([record.labels[~record.crowd] for record in records])
    relative_sides = np.concatenate(
        [np.sqrt(record.areas[~record.crowd]) / min(record.height, record.width) for record in records]
    )
    # A class of small objects counts as much in AP as any other, however few objects it has.
    sides_by_class = np.split(relative_sides[labels.argsort()], np.bincount(labels).cumsum())
    class_quartiles = [np.quantile(sides, 0.25) for sides in sides_by_class if len(sides) >= 10]
    small_side = min(
        np.quantile(np.append(relative_sides, [1.0]), 0.1), np.quantile([*class_quartiles, 1], 0.1, method="lower")
    )
    return int(np.clip(32 * round(SMALL_OBJECT_PIXELS / max(small_side, 1e-3) / 32), *AUTOMATIC_SIZE_RANGE))
