"""Converts a checkpoint of google-research/pix2seq: its config.json to an architecture, and its tensor names."""

import re
from typing import Any

from etils import epath

from common.data.coco_classes import COCO_CLASSES
from common.errors import UserError
from common.spec import Classes
from common.system.files import read_json
from common.weights.converters.renaming import RenameRules, rename_tensors
from common.weights.pretrained import PretrainedWeights
from pix2seq_jax.official.tensorflow_checkpoint import read_checkpoint
from pix2seq_jax.tokenizer import FIRST_CLASS, START

RENAME_RULES: RenameRules = [
    (r"^model/|/\.ATTRIBUTES/VARIABLE_VALUE$", ""),
    ("/gamma$", "/scale"),
    ("/beta$", "/bias"),
    ("/moving_", "/"),
    (r"resnet/initial_conv_relu_max_pool/\d/\w+", "backbone/stem"),
    *[(f"resnet/block_groups/{group}/layers/", f"backbone/stage{group + 1}_block") for group in range(4)],
    *[(rf"conv_relu_dropblock_layers/[{3 * index}{3 * index + 1}]/\w+", f"conv{index + 1}") for index in range(3)],
    (r"projection_layers/\d/\w+", "shortcut"),
    ("stem_projection", "projection"),
    ("stem_conv", "patches/projection"),
    ("stem_ln", "transformer/input_norm"),
    ("^encoder/output_ln", "encoder/transformer/output_norm"),
    ("transformer_encoder/enc_layers/", "transformer/layer"),
    ("^proj/", "bridge/projection/"),
    ("^proj_ln", "bridge/input_norm"),
    ("^proj_mlp", "bridge/mlp"),
    ("decoder/dec_layers/", "layer"),
    (r"ar_decoder\.Stoken_embedding", "embedding"),
    (r"ar_decoder\.Sseq_pos_embedding", "positions"),
    (r"ar_decoder\.Soutp_bias", "output_bias"),
    ("/mha_ln", "/self_ln"),
    ("/mha/", "/self_mha/"),
    ("_ln/", "_norm/"),
    (r"_mha/_(\w+)_dense", r"_attention/\1"),
    ("mlp/layernorms/0", "mlp_norm"),
    ("mlp_layers/0/dense1", "up"),
    ("mlp_layers/0/dense2", "down"),
]
PREPROCESSING = {
    "resize": "square",
    "antialias": False,
    "mean": (0.0, 0.0, 0.0),
    "deviation": (1.0, 1.0, 1.0),
    "padding": 0.3,
    "boxes_relative_to": "canvas",
}
# Every released detection checkpoint has these values, and no others are implemented.
_REQUIRED_OPTIONS = {
    "dec_proj_mode": "mlp",
    "decoder_output_bias": True,
    "pos_encoding": "sin_cos",
    "pos_encoding_dec": "learned",
    "shared_decoder_embedding": True,
    "use_cls_token": False,
    "resnet_sk_ratio": 0,
    "vocab_id": START,
    "label_shift": 0,
}
_RESNET_BLOCKS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def read_official(directory: epath.Path) -> PretrainedWeights | None:
    """Returns the official checkpoint in `directory`, or None if its config.json describes another kind of model."""
    config_path = directory / "config.json"
    config = read_json(config_path)
    if not isinstance(model := config.get("model"), dict) or "dim_att" not in model:
        return None
    task, dataset = config.get("task") or config.get("tasks", [{}])[0], config.get("dataset", {})
    options = dataset | task | model
    _require_supported_options(options, config_path)
    image_size = _parse_image_size(options["image_size"], config_path)
    classes = _infer_classes(dataset, directory)
    return PretrainedWeights(
        kind="pix2seq",
        architecture=_convert_architecture(options),
        preprocessing=PREPROCESSING | {"size": image_size},
        variables=rename_tensors(read_checkpoint(_find_checkpoint_prefix(directory), _is_model_tensor), RENAME_RULES),
        classes=classes,
        class_rows=tuple(map(int, classes.ids)),
        decoding={name: float(task[name]) for name in ("top_p", "temperature") if name in task},
    )


