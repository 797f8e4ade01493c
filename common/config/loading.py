"""Loads a config by name or from a Python file."""

import contextlib
import os
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.errors import UserError

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


def list_config_names(detector: str) -> list[str]:
    """Returns the names of the configs that ship for `detector`."""
    return sorted(path.stem for path in (CONFIG_DIRECTORY / detector).glob("*.py") if path.stem != "base")


def load_config(detector: str, name: str | os.PathLike[str]) -> ConfigDict:
    """Returns the config `name`, locked against new keys.

    `name` is a shipped config, a Python file with `get_config()`, or `FILE:VARIANT` for `get_config(VARIANT)`.
    """
    path, variant = locate_config(detector, name)
    with _explain_failure(path, "get_config"):
        get_config = runpy.run_path(str(path))["get_config"]
        return (get_config() if variant is None else get_config(variant)).lock()


def load_method(detector: str, name: str | os.PathLike[str]) -> Any:
    """Returns the result of `get_method()` in the config file `name`, or None if the file does not define it."""
    path, _ = locate_config(detector, name)
    with _explain_failure(path, "get_method"):
        get_method = runpy.run_path(str(path)).get("get_method")
        return get_method() if get_method else None


def locate_config(detector: str, name: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Returns the file of the config `name`, and its variant if it has one."""
    shipped_names, name = list_config_names(detector), os.fspath(name)
    if name in (*shipped_names, "base"):
        return CONFIG_DIRECTORY / detector / f"{name}.py", None
    if os.path.isfile(path := os.path.expanduser(name)):
        return Path(path), None
    stem, separator, variant = path.partition(".py:")
    if separator and os.path.isfile(f"{stem}.py"):
        return Path(f"{stem}.py"), variant
    raise UserError(f"There is no config {name!r}. Give a Python file or one of: {', '.join(shipped_names)}.")


@contextlib.contextmanager
def _explain_failure(path: Path, function_name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"The config {path} needs a working {function_name}(): {cause}") from error
