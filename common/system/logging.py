"""The library's logger and progress bars."""

import logging
import sys

from tqdm.auto import tqdm


class _ConsoleHandler(logging.Handler):
    """Writes to the current `sys.stdout` without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record))
        sys.stdout.flush()


def _escape_surrogates(record: logging.LogRecord) -> bool:
    """A file name that is not UTF-8 has surrogates, which no handler could encode."""
    record.msg, record.args = record.getMessage().encode(errors="backslashreplace").decode(), None
    return True


logger = logging.getLogger("pix2seq_detr_jax")
"""Receives all of the library's messages. A level above INFO also disables the progress bars."""
logger.addFilter(_escape_surrogates)
logger.addHandler(_ConsoleHandler())
logger.propagate = False  # Orbax's `absl` adds a handler to the root logger, which would print each message again.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def make_progress_bar(description: str, total: int, *, unit: str, initial: int = 0) -> tqdm:
    """Returns a progress bar from `initial` to `total`. It appears after one second, in a terminal or notebook only."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        leave=False,
        mininterval=0.5,
        delay=1,
        smoothing=0.05,
        dynamic_ncols=True,
        disable=not (is_interactive and logger.isEnabledFor(logging.INFO)),
    )
