"""Changes the keys of a config, and converts it to typed dataclasses."""

import ast
import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

import msgspec
from ml_collections import ConfigDict

from common.errors import UserError


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of the nested `values` under dotted keys that start with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten_keys(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def set_key(config: ConfigDict, dotted_key: str, value: Any) -> None:
    """Sets a key in a nested section, to a value of any type. A ConfigDict only reads dotted keys."""
    section, _, key = dotted_key.rpartition(".")
    with config.ignore_type():
        (config[section] if section else config)[key] = value


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets existing keys of `config` in place, and returns it.

    `overrides` has dotted or nested keys. A string is parsed as a Python literal, unless its key holds a string.
    """
    current_values = flatten_keys(config.to_dict())
    for key, value in flatten_keys(overrides).items():
        if key not in current_values:
            similar = difflib.get_close_matches(key, current_values, 3)
            similar += [name for name in current_values if name.endswith(f".{key}")]
            hint = f"Did you mean {' or '.join(dict.fromkeys(similar))}?" if similar else f"Keys: {', '.join(config)}."
            raise UserError(f"There is no config key {key!r} here. {hint}")
        set_key(config, key, _convert_override(key, value, current_values[key]))
    if "epochs" in overrides and "steps" not in overrides:
        config.steps = None  # Otherwise the config's own `steps` would take precedence.
    return config


def _convert_override(key: str, value: Any, current_value: Any) -> Any:
    """Returns `value` in the type of `current_value`. This is the only type check for a key that a user added."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and not isinstance(current_value, str):
        value = _parse_literal(value)
    is_widened = type(current_value) is int and isinstance(value, float)  # As in `epochs=0.5` over `epochs=500`.
    if value is None or current_value is None or is_widened:
        return value
    return parse_config(value, type(current_value), f"config.{key}")


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text


def parse_config[T](values: Any, config_type: type[T], section_name: str = "config") -> T:
    """Returns `values` as a `config_type`, or raises a `UserError` that names the key below `section_name`."""
    try:
        config = msgspec.convert(values, config_type)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        raise UserError(f"Bad value for {section_name}{path.rstrip('`')}: {reason}.") from None
    _clear_msgspec_caches(config)
    return config


def _clear_msgspec_caches(value: Any) -> None:
    """Data workers receive a class from a config file or a script by value, and msgspec's cache cannot be pickled."""
    if dataclasses.is_dataclass(value):
        for value_class in type(value).__mro__:
            if "__msgspec_cache__" in vars(value_class):
                delattr(value_class, "__msgspec_cache__")
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    for child in value if isinstance(value, tuple) else ():
        _clear_msgspec_caches(child)


def merge_overrides(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the nested `base` with every value of `overrides` that is not None."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            value = merge_overrides(base.get(key, {}), value) or None
        if value is not None:
            merged[key] = value
    return merged
