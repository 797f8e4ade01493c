"""Reads Hugging Face checkpoints of timm's ResNets and of transformers' ViT and DETR, without PyTorch."""

import re
from typing import Any

from etils import epath

from common.data.coco_classes import COCO_CLASSES
from common.errors import UserError
from common.nn.variables import Variables
from common.spec import Classes
from common.weights.converters.image_processor import read_detr_preprocessing, read_processor_config
from common.weights.converters.renaming import RenameRules, convert_torch_tensors
from common.weights.pretrained import PretrainedWeights
from common.weights.tensors import read_tensors

RESNET_RULES: RenameRules = [
    (r"^fc\..*", ""),
    (r"^(?:conv1|bn1)\.", "encoder.backbone.stem."),
    (r"^layer(\d)\.(\d+)\.(?:conv|bn)(\d)", r"encoder.backbone.stage\1_block\2.conv\3"),
    (r"^layer(\d)\.(\d+)\.downsample\.\d", r"encoder.backbone.stage\1_block\2.shortcut"),
]
# From the names of transformers' ResNet, which numbers stages and convolutions from 0, to timm's, which start at 1.
_TRANSFORMERS_RESNET_RULES: RenameRules = [
    (r"^embedder\.embedder\.\w+\.", "conv1."),
    *[(rf"^encoder\.stages\.{index}\.layers\.", f"layer{index + 1}.") for index in range(4)],
    *[(rf"\.layer\.{index}\.(?:convolution|normalization)", f".conv{index + 1}") for index in range(3)],
    (r"\.shortcut\.(?:convolution|normalization)", ".downsample.0"),
]
_VIT_RULES: RenameRules = [
    (r"^vit\.", ""),
    (r"^(?:classifier|pooler)\..*", ""),
    (r"^embeddings\.patch_embeddings", "encoder.patches"),
    (r"^embeddings\.cls_token", "encoder.transformer.class_token"),
    (r"^embeddings\.position_embeddings", "encoder.transformer.positions"),
    (r"^layernorm", "encoder.transformer.output_norm"),
    (r"^encoder\.layer\.", "encoder.transformer.layer"),
    (r"attention\.attention", "self_attention"),
    (r"attention\.output\.dense", "self_attention.output"),
    (r"intermediate\.dense", "mlp.up"),
    (r"output\.dense", "mlp.down"),
    ("layernorm_before", "self_norm"),
    ("layernorm_after", "mlp_norm"),
]
DETR_NAME_PAIRS = [
    ("model.input_projection", "encoder.projection"),
    ("model.query_position_embeddings.weight", "decoder.queries"),
    ("model.decoder.layernorm", "decoder.output_norm"),
    ("model.encoder.layers.", "encoder.layer"),
    ("model.decoder.layers.", "decoder.layer"),
    ("self_attn_layer_norm", "self_norm"),
    ("encoder_attn_layer_norm", "cross_norm"),
    ("final_layer_norm", "mlp_norm"),
    ("self_attn.", "self_attention."),
    ("encoder_attn.", "cross_attention."),
    (".q_proj.", ".query."),
    (".k_proj.", ".key."),
    (".v_proj.", ".value."),
    (".out_proj.", ".output."),
    (".fc1.", ".mlp.up."),
    (".fc2.", ".mlp.down."),
    ("class_labels_classifier", "class_head"),
    ("bbox_predictor.layers.", "box_head"),
]
"""Substrings of (PyTorch name, Flax name). They are not regular expressions, so that the export can invert them."""
_DETR_RULES: RenameRules = [
    (r"^model\.backbone\.(?:conv_encoder\.)?model\.", ""),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.fc", ".fc"),
    *_TRANSFORMERS_RESNET_RULES,
    *RESNET_RULES,
    *[(re.escape(torch_name), flax_name) for torch_name, flax_name in DETR_NAME_PAIRS],
]


def read_huggingface_checkpoint(directory: epath.Path, config: dict[str, Any]) -> PretrainedWeights | None:
    """Returns the weights in `directory`, or None if `config`, its config.json, describes an unsupported model type."""
    if config.get("model_type") == "detr":
        return _read_detr(directory, config)
    if config.get("model_type") == "vit":
        return _read_vit(directory, config)
    if config.get("architecture") in ("resnet50", "resnet101", "resnet152"):
        return _read_resnet(directory, config)
    return None


