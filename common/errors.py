"""The exceptions that the command line reports without a traceback, and list formatting for their messages."""

from collections.abc import Sequence


class UserError(ValueError):
    """An invalid argument, config value or input file. The message names the cause and the fix. Exit status 2."""


class RunError(RuntimeError):
    """A failure during a valid run, such as a full disk. The message names what to change. Exit status 1."""


def format_list(items: Sequence[object], max_count: int = 8, separator: str = ", ") -> str:
    """Returns the first `max_count` items joined by `separator`, followed by the number of omitted items."""
    omitted = [f"... and {len(items) - max_count:,} more"] if len(items) > max_count else []
    return separator.join([*map(str, items[:max_count]), *omitted])