def _require_supported_options(options: dict[str, Any], config_path: epath.Path) -> None:
    for name, expected in _REQUIRED_OPTIONS.items():
        if (actual := options.get(name, expected)) != expected:
            raise UserError(f"{config_path} has {name} = {actual!r}. Use a checkpoint with {name} = {expected!r}.")


def _parse_image_size(image_size: int | list[int], config_path: epath.Path) -> int:
    """Returns the side length of the square input. `image_size` is that length, or [height, width]."""
    sides = {image_size} if isinstance(image_size, int) else set(image_size)
    if len(sides) != 1:
        raise UserError(f"{config_path} has image_size = {image_size}. Use a checkpoint with a square image_size.")
    return sides.pop()


def _infer_classes(dataset: dict[str, Any], directory: epath.Path) -> Classes:
    """Returns COCO's classes, or numbered classes for an Objects365 checkpoint, whose ids have other meanings.

    A checkpoint stores no class names, so its dataset is inferred from the config's `dataset` section and the path.
    """
    keys = ("tfds_name", "name", "train_filename", "train_file_pattern")
    description = " ".join(str(dataset.get(key, "")) for key in keys)
    if re.search("obj(ects?)?_?365", description.lower()) or "obj365_pretrain" in str(directory):
        class_ids = tuple(range(1, 366))
        return Classes(class_ids, tuple(f"class {class_id}" for class_id in class_ids))
    return COCO_CLASSES


def _convert_architecture(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of `Pix2SeqArchitecture` for the official config's `options`."""
    variant, bins = options.get("resnet_variant", "c1"), options.get("quantization_bins", 1000)
    first_coordinate = options.get("coord_vocab_shift", 1000)
    transformers = {
        name: {
            "layers": options[f"num_{name}_layers"],
            "width": options[f"dim_att{suffix}"],
            "hidden": options[f"dim_mlp{suffix}"],
            "heads": options[f"num_heads{suffix}"],
        }
        for name, suffix in (("encoder", ""), ("decoder", "_dec"))
    }
    return {
        "encoder_kind": "vit" if variant == "c1" else "resnet",
        "backbone": {
            "blocks": _RESNET_BLOCKS[options.get("resnet_depth", 50)][: 3 if variant == "c4" else 4],
            "width": int(64 * options.get("resnet_width_multiplier", 1)),
            "norm": "batch",
            "pool_padding": "same",
        },
        "patch_size": options.get("patch_size", 16),
        **transformers,
        "tokenizer": {
            "bins": bins,
            "rounding": "nearest",
            "class_slots": first_coordinate - FIRST_CLASS,
            "unused": options.get("vocab_size", 3000) - first_coordinate - bins,
        },
        "max_objects": options.get("max_instances_per_image_test", options.get("max_instances_per_image", 100)),
        "positions": options.get("max_seq_len", 512),
        "ending": "noise" if options.get("noise_bbox_weight", 1) else "eos",
    }


def _find_checkpoint_prefix(directory: epath.Path) -> epath.Path:
    """Returns the prefix that the state file `checkpoint` names if it exists, and otherwise the highest step's."""
    prefixes = {path.name.removesuffix(".index") for path in directory.glob("*.index")}
    if not prefixes:
        raise UserError(f"{directory} has no ckpt-STEP.index file. Download the entire checkpoint directory.")
    if (state_path := directory / "checkpoint").exists():
        match = re.search(r'^model_checkpoint_path: "(?:.*/)?(.*)"', state_path.read_text(), re.MULTILINE)
        if match and match[1] in prefixes:
            return directory / match[1]
    return directory / max(prefixes, key=lambda prefix: (len(prefix), prefix))


def _is_model_tensor(name: str) -> bool:
    return name.startswith("model/") and ".OPTIMIZER_SLOT" not in name
