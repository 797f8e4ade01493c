"""Prepares a run for its steps: creates a new one and checks its config, or reopens a stored one."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from common.config.training import TrainingConfig
from common.data.pipeline import Batches
from common.data.provenance import Provenance
from common.data.records import Dataset, Record
from common.data.sources import open_dataset
from common.data.splits import Splits, choose_splits
from common.errors import UserError
from common.method import Method, Task
from common.model_factory import initialize_variables
from common.nn.variables import Variables
from common.training.config_checks import require_matching_factors, require_read_keys
from common.training.resolution import parse_request, resolve_task
from common.training.run_data import restore_splits
from common.training.run_directory import RunDirectory, RunRecord
from common.training.sharding import get_host_rows
from common.weights.migrations import recover_provenance
from common.weights.pretrained import PretrainedWeights
from common.weights.sources import read_weights


class PreparedRun(NamedTuple):
    task: Task
    splits: Splits
    provenance: Provenance
    initial_variables: Variables | None  # None for a stored run, which usually has a checkpoint.


def open_training_dataset(settings: TrainingConfig) -> Dataset:
    """Returns the dataset that `settings` name. It first checks for required weights, since reading can be slow."""
    if not settings.data:
        raise UserError("This config needs --data: a directory of labeled images.")
    if settings.needs_weights and not settings.weights:
        raise UserError(f"This recipe starts from trained weights. Download {settings.needs_weights} for --weights.")
    return open_dataset(settings.data, images=settings.images or None, data_format=settings.data_format)


def prepare_new_run(method: Method, request: ConfigDict, dataset: Dataset, data: Splits) -> PreparedRun:
    """Resolves and checks `request` for `data`, the validated records. It writes nothing, in case of a bad config."""
    requested = parse_request(method, request)
    pretrained = _read_pretrained(method, requested)
    inherited = pretrained.provenance if pretrained else None
    if pretrained and pretrained.run_record:
        inherited = recover_provenance(pretrained.run_record, dataset)
    splits = choose_splits(data, requested.seed, inherited)
    if requested.skip_empty and not dataset.is_generated:
        splits = splits._replace(train=[record for record in splits.train if len(record.boxes)])
    task = resolve_task(method, request, pretrained, dataset.classes, splits.train)
    variables = make_initial_variables(method, task, pretrained)
    dataclasses.replace(make_batches(method, task, splits.train), microbatches=1, rows=range(1))(0)  # Tries `encode`.
    require_matching_factors(task, variables)
    require_read_keys(method, task, variables)
    return PreparedRun(task, splits, Provenance.from_splits(*splits, inherited), variables)


def prepare_stored_run(
    method: Method, request: ConfigDict, dataset: Dataset, data: Splits, run: RunDirectory, record: RunRecord
) -> PreparedRun:
    """Returns the run that `record` describes, if `request` and `data` are that run's."""
    task, is_finished = run.restore_task(method, request, record), run.is_finished()
    splits = restore_splits(record, dataset, data, allow_missing=task.settings.skip_bad_files and not is_finished)
    if splits is None:
        cause = f"its data ({record['request']['data']}) had other images, labels or classes"
        raise run.make_mismatch_error([f"{cause} (skip_bad_files=True resumes if some are only missing)"])
    provenance = Provenance.from_json(record["provenance"]) if record["provenance"] else Provenance.from_splits(*splits)
    return PreparedRun(task, splits, provenance, None)


def make_initial_variables(method: Method, task: Task, pretrained: PretrainedWeights | None = None) -> Variables:
    """Returns the variables before the first step. `pretrained` saves reading the config's `weights` again."""
    pretrained = pretrained or _read_pretrained(method, task.settings)
    variables = initialize_variables(method, task.spec, task.settings.seed)
    return method.warm_start(task.spec, variables, pretrained) if pretrained else variables


def _read_pretrained(method: Method, settings: TrainingConfig) -> PretrainedWeights | None:
    return read_weights(settings.weights, method.import_official) if settings.weights else None


def make_batches(method: Method, task: Task, records: Sequence[Record]) -> Batches:
    """Returns this host's training batches of `records`, as a function of the step."""
    settings: TrainingConfig = task.settings
    microbatch_count = settings.microbatches or 1
    return Batches(
        records=records,
        preprocessing=task.spec.preprocessing,
        augmentation=settings.augment,
        encode=functools.partial(method.encode, task),
        seed=settings.seed,
        batch_size=settings.batch_size,
        microbatches=microbatch_count,
        rows=get_host_rows(settings.batch_size, microbatch_count),
    )
