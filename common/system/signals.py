"""Defers SIGINT (Ctrl-C) and SIGTERM, so that a command can save its work before it exits."""

import contextlib
import signal
import threading
from typing import NoReturn


class StopRequest(contextlib.AbstractContextManager["StopRequest"]):
    """Records SIGINT and SIGTERM in `signal_number`, which is 0 until one arrives, and restores the handlers on exit.

    A second SIGINT raises `KeyboardInterrupt` immediately. Outside the main thread, no handler is installed.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        self._previous_handlers = {number: signal.signal(number, self._handle_signal) for number in signal_numbers}

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if self.signal_number == signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = signal_number

    def __exit__(self, *exception_info: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)


def exit_with_signal(signal_number: int) -> NoReturn:
    """Raises `KeyboardInterrupt` for SIGINT, and otherwise exits with the signal's conventional status."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
