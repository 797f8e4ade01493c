"""Extracts a ZIP once into the cache, so that it is read like any directory."""

import errno
import hashlib
import os
import shutil
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from common.data.discovery.annotation_files import check_annotation_size
from common.data.discovery.paths import SPLITS, split_path
from common.errors import UserError
from common.system.directories import get_cache_directory
from common.system.logging import logger

_UNPACK_MANUALLY = "Unpack it, and pass the directory instead."


def extract_archive(path: str) -> str:
    """Returns the directory with the files of the ZIP at `path`, and extracts them unless they are cached.

    The directory's name includes a digest of the members' checksums, so a changed archive gets a new directory.
    """
    try:
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
            members = [member for member in archive.infolist() if _is_file(member.filename)]
            manifest = repr([(member.filename, member.file_size, member.CRC) for member in members])
            digest = hashlib.sha256(manifest.encode()).hexdigest()[:12]
            directory = get_cache_directory("archives") / f"{Path(path).stem[:50]}-{digest}"
            if not directory.is_dir():
                directory.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{directory}.lock"):
                    if not directory.is_dir():
                        _extract_members(path, archive, members, directory)
            return str(_get_dataset_root(directory))
    except UnicodeDecodeError as error:
        raise UserError(f"The file names in {path} are not UTF-8. {_UNPACK_MANUALLY}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is truncated or not a ZIP file ({error}). Download or copy it again.") from error
    except RuntimeError as error:  # A password, or a compression method that Python lacks.
        raise UserError(f"Cannot unpack {path} ({error}). {_UNPACK_MANUALLY}") from error
    except OSError as error:
        is_name_error = error.errno in (errno.ENAMETOOLONG, errno.EEXIST, errno.EISDIR, errno.ENOTDIR)
        fix = "Rename that entry of the archive." if is_name_error else "Set XDG_CACHE_HOME to another directory."
        raise UserError(f"Cannot unpack {path} ({error}). {fix}") from error


def _is_file(member_name: str) -> bool:
    """Returns False for `a/`, `..` and `a/..`, which all name directories."""
    return member_name.replace("\\", "/").rpartition("/")[2] not in ("", ".", "..")


def _get_dataset_root(directory: Path) -> Path:
    """Skips a single top-level directory, so that a name such as `my_test` is not mistaken for a split."""
    entries = [entry for entry in directory.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    has_wrapper = len(entries) == 1 and entries[0].is_dir() and entries[0].name.lower() not in (*SPLITS, "valid")
    return entries[0] if has_wrapper else directory


def _extract_members(path: str, archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], directory: Path) -> None:
    for member in members:
        if member.filename.lower().endswith((".json", ".xml", ".txt", ".yaml", ".yml")):
            check_annotation_size(f"{path}/{member.filename}", member.file_size)
    required_bytes = sum(member.file_size for member in members)
    free_bytes = shutil.disk_usage(directory.parent).free
    if required_bytes > free_bytes:
        raise UserError(
            f"{path} unpacks to {required_bytes / 1e9:.1f} GB, but {directory.parent} has "
            f"{free_bytes / 1e9:.1f} GB free. Set XDG_CACHE_HOME to a directory on a larger disk."
        )
    logger.info(f"Unpacking {path} ({required_bytes / 1e6:,.1f} MB) to {directory}")
    temporary_directory = f"{directory}.partial"
    try:
        os.makedirs(temporary_directory, exist_ok=True)
        for member in members:
            member.filename = "/".join(split_path(member.filename))  # Windows PowerShell writes backslashes.
            archive.extract(member, temporary_directory)
        os.rename(temporary_directory, directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
