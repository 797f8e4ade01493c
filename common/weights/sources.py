"""Resolves `--weights`: a run directory, a model directory, another library's checkpoint or a Hugging Face name."""

import os
import re
from collections.abc import Callable

from etils import epath

from common.errors import UserError
from common.system.files import read_json
from common.weights.converters.huggingface import read_huggingface_checkpoint
from common.weights.model_directory import read_model_directory
from common.weights.pretrained import PretrainedWeights


def read_weights(
    source: str | os.PathLike[str], import_official: Callable[[epath.Path], PretrainedWeights | None]
) -> PretrainedWeights:
    """Returns the weights at `source`, a path or a Hugging Face name, which is downloaded.

    `import_official` reads a directory in the detector's official format, and returns None for any other.
    """
    directory = _resolve_directory(os.fspath(source))
    if (directory / "model" / "config.json").exists():
        directory /= "model"
    if not (directory / "config.json").exists():
        raise UserError(
            f"{source} has no config.json. Pass a run directory, a model directory or an official checkpoint."
        )
    config = read_json(directory / "config.json")
    if "request" in config:
        raise UserError(f"The run in {source} has no model yet: its first evaluation writes one.")
    try:
        if "format_version" in config:
            return read_model_directory(directory, config)
        pretrained = read_huggingface_checkpoint(directory, config) or import_official(directory)
    except (KeyError, TypeError, IndexError) as error:
        raise UserError(f"{source} is incomplete: its config.json or tensors lack {error}.") from None
    if pretrained is None:
        raise UserError(
            f"{source} holds a type of model that this detector cannot use. Supported are run and model directories, "
            "DETR and ViT from transformers, ResNet-50, -101 and -152 from timm, and official Pix2Seq checkpoints (for "
            "pix2seq_jax)."
        )
    return pretrained


def _resolve_directory(source: str) -> epath.Path:
    """Returns the local directory of `source`, after downloading it if it is a Hugging Face name."""
    path = epath.Path(os.path.expanduser(source))
    if path.exists():
        return path if path.is_dir() else path.parent
    # A mistyped local path, such as runs/mine, must not be sent to a server.
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or (path.parent / ".").is_dir():
        raise UserError(f"The weights {source} do not exist. Pass a directory, or a Hugging Face name (owner/model).")
    from common.weights.hub import download_model  # Slow to import.

    return download_model(source)
