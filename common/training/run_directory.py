"""A run's directory: its files, its lock, and whether a command continues the run that is in it."""

import contextlib
import dataclasses
import importlib.metadata
import json
import secrets
from collections.abc import Iterator
from typing import Any

import filelock
from ml_collections import ConfigDict

from common import hosts
from common.config.overrides import flatten_keys, parse_config, set_key
from common.data.provenance import Provenance
from common.errors import UserError, format_list
from common.method import Method, Task
from common.model_factory import restore_spec
from common.system.files import is_local, read_json, resolve_path, write_atomic, write_json
from common.system.logging import logger
from common.system.outputs import MANIFEST_PREFIX, RUN_ENTRIES, require_outside_run
from common.weights.migrations import FORMAT_VERSION, migrate_run, require_fields
from common.weights.model_directory import parse_spec, serialize_spec

_DATA_KEYS = ("data", "images", "data_format", "skip_bad_files")  # The data itself is compared, not its location.
RUN_TIME_KEYS = ("dtype", "fsdp", "remat", "workers", "microbatches", "font", "checkpoint_every", *_DATA_KEYS)
"""The config keys that may change when a run resumes."""
_RECORDED_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")

RunRecord = dict[str, Any]
"""The content of a run's config.json. `request` is the config as it was given, and `config` as it was resolved."""


class RunDirectory:
    """The paths of a run. `RUN_ENTRIES` lists their names, so that no other command writes to them."""

    def __init__(self, workdir: str) -> None:
        self.path = resolve_path(workdir)
        require_outside_run(self.path, "--workdir")
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.eval = self.path / "eval"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.resize_cache = self.path / "shrunk_pictures"
        self.compilation_cache = self.path / "compilation_cache"

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Locks the directory for this job, and checks that all of its hosts see the same one."""
        probe = self.path / ".shared"
        with contextlib.ExitStack() as stack:

            def acquire_lock() -> str:
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    if is_local(self.path):
                        stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
                except filelock.Timeout:
                    raise UserError(f"Another run is writing to {self.path}. Choose another --workdir.") from None
                except OSError as error:
                    raise UserError(f"Cannot use {self.path} as the run directory: {error}") from None
                write_atomic(probe, (token := secrets.token_hex()).encode())
                return token

            token = hosts.run_on_primary(acquire_lock)
            is_shared = all(hosts.all_gather(probe.exists() and probe.read_text() == token))
            hosts.run_on_primary(probe.unlink)
            if not is_shared:
                raise UserError(f"The hosts do not share {self.path}. Use a network file system or a gs:// bucket.")
            yield

    def read_record(self) -> RunRecord | None:
        """Returns the run's record in the current format, or None if the directory is free for a new run."""
        record = read_json(self.config) if self.config.exists() else {}
        if "request" in record:
            return migrate_run(record, self.config)
        if names := [name for name in (*RUN_ENTRIES, f"{MANIFEST_PREFIX}0") if (self.path / name).exists()]:
            raise UserError(f"{self.path} is not a run, but contains {format_list(names)}. Choose another --workdir.")
        return None

    def write_record(self, request: ConfigDict, task: Task, provenance: Provenance, data: dict[str, Any]) -> None:
        """Writes config.json. `data` is the result of `describe_data`."""
        record = {
            "format_version": FORMAT_VERSION,
            "config": _to_json_types(task.config),
            "spec": serialize_spec(task.spec),
            "request": _to_json_types(request),
            "versions": {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES},
            "provenance": provenance.to_json(),
            **data,
        }
        hosts.run_on_primary(lambda: write_json(self.config, record))

    def restore_task(self, method: Method, request: ConfigDict, record: RunRecord) -> Task:
        """Returns the task stored in `record`, with the `RUN_TIME_KEYS` of `request`, which must otherwise match it."""
        self._require_same_request(method, request, record)
        declared_keys = _list_declared_keys(method)
        require_fields(declared_keys & flatten_keys(record["config"]).keys(), declared_keys, self.config)
        config = ConfigDict(record["config"])
        for key in RUN_TIME_KEYS:
            if key != "checkpoint_every" or request[key] is not None:
                set_key(config, key, request[key])
        spec = restore_spec(method, parse_spec(record["spec"], self.config))
        return Task(spec, config.lock(), parse_config(config.to_dict(), method.config_type))

    def _require_same_request(self, method: Method, request: ConfigDict, record: RunRecord) -> None:
        """Each key of `request` must have the value that the run was given, or the one that it resolved."""
        if record["spec"]["detector"] != method.name:
            raise self.make_mismatch_error([f"it trains {record['spec']['detector']}"])
        given, resolved = flatten_keys(record["request"]), flatten_keys(record["config"])
        current = flatten_keys(_to_json_types(request))
        differences = [
            f"{key} was {resolved.get(key)!r} and is now {repr(current[key]) if key in current else 'absent'}"
            for key in sorted(given.keys() - set(RUN_TIME_KEYS))
            if key not in current or current[key] not in (given[key], resolved.get(key, given[key]))
        ]
        if differences:
            raise self.make_mismatch_error(differences)
        require_fields(resolved, resolved.keys() & {*current, *_list_declared_keys(method)}, self.config)
        if new_keys := sorted(key for key in current.keys() - resolved.keys() if current[key] is not None):
            logger.warning(f"The run started without these config keys, so it ignores them: {format_list(new_keys)}.")

    def make_mismatch_error(self, differences: list[str]) -> UserError:
        return UserError(
            f"{self.path} holds another run: {format_list(differences, separator='; ')}. Nothing was changed. Repeat "
            f"its command to resume it, or choose another --workdir; --weights {self.path} starts from its model."
        )

    def remove_caches(self) -> None:
        """Removes the files that only a resumed run would read."""
        for directory in (self.resize_cache, self.compilation_cache):
            directory.rmtree(missing_ok=True)

    def is_finished(self) -> bool:
        """Returns whether the final evaluation is written. It is also a barrier for the hosts."""
        return hosts.run_on_primary((self.eval / "metrics.json").exists)


def _list_declared_keys(method: Method) -> set[str]:
    return set(flatten_keys(dataclasses.asdict(method.config_type())))


def _to_json_types(config: ConfigDict) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict()))
