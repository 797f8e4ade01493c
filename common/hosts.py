"""Multi-process jobs: connecting the processes, and exchanging Python values between them."""

import json
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from common import runtime  # noqa: F401  # Importing `runtime` adds the CPU backend, which must precede JAX's start.
from common.errors import RunError, UserError
from common.ops.cluster import is_tpu_pod_possible, select_slurm_gpus
from common.system.logging import logger


def connect(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Connects this process to a multi-process job. Call it before any other use of JAX's devices.

    `coordinator` is the HOST:PORT of process 0, `processes` is the process count, and `process_id` counts from 0.
    Without arguments, it joins the Slurm step or TPU pod that started this process, if there is one.
    Afterward, processes other than the primary one log only errors.
    """
    arguments = {"--coordinator": coordinator, "--processes": processes, "--process_id": process_id}
    missing_flags = [flag for flag, value in arguments.items() if value is None]
    if 0 < len(missing_flags) < len(arguments):
        raise UserError(f"--coordinator, --processes and --process_id go together. Add {' and '.join(missing_flags)}.")
    is_slurm_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    if not (coordinator or is_slurm_step or is_tpu_pod_possible()):
        return
    jax.config.update("jax_enable_preemption_service", False)  # The training loop handles SIGTERM itself.
    detection = "deactivate" if coordinator else None
    try:
        device_ids = select_slurm_gpus() if is_slurm_step and not coordinator else None
        jax.distributed.initialize(coordinator, processes, process_id, device_ids, cluster_detection_method=detection)
    except ValueError as error:
        if coordinator or is_slurm_step:
            raise UserError(f"Cannot join the other processes: {error}") from None
        return  # This host is not part of a TPU pod.
    if not is_primary_process():
        logger.setLevel(logging.ERROR)


def is_primary_process() -> bool:
    """Returns whether this is process 0, which writes the files that the job shares."""
    return jax.process_index() == 0


def all_gather[T](value: T) -> list[T]:
    """Returns every process's JSON-serializable `value`, by process index. It blocks until all processes call it."""
    if jax.process_count() == 1:
        return [value]
    payload = np.frombuffer(json.dumps(value).encode(), np.uint8)
    max_length = int(multihost_utils.process_allgather(np.int32(len(payload))).max())
    padding = (1 << max_length.bit_length()) - len(payload)  # Powers of two limit the number of compilations.
    payloads = multihost_utils.process_allgather(np.pad(payload, (0, padding), constant_values=ord(" ")))
    return [json.loads(row.tobytes()) for row in payloads]


def run_on_primary(function: Callable[[], Any]) -> Any:
    """Calls `function` on the primary process only, and returns its JSON-serializable result on every process.

    If it raises a `UserError` or a `RunError`, every process raises that error.
    """
    if jax.process_count() == 1:
        return function()
    try:
        outcome = {"result": function() if is_primary_process() else None}
    except (UserError, RunError) as error:
        outcome = {type(error).__name__: str(error)}
    outcome = all_gather(outcome)[0]
    for error_type in (UserError, RunError):
        if error_type.__name__ in outcome:
            raise error_type(outcome[error_type.__name__])
    return outcome["result"]
