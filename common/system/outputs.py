"""Output directories, in which a command replaces only the files that this package wrote.

A manifest lists each written file with its checksum, so a file that has been modified since belongs to the user.
Any command removes previous results. A model is never removed, except that `save` replaces what `save` wrote.
"""

import contextlib
import json
import os
import tempfile
import threading
import zlib
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from etils import epath

from common.errors import UserError
from common.system.files import append_bytes, encode_json, is_local, resolve_path, write_atomic

OutputKind = Literal["results", "save", "export"]
MANIFEST_PREFIX = ".outputs."  # Followed by the process index, since hosts cannot append to one shared file.
RUN_ENTRIES = (
    "config.json",
    "metrics.jsonl",
    "checkpoints",
    "model",
    "eval",
    "report.html",
    "tensorboard",
    "shrunk_pictures",
    "compilation_cache",
)
"""The files and directories that training writes in a run directory."""


class _ManifestEntry(NamedTuple):
    name: str
    kind: OutputKind
    checksum: int


class OutputDirectory:
    """The directory for one command's files. Files are named by their relative POSIX paths."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: OutputKind,
        names: Collection[str] = (),
        *,
        inputs: Iterable[str | os.PathLike[str]] = (),
        process_index: int = 0,
    ) -> None:
        """Raises `UserError` if the command could not write its files in `path`. It modifies nothing.

        Args:
            kind: What the command writes, which determines the previous outputs that it may replace.
            names: The files that the command may write, if they are known in advance.
            inputs: The files that the command reads, which it must not remove.
            process_index: Selects this process's manifest.
        """
        self.path, self._kind, self._lock = resolve_path(path), kind, threading.Lock()
        self._manifest_path = self.path / f"{MANIFEST_PREFIX}{process_index}"
        require_outside_run(self.path, "output directory")
        try:
            if is_run_directory(self.path) or (kind != "results" and (self.path / "model/config.json").exists()):
                raise self._make_error("contains a run, whose files only training writes")
            self._require_writable()
            self._entries = _read_manifests(self.path)
            if kind == "results" and any(entry.kind != kind for entry in self._entries):
                raise self._make_error("contains a saved or exported model")
            replaceable_kinds = {"results", "save"} if kind == "save" else {"results"}
            protected_names = {entry.name for entry in self._entries if entry.kind not in replaceable_kinds}
            self._replaceable_names = {entry.name for entry in self._entries} - protected_names
            for name in names:
                self._require_replaceable(name)
        except OSError as error:
            raise self._make_error(f"cannot be written ({error.strerror or error})") from error
        if self._replaceable_names:
            replaceable_paths = {os.path.realpath(self.path / name) for name in self._replaceable_names}
            if conflict := next((path for path in inputs if os.path.realpath(path) in replaceable_paths), None):
                raise self._make_error(
                    f"contains the input {conflict}, a previous result that this command would remove"
                )

    def remove_previous_outputs(self) -> None:
        """Removes the previous outputs that this command supersedes, and creates the manifest."""
        self._remove_files(self._replaceable_names)
        self._write_manifest()

    def write_file(self, name: str, content: bytes) -> None:
        """Writes one of the constructor's `names`. Call `remove_previous_outputs` first. It is thread-safe."""
        entry = _ManifestEntry(name, self._kind, zlib.crc32(content))
        with self._lock:  # The entry precedes the file, so that a killed process leaves no unlisted file.
            if entry not in self._entries:
                append_bytes(self._manifest_path, _encode_entry(entry))
                self._entries.add(entry)
        write_atomic(self.path / name, content)

    def write_files(self, files: Iterable[tuple[str, bytes]]) -> list[str]:
        """Replaces the previous outputs by the (name, content) pairs in `files`, and returns the names.

        If any name conflicts with an existing file, it raises `UserError` and modifies nothing.
        """
        contents, new_entries = {}, set()
        for name, content in files:  # `files` may be lazy, so that a conflict is reported before a slow export.
            path, checksum = self.path / name, zlib.crc32(content)
            if name not in self._replaceable_names and not (path.exists() and _has_checksum(path, checksum)):
                self._require_replaceable(name)
            contents[name] = content
            new_entries.add(_ManifestEntry(name, self._kind, checksum))
        self._remove_files(self._replaceable_names - contents.keys())
        # A file that is about to be replaced is listed in both versions, so that a killed process leaves no unlisted
        # file. `_read_manifests` discards the version that is not on disk.
        self._entries |= new_entries
        self._write_manifest()
        for name, content in contents.items():
            write_atomic(self.path / name, content)
        return list(contents)

    def _make_error(self, reason: str) -> UserError:
        return UserError(f"The output directory {self.path} {reason}. Nothing was changed. Choose another directory.")

    def _require_writable(self) -> None:
        """Raises `OSError` if the directory cannot be written. It is not created, since the command may still fail."""
        if is_local(self.path):
            ancestor = next(filter(os.path.lexists, (self.path, *self.path.parents)))
            with tempfile.TemporaryDirectory(prefix=".", dir=ancestor) as probe:
                os.makedirs(os.path.join(probe, os.path.relpath(self.path, ancestor)), exist_ok=True)
        else:
            (self.path / ".probe").write_bytes(b"")
            (self.path / ".probe").unlink(missing_ok=True)

    def _require_replaceable(self, name: str) -> None:
        if name not in self._replaceable_names and (self.path / name).exists():
            raise self._make_error(f"already contains {name}, which this command did not write")
        for parent in PurePosixPath(name).parents[:-1]:
            if os.path.isfile(self.path / str(parent)):
                raise self._make_error(f"contains the file {parent}, where this command needs a directory")

    def _remove_files(self, names: set[str]) -> None:
        """Removes the files, their entries, and any subdirectories that become empty."""
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        for parent in sorted({parent for name in names for parent in PurePosixPath(name).parents[:-1]}, reverse=True):
            with contextlib.suppress(OSError):  # The directory is not empty.
                os.rmdir(self.path / str(parent))
        self._entries = {entry for entry in self._entries if entry.name not in names}

    def _write_manifest(self) -> None:
        write_atomic(self._manifest_path, b"".join(map(_encode_entry, sorted(self._entries))))


