"""Lists the files in a directory tree, and locates the cache directory."""

import os
from pathlib import Path

from common.errors import UserError
from common.system.outputs import list_output_paths

_SYSTEM_ENTRIES = ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN")


def list_files(directory: str | Path) -> list[str]:
    """Returns the sorted paths of the files below `directory`, without hidden and system entries.

    Symbolic links are followed unless they form a cycle. This package's own outputs are omitted, unless they are the
    only files.
    """
    file_paths: list[str] = []
    output_paths: set[str] = set()

    def scan_directory(path: str, ancestors: frozenset[str], skip_outputs: bool) -> None:
        if (real_path := os.path.realpath(path)) in ancestors:
            return
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
            output_paths.update(list_output_paths(path, [entry.name for entry in entries]))
        except OSError as error:
            raise UserError(f"Cannot list the directory {path}: {error.strerror}.") from error
        for entry in entries:
            is_hidden = entry.name.startswith(".") or entry.name in _SYSTEM_ENTRIES
            if is_hidden or (skip_outputs and entry.path in output_paths):
                continue
            if entry.is_dir():
                scan_directory(entry.path, ancestors | {real_path}, skip_outputs)
            else:
                file_paths.append(entry.path)

    scan_directory(os.fspath(directory), frozenset(), skip_outputs=True)
    if output_paths and not file_paths:
        scan_directory(os.fspath(directory), frozenset(), skip_outputs=False)
    return file_paths


def get_cache_directory(name: str) -> Path:
    """Returns the path of the per-user cache called `name`, without creating it. Its content can be recomputed."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pix2seq-detr-jax" / name
