"""Converts the config of transformers' DETR image processor. Settings with no equivalent here are errors."""

from typing import Any

from etils import epath

from common.errors import UserError
from common.system.files import read_json

_SUPPORTED_SIZES = (
    "Supported are `shortest_edge` with `longest_edge`, and equal `max_height` and `max_width` with or without a "
    "`pad_size` of the same square"
)


def read_processor_config(directory: epath.Path) -> dict[str, Any]:
    """Returns the content of preprocessor_config.json in `directory`, which is empty if the file is absent."""
    path = directory / "preprocessor_config.json"
    return read_json(path) if path.exists() else {}


def read_detr_preprocessing(directory: epath.Path) -> dict[str, Any]:
    """Returns the fields of `Preprocessing` that reproduce the processor saved in `directory`."""
    config = read_processor_config(directory)
    size = config.get("size") or 800
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size") or 1333}
    size = {key: value for key, value in size.items() if value} if isinstance(size, dict) else {"size": size}
    pad_size = config.get("pad_size") if config.get("do_pad", True) else None
    padded_shape = (pad_size["height"], pad_size["width"]) if isinstance(pad_size, dict) else (pad_size, pad_size)
    side = size.get("max_height")

    if not config.get("do_resize", True):
        raise _make_unsupported_error(directory, "do_resize=false")
    if size.keys() == {"shortest_edge", "longest_edge"} and not pad_size:
        short_side = size["shortest_edge"]
        geometry = {"resize": "short_side", "size": short_side, "max_aspect": size["longest_edge"] / short_side}
    elif side and side == size.get("max_width") and (pad_size is None or padded_shape == (side, side)):
        # transformers pads after normalizing, and then normalizes the target boxes by the padded size.
        geometry = {"resize": "square", "size": side, "padding": None}
        geometry["boxes_relative_to"] = "canvas" if pad_size else "picture"
    else:
        raise _make_unsupported_error(directory, f"size={size}" + (f" with pad_size={pad_size}" if pad_size else ""))

    is_normalized = config.get("do_normalize", True)
    mean = config.get("image_mean", [0.485, 0.456, 0.406]) if is_normalized else [0] * 3
    deviation = config.get("image_std", [0.229, 0.224, 0.225]) if is_normalized else [1] * 3
    # `Preprocessing.mean` and `deviation` apply to pixels in 0..1, whatever the processor's rescale factor.
    scale = round(255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1), 6)
    return geometry | {"mean": [value / scale for value in mean], "deviation": [value / scale for value in deviation]}


def _make_unsupported_error(directory: epath.Path, setting: str) -> UserError:
    return UserError(
        f"{directory / 'preprocessor_config.json'} has {setting}, which cannot be reproduced, so the boxes would be "
        f"wrong. {_SUPPORTED_SIZES}. To use the weights only for fine-tuning, pass a copy without that file."
    )