def is_run_directory(path: epath.Path) -> bool:
    """Returns whether `path` contains the `config.json` of a training run."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        config = json.loads((path / "config.json").read_bytes())
        return isinstance(config, dict) and {"format_version", "request"} <= config.keys()
    return False


def require_outside_run(path: epath.Path, description: str) -> None:
    """Raises `UserError` if `path` is, or is below, one of a run's `RUN_ENTRIES`. `description` names the path."""
    path = epath.Path(os.path.realpath(path)) if is_local(path) else path
    for entry in (path, *path.parents):
        if entry.name in RUN_ENTRIES and is_run_directory(entry.parent):
            raise UserError(f"The {description} {path} belongs to the run in {entry.parent}. Choose another directory.")


def list_output_paths(directory: str, entry_names: Collection[str]) -> set[str]:
    """Returns the paths that a command or a run wrote in the local `directory`, whose entries are `entry_names`."""
    names: list[str] = []
    if any(name.startswith(MANIFEST_PREFIX) for name in entry_names):
        names += [entry.name for entry in _read_manifests(epath.Path(directory))]
    if "config.json" in entry_names and is_run_directory(epath.Path(directory)):
        names += RUN_ENTRIES
    return {os.path.join(directory, *name.split("/")) for name in names}


def _read_manifests(directory: epath.Path) -> set[_ManifestEntry]:
    """Returns the entries of all processes whose files are unmodified and inside `directory`."""
    if not directory.is_dir():
        return set()
    manifest_paths = [path for path in directory.iterdir() if path.name.startswith(MANIFEST_PREFIX)]
    entries = set()
    for line in (line for path in manifest_paths for line in path.read_bytes().splitlines()):
        with contextlib.suppress(ValueError, TypeError):  # A killed process may have truncated the line.
            entry = _ManifestEntry(*json.loads(line))
            if not PurePosixPath(entry.name).is_absolute() and ".." not in PurePosixPath(entry.name).parts:
                entries.add(entry)
    return {entry for entry in entries if _has_checksum(directory / entry.name, entry.checksum)}


def _has_checksum(path: epath.Path, checksum: int) -> bool:
    with contextlib.suppress(OSError):
        return zlib.crc32(path.read_bytes()) == checksum
    return False


def _encode_entry(entry: _ManifestEntry) -> bytes:
    return encode_json(entry, indent=None)
