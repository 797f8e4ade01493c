"""Orbax checkpoints: asynchronous, atomic, bounded in number, and verified when they are restored."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from common import hosts
from common.errors import RunError
from common.system.files import move_directory
from common.system.logging import logger
from common.training.history import StepMetrics
from common.training.state import TrainState
from common.weights.migrations import FORMAT_VERSION, get_stored_array_name, migrate_checkpoint_metadata

MAX_CHECKPOINT_COUNT = 2


class Checkpoint(NamedTuple):
    step: int
    state: TrainState
    metrics: StepMetrics  # The step's line of metrics.jsonl before its evaluation. Empty if the step is not logged.


class CheckpointStore(contextlib.AbstractContextManager["CheckpointStore"]):
    """The checkpoints in `directory`. Leaving the context waits for the last save."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._manager = self._open_manager()

    def _open_manager(self) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(max_to_keep=MAX_CHECKPOINT_COUNT, cleanup_tmp_directories=True)
        return ocp.CheckpointManager(self._directory, options=options)

    def save(self, checkpoint: Checkpoint) -> None:
        """Returns once the state is copied to the host. A write error is raised by the next save, or on exit."""
        metadata = {
            "format_version": FORMAT_VERSION,
            "checksum": int(_compute_state_checksum(checkpoint.state)),
            "notes": checkpoint.metrics,
            "notes_checksum": _compute_metrics_checksum(checkpoint.metrics),
        }
        state = ocp.args.StandardSave(_flatten_state(checkpoint.state))
        items = ocp.args.Composite(state=state, extra=ocp.args.JsonSave(metadata))
        with self._explain_write_errors():
            self._manager.save(checkpoint.step, args=items, force=True)

    def restore_latest(self, abstract_state: TrainState) -> Checkpoint | None:
        """Returns the newest valid checkpoint, if there is any, with the shardings of `abstract_state`.

        Newer corrupt ones are moved to `damaged_checkpoints`.
        """
        corrupt_steps: list[int] = []
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                checkpoint, cause = self._read_checkpoint(step, abstract_state), None
            except jax.errors.JaxRuntimeError:
                raise  # An error of the device, not of the files.
            except Exception as error:  # Orbax and TensorStore have no single type for a corrupt file.
                cause = _summarize_error(error)
            if cause := next(filter(None, hosts.all_gather(cause)), None):
                logger.warning(f"The checkpoint of step {step} is corrupt ({cause}).")
                corrupt_steps.append(step)
                continue
            if corrupt_steps:
                hosts.run_on_primary(lambda: self._move_corrupt_steps(corrupt_steps))
                self._manager.close()
                self._manager = self._open_manager()
            return checkpoint
        if corrupt_steps:
            raise RunError(
                f"Every checkpoint in {self._directory} is corrupt, or was written with another `method`. "
                "Pass that method, or start a new run with this one as --weights."
            )
        return None

    def _read_checkpoint(self, step: int, abstract_state: TrainState) -> Checkpoint:
        metadata = self._manager.restore(step, args=ocp.args.Composite(extra=ocp.args.JsonRestore()))["extra"]
        metadata = migrate_checkpoint_metadata(metadata)
        version, metrics = metadata["format_version"], metadata["notes"]
        shapes = {get_stored_array_name(name, version): x for name, x in _flatten_state(abstract_state).items()}
        arrays = self._manager.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(shapes)))["state"]
        state = jax.tree.unflatten(jax.tree.structure(abstract_state), [arrays[name] for name in shapes])
        has_valid_metrics = metadata["notes_checksum"] in (None, _compute_metrics_checksum(metrics))
        if int(_compute_state_checksum(state)) != metadata["checksum"] or not has_valid_metrics:
            raise ValueError("its checksum does not match")
        return Checkpoint(step, state, metrics)

    def _move_corrupt_steps(self, steps: list[int]) -> None:
        for step in steps:
            destination = self._directory.parent / "damaged_checkpoints" / str(step)
            destination.rmtree(missing_ok=True)
            move_directory(self._directory / str(step), destination)

    @contextlib.contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise RunError(
                f"Cannot write a checkpoint to {self._directory}: {_summarize_error(error)}\nThe earlier ones are "
                "intact. If the disk is full, free some space, then run the same command to resume."
            ) from error

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None or jax.process_count() == 1:  # After an error, another host may never reach the barrier.
            with self._explain_write_errors():
                self._manager.close()


@jax.jit
def _compute_state_checksum(state: TrainState) -> jax.Array:
    """Returns a wrapping sum of all bits. Integer addition gives the same result on any number of devices."""

    def sum_bits(array: jax.Array) -> jax.Array:
        array = jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array
        return jax.lax.bitcast_convert_type(array if array.itemsize == 4 else array.astype(float), jnp.uint32).sum()

    return jnp.stack([sum_bits(array) for array in jax.tree.leaves(state)]).sum()


def _compute_metrics_checksum(metrics: StepMetrics) -> int:
    return zlib.crc32(json.dumps(metrics, sort_keys=True).encode())


def _flatten_state(state: TrainState) -> dict[str, Any]:
    """Returns the arrays under dotted names, which keeps Optax's types out of the files."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "."): leaf for path, leaf in leaves}


def _summarize_error(error: Exception) -> str:
    """Returns the message without the bracketed source locations that TensorStore appends."""
    return str(error).split(" [")[0].strip()[:500] or type(error).__name__
