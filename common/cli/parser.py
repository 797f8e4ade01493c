"""Parses the command line's flags. Imports only the standard library, so that `--help` is immediate."""

import argparse
import importlib.metadata
from collections.abc import Sequence
from typing import NamedTuple

from common.errors import UserError

DISTRIBUTION_NAME = "pix2seq-detr-jax"


class ModeFlags(NamedTuple):
    """The flags that a mode accepts, besides those that every mode accepts."""

    required: set[str]
    optional: set[str]

    @property
    def accepted(self) -> set[str]:
        return self.required | self.optional


MODES = {
    "train": ModeFlags({"config"}, {"data", "images", "data_format", "weights", "workdir"}),
    "eval": ModeFlags({"weights", "data"}, {"config", "images", "data_format", "split", "threshold", "output"}),
    "predict": ModeFlags({"weights", "input"}, {"config", "threshold", "attention", "output"}),
    "check": ModeFlags({"data"}, {"images", "data_format", "output"}),
    "export": ModeFlags({"weights"}, {"config", "format", "output"}),
}


def parse_flags(detector: str, arguments: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the flags, and the unparsed value of each `--config.KEY` by key. `arguments` default to `sys.argv`."""
    parser = _build_parser(detector)
    flags, remaining_arguments = parser.parse_known_args(arguments)
    if flags.version:
        print(DISTRIBUTION_NAME, importlib.metadata.version(DISTRIBUTION_NAME))
        parser.exit()
    overrides = _parse_overrides(remaining_arguments)
    _validate_mode_flags(flags)
    flags.output = flags.output or "out"
    return flags, overrides


def _build_parser(detector: str) -> argparse.ArgumentParser:
    """Returns a parser whose mode-specific flags default to None, so that one given to another mode is detected."""
    parser = argparse.ArgumentParser(
        prog=f"python -m {detector}_jax.main",
        description="Train, evaluate or run an object detector.",
        epilog="Override any config key with --config.KEY=VALUE, for example --config.batch_size=8.",
        allow_abbrev=False,
    )
    add_flag = parser.add_argument
    add_flag("--version", action="store_true", help="print the version and exit")
    add_flag("--mode", choices=MODES, default="train", help="default: train")
    add_flag(
        "--config",
        help="a name such as shapes, finetune or coco_r50; FILE.py; or FILE.py:VARIANT. "
        "Eval, predict and export only run the file and use its get_method()",
    )
    add_flag("--data", help="a COCO, VOC or YOLO directory, ZIP or annotation file; tfds:coco/2017; or shapes")
    add_flag("--images", help="the image directory, if the images are not beside the labels")
    add_flag("--data_format", choices=("coco", "voc", "yolo"), help="the format to read, if the data has several")
    add_flag("--weights", help="a run directory, model directory, Hugging Face name or official checkpoint")
    add_flag("--workdir", help="the run directory; repeat the command to resume the run (default: under runs/)")
    add_flag("--split", help="the split to evaluate (default: the run's held-out images, val, or the only split)")
    add_flag("--input", help="an image or a directory of images to predict on")
    add_flag("--threshold", type=float, help="the lowest score to keep (default: the model's best on val, or 0.5)")
    add_flag("--attention", action="store_true", default=None, help="also draw attention maps")
    add_flag("--format", help="the export format: jax (default) or, for DETR, transformers or onnx")
    add_flag("--output", help="the output directory (default: out)")
    add_flag("--coordinator", metavar="HOST:PORT", help="the address of process 0, for several hosts")
    add_flag("--processes", type=int, help="the number of processes")
    add_flag("--process_id", type=int, help="the index of this process, from 0")
    return parser


def _parse_overrides(arguments: list[str]) -> dict[str, str]:
    """Consumes `--config.KEY=VALUE`, `--config.KEY VALUE` and `--config.KEY`, which means True."""
    overrides = {}
    while arguments:
        flag, separator, value = arguments.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise UserError(f"Unknown flag {flag}. Config keys are set as --config.KEY=VALUE. See --help.")
        if not separator:
            value = arguments.pop(0) if arguments and not arguments[0].startswith("--") else "True"
        overrides[flag.removeprefix("--config.")] = value
    return overrides


def _validate_mode_flags(flags: argparse.Namespace) -> None:
    mode_flags = MODES[flags.mode]
    for name in sorted({name for other in MODES.values() for name in other.accepted}):
        if name in mode_flags.required and not getattr(flags, name):
            raise UserError(f"--mode {flags.mode} needs --{name}. See --help.")
        if name not in mode_flags.accepted and getattr(flags, name) is not None:
            modes = " or ".join(mode for mode, other in MODES.items() if name in other.accepted)
            raise UserError(f"--{name} applies to --mode {modes}, but the mode is {flags.mode}.")
