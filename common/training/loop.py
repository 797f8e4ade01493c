"""The training loop of both detectors: data, model and state, then step, save and evaluate."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from common import hosts
from common.config.training import TrainingConfig
from common.data.pipeline import Batches
from common.data.prefetch import get_default_worker_count, prefetch_batches
from common.data.resize_cache import cache_resized_images
from common.data.splits import read_training_data
from common.evaluation.results import format_scores
from common.images.drawing import require_font
from common.method import Method, Task
from common.ops.memory import explain_out_of_memory, get_free_memory
from common.runtime import Runtime, choose_runtime, describe_devices
from common.system.compilation_cache import share_compilation_cache
from common.system.files import is_local
from common.system.logging import logger, make_progress_bar
from common.system.signals import StopRequest, exit_with_signal
from common.training import sharding
from common.training.checkpoints import Checkpoint, CheckpointStore
from common.training.history import History, StepMetrics
from common.training.memory import plan_step
from common.training.monitor import DurationEstimator, StepMonitor
from common.training.optimizer import iterate_learning_rates
from common.training.preparation import (
    PreparedRun,
    make_batches,
    make_initial_variables,
    open_training_dataset,
    prepare_new_run,
    prepare_stored_run,
)
from common.training.resolution import parse_request
from common.training.run_data import describe_data
from common.training.run_directory import RunDirectory
from common.training.state import TrainState, initialize_state, make_abstract_state
from common.training.validation import Validator

MetricsCallback = Callable[[StepMetrics], object]

_OUT_OF_MEMORY_ADVICE = (
    "Run the same command with a higher --config.microbatches, with --config.remat=True or, on several devices, "
    "with --config.fsdp=True. None of them changes the batch."
)


def train(method: Method, request: ConfigDict, workdir: str, on_metrics: MetricsCallback | None = None) -> None:
    """Trains in `workdir`, or resumes the run that is there.

    The primary process calls `on_metrics` with each line that it adds to metrics.jsonl.
    """
    requested = parse_request(method, request)
    require_font(requested.font)
    run, dataset = RunDirectory(workdir), open_training_dataset(requested)
    data = read_training_data(dataset, skip_bad_files=requested.skip_bad_files)
    runtime = choose_runtime(jax.devices(), requested.dtype, training=True)

    with run.lock(), explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
        logger.info(describe_devices(runtime))
        record, is_finished = run.read_record(), run.is_finished()  # Every host has read before one writes.
        if record:
            prepared = prepare_stored_run(method, request, dataset, data, run, record)
        else:
            prepared = prepare_new_run(method, request, dataset, data)
            data_fields = describe_data(dataset.classes, data, prepared.splits)
            run.write_record(request, prepared.task, prepared.provenance, data_fields)
        if is_finished:
            logger.info(f"The run in {run.path} is finished. To train further, start a new run with it as --weights.")
            return

        task, records = prepared.task, prepared.splits.train
        _log_task(task, "generated" if dataset.is_generated else f"{len(records):,}")
        if is_local(run.path) and not dataset.is_generated:
            max_zoom = task.settings.augment.max_zoom
            records = cache_resized_images(records, task.spec.preprocessing, max_zoom, Path(run.resize_cache))
        validator = Validator(method, task, run, prepared.splits.val, prepared.provenance)
        with share_compilation_cache(run.compilation_cache):
            _run_steps(method, prepared, runtime, run, make_batches(method, task, records), validator, on_metrics)
        hosts.run_on_primary(run.remove_caches)
        validator.write_final_results()
    logger.info(f"The model is in {run.model}, and its metrics and detections in {run.eval}")


def _log_task(task: Task, image_count: str) -> None:
    spec, settings = task.spec, task.settings
    logger.info(
        f"{spec.detector}: {len(spec.classes):,} classes, {image_count} training images at size "
        f"{spec.preprocessing.size}, up to {settings.most_objects} objects each; "
        f"{settings.steps:,} steps of {settings.batch_size}, from {settings.weights or 'scratch'}."
    )


def _run_steps(
    method: Method,
    prepared: PreparedRun,
    runtime: Runtime,
    run: RunDirectory,
    batches: Batches,
    validator: Validator,
    on_metrics: MetricsCallback | None,
) -> None:
    task, mesh = prepared.task, runtime.mesh
    settings: TrainingConfig = task.settings
    assert mesh is not None

    def is_evaluated(step: int) -> bool:
        return step % settings.eval_every == 0 or step == settings.steps

    def log_step(metrics: StepMetrics, state: TrainState) -> bool:
        """Logs a step, with its validation scores if they are due. Returns whether training is over."""
        step = metrics["step"]
        if is_evaluated(step):
            metrics = metrics | validator.evaluate(step, sharding.gather_to_host(state.get_model_variables(), mesh))
            loss = np.nan if metrics["loss"] is None else metrics["loss"]
            logger.info(f"Step {step:,}: loss {loss:.3f}, validation {format_scores(metrics)}{validator.caveat}")
        history.append(metrics)
        if on_metrics and hosts.is_primary_process():
            on_metrics(dict(metrics))
        can_stop_early = settings.patience and is_evaluated(step) and step < settings.steps
        if can_stop_early and history.count_evaluations_since_best() >= settings.patience:
            logger.info(f"Stopping early: the last {settings.patience} evaluations did not raise the AP.")
            return True
        return step == settings.steps

    with contextlib.ExitStack() as stack:
        # Restore or initialize. A step is saved before it is logged, so a kill during an evaluation loses no training.
        checkpoints = stack.enter_context(CheckpointStore(run.checkpoints))
        if checkpoint := checkpoints.restore_latest(make_abstract_state(method, task, mesh)):
            start_step, state, metrics = checkpoint
            logger.info(f"Resuming from step {start_step:,}.")
        else:
            variables = prepared.initial_variables or make_initial_variables(method, task)
            start_step, state, metrics = 0, initialize_state(method, task, mesh, variables), {}
        history = History(run.metrics, run.tensorboard, start_step)
        if metrics and log_step(metrics, state):
            return

        # Fit the step to the devices' memory, and start the input pipeline.
        logger.info("Compiling the training step. That takes up to a few minutes, for each shape of batch.")
        free_bytes = min(hosts.all_gather(get_free_memory() or 0))
        plan = plan_step(method, task, runtime, state, batches, free_bytes or None)
        if plan.required_bytes:
            logger.info(plan.describe_memory(free_bytes))
        worker_count = settings.workers or get_default_worker_count()
        host_batches = prefetch_batches(plan.batches, range(start_step, settings.steps), worker_count)
        stack.enter_context(contextlib.closing(host_batches))

        stop, monitor = stack.enter_context(StopRequest()), StepMonitor(settings.batch_size)
        progress = stack.enter_context(make_progress_bar("Training", settings.steps, unit="step", initial=start_step))
        estimator = DurationEstimator(start_step, settings)
        learning_rates = iterate_learning_rates(settings, start_step)
        for step, learning_rate in zip(range(start_step + 1, settings.steps + 1), learning_rates, strict=False):
            batch = sharding.put_batch(next(host_batches), mesh)  # The host's copy is not kept.
            state, step_metrics = plan.train_step(state, batch, settings.seed, step, learning_rate)
            monitor.add_step(step, step_metrics, sharding.compute_max_over_hosts(stop.signal_number, mesh))
            progress.update()
            estimator.update(step, step_metrics)

            metrics = {}
            if is_evaluated(step) or step % settings.log_every == 0:
                metrics = {"step": step, **monitor.summarize_window(), "learning_rate": learning_rate}
                progress.set_postfix(loss=metrics["loss"], refresh=False)
            if is_evaluated(step) or monitor.signal_number or step % settings.checkpoint_every == 0:
                checkpoints.save(Checkpoint(step, state, metrics))
            if monitor.signal_number:
                stack.close()
                logger.info(f"Saved step {step:,}. Run the same command to resume.")
                exit_with_signal(monitor.signal_number)
            if metrics and log_step(metrics, state):
                return
            if is_evaluated(step):
                monitor.restart_clock()
