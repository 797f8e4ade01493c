"""The command line's entry point. Nothing heavy is imported before the flags are parsed."""

import argparse
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from common.api import Api
from common.cli.parser import parse_flags
from common.errors import RunError, UserError


def main(detector: str, arguments: Sequence[str] | None = None) -> int:
    """Runs a command of the package `{detector}_jax` and returns its exit status. `arguments` default to `sys.argv`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Class and file names can be in any script.
    try:
        return _run_mode(Api(detector), *parse_flags(detector, arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        exit_status = 2 if isinstance(error, UserError) else 1
    except Exception:
        traceback.print_exc()
        exit_status = 1
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stderr.flush()
        os._exit(exit_status)  # JAX's shutdown barrier would deadlock with processes that wait in a collective.
    return exit_status


def _run_mode(api: Api, flags: argparse.Namespace, overrides: dict[str, str]) -> int:
    if flags.mode == "check":  # It needs no devices.
        from common.cli.check import run_check

        return run_check(flags, overrides)

    from common import hosts

    # This must precede any use of a device, which a config file may make.
    hosts.connect(flags.coordinator, flags.processes, flags.process_id)

    from common.cli.modes import run_eval, run_export, run_predict, run_train

    run = {"train": run_train, "eval": run_eval, "predict": run_predict, "export": run_export}[flags.mode]
    return run(api, flags, overrides)