def _read_resnet(directory: epath.Path, config: dict[str, Any]) -> PretrainedWeights:
    variables = convert_torch_tensors(read_tensors(directory), RESNET_RULES, {})
    preprocessing = {"mean": config["pretrained_cfg"]["mean"], "deviation": config["pretrained_cfg"]["std"]}
    return PretrainedWeights("resnet", {"backbone": _infer_resnet_fields(variables)}, preprocessing, variables)


def _infer_resnet_fields(variables: Variables) -> dict[str, Any]:
    """Returns the fields of `Backbone` that follow from the names and shapes of a PyTorch ResNet's variables."""
    stages = [int(match[1]) for name in variables if (match := re.search(r"stage(\d)_block\d+/conv3/kernel", name))]
    if not stages:
        raise UserError("The weights' backbone is not a ResNet of bottleneck blocks, such as ResNet-50 or -101.")
    return {
        "kind": "resnet",
        "blocks": [stages.count(stage) for stage in sorted(set(stages))],
        "width": variables["params/encoder/backbone/stem/kernel"].shape[-1],
        "pool_padding": "symmetric",
    }


def _read_vit(directory: epath.Path, config: dict[str, Any]) -> PretrainedWeights:
    variables = convert_torch_tensors(read_tensors(directory), _VIT_RULES, {"encoder": config["num_attention_heads"]})
    for name, axes in (("class_token", (0, 1)), ("positions", 0)):
        variables[f"params/encoder/transformer/{name}"] = variables[f"params/encoder/transformer/{name}"].squeeze(axes)
    architecture = {
        "encoder": {
            "layers": config["num_hidden_layers"],
            "width": config["hidden_size"],
            "hidden": config["intermediate_size"],
            "heads": config["num_attention_heads"],
        },
        "patch_size": config["patch_size"],
        "encoder_epsilon": config["layer_norm_eps"],
        "learned_grid": config["image_size"] // config["patch_size"],
    }
    processor = read_processor_config(directory)
    preprocessing = {"mean": processor.get("image_mean", [0.5] * 3), "deviation": processor.get("image_std", [0.5] * 3)}
    return PretrainedWeights("vit", architecture, preprocessing, variables)


def _read_detr(directory: epath.Path, config: dict[str, Any]) -> PretrainedWeights:
    for key, supported in (("activation_function", "relu"), ("position_embedding_type", "sine")):
        if config.get(key, supported) != supported:
            raise UserError(f"{directory / 'config.json'} has {key}={config[key]!r}. Only {supported!r} is supported.")
    transformer_fields = {
        part: {
            "layers": config[f"{part}_layers"],
            "width": config["d_model"],
            "hidden": config[f"{part}_ffn_dim"],
            "heads": config[f"{part}_attention_heads"],
        }
        for part in ("encoder", "decoder")
    }
    preprocessing = read_detr_preprocessing(directory)
    head_counts = {part: fields["heads"] for part, fields in transformer_fields.items()}
    variables = convert_torch_tensors(read_tensors(directory), _DETR_RULES, head_counts)
    slot_count = len(variables["params/class_head/bias"]) - 1
    architecture = {
        "backbone": {
            **_infer_resnet_fields(variables),
            "dilated": bool(config.get("dilation")) or (config.get("backbone_config") or {}).get("output_stride") == 16,
            "norm": "frozen",
            "frozen_stages": 1,
            "convolves_padding": preprocessing.get("boxes_relative_to") == "canvas",
        },
        **transformer_fields,
        "queries": config["num_queries"],
        "class_slots": slot_count,
    }
    classes, class_rows = _parse_detr_classes(config, slot_count)
    return PretrainedWeights(
        "detr", architecture, preprocessing, variables, classes, class_rows, threshold=config.get("threshold")
    )


def _parse_detr_classes(config: dict[str, Any], slot_count: int) -> tuple[Classes, tuple[int, ...]]:
    """Returns the classes, and each one's row among the `slot_count` rows of the class head."""
    row_names = {row: config.get("id2label", {}).get(str(row), f"LABEL_{row}") for row in range(slot_count)}
    coco_row_names = dict(zip(map(int, COCO_CLASSES.ids), COCO_CLASSES.names, strict=True))
    if coco_row_names.items() <= row_names.items():
        row_names = coco_row_names  # The published config also names ids that COCO never used.
    elif len(config.get("category_ids", ())) != slot_count:  # If every row has an id, "N/A" is a class's actual name.
        row_names = {row: name for row, name in row_names.items() if name != "N/A"}
    class_ids = config.get("category_ids", row_names.keys())  # The transformers export writes this key.
    return Classes(tuple(class_ids), tuple(row_names.values())), tuple(row_names)
