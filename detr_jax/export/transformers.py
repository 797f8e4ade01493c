"""Exports DETR as a checkpoint for transformers' `DetrForObjectDetection`, without PyTorch."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from common.errors import UserError, format_list
from common.nn.variables import Variables
from common.spec import Backbone, Spec
from common.system.files import encode_json
from common.weights.converters.huggingface import DETR_NAME_PAIRS
from common.weights.transfer import list_variable_names
from detr_jax.model import Detr

if TYPE_CHECKING:
    from common.detector import Detector

_BACKBONE_PREFIX = "model.backbone.conv_encoder.model."
_TIMM_RESNET_NAMES = {(3, 4, 6, 3): "resnet50", (3, 4, 23, 3): "resnet101", (3, 8, 36, 3): "resnet152"}
_TORCH_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "variance": "running_var"}


def export_transformers(detector: "Detector") -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each file of a transformers checkpoint, its image processor's included."""
    spec, preprocessing = detector.spec, detector.spec.preprocessing
    require_exportable(spec, detector.variables)
    processor_config = {
        "image_processor_type": "DetrImageProcessor",
        "size": {"shortest_edge": preprocessing.size, "longest_edge": preprocessing.max_size},
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.deviation,
    }
    # transformers' own ResNet needs no other package, but only timm's supports dilation.
    needs_timm = spec.architecture.backbone.dilated
    config = make_transformers_config(spec, timm=needs_timm) | {"threshold": detector.threshold}
    tensors = convert_to_state_dict(detector.variables, timm=needs_timm)
    yield "config.json", encode_json(config)
    yield "preprocessor_config.json", encode_json(processor_config)
    yield "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"})


def require_exportable(spec: Spec, variables: Variables) -> None:
    """Raises `UserError` unless transformers' DETR can represent the model."""
    if features := _list_unsupported_features(spec, variables):
        raise UserError(
            f"This model has {' and '.join(features)}, which transformers' DETR, and so the ONNX export, cannot "
            "represent. Export it with --format jax, or train with the `finetune` config."
        )


def _list_unsupported_features(spec: Spec, variables: Variables) -> list[str]:
    backbone, preprocessing = spec.architecture.backbone, spec.preprocessing
    if type(backbone) is not Backbone:  # A subclass may build any network.
        return [f"a backbone of type {type(backbone).__name__} instead of the ResNet `Backbone`"]
    added_names = sorted(variables.keys() - list_variable_names(Detr(spec.architecture)))
    features = {
        "a backbone with group norm": backbone.norm == "group",
        f"backbone.pool_padding={backbone.pool_padding!r}": backbone.pool_padding != "symmetric",
        f"preprocessing.resize={preprocessing.resize!r}": preprocessing.resize != "short_side",
        "preprocessing.antialias=False": not preprocessing.antialias,
        f"variables that its module adds to `Detr` ({format_list(added_names, 3)})": bool(added_names),
    }
    return [feature for feature, is_present in features.items() if is_present]


def make_transformers_config(spec: Spec, *, timm: bool) -> dict[str, Any]:
    """Returns the fields of `DetrConfig`, with timm's ResNet as the backbone if `timm`, and else transformers' own."""
    architecture = spec.architecture
    row_names = dict.fromkeys(range(architecture.class_slots), "N/A")
    row_names.update(zip(spec.class_rows, spec.classes.names, strict=True))
    config = {
        "model_type": "detr",
        "architectures": ["DetrForObjectDetection"],
        "backbone_config": (_make_timm_config if timm else _make_resnet_config)(architecture.backbone),
        "use_timm_backbone": timm,
        "use_pretrained_backbone": False,
        "backbone": None,
        "d_model": architecture.encoder.width,
        "num_queries": architecture.queries,
        "dropout": architecture.dropout,
        "activation_dropout": architecture.dropout,
        "attention_dropout": architecture.attention_dropout,
        "id2label": {str(row): name for row, name in row_names.items()},
        "label2id": dict(zip(spec.classes.names, spec.class_rows, strict=True)),
        "category_ids": [class_id for _, class_id in sorted(zip(spec.class_rows, spec.classes.ids, strict=True))],
    }
    for part, transformer in (("encoder", architecture.encoder), ("decoder", architecture.decoder)):
        config[f"{part}_layers"] = transformer.layers
        config[f"{part}_ffn_dim"] = transformer.hidden
        config[f"{part}_attention_heads"] = transformer.heads
    return config


def _make_resnet_config(backbone: Backbone) -> dict[str, Any]:
    return {
        "model_type": "resnet",
        "embedding_size": backbone.width,
        "depths": list(backbone.blocks),
        "hidden_sizes": [4 * backbone.width * 2**stage for stage in range(len(backbone.blocks))],
        "out_features": [f"stage{len(backbone.blocks)}"],
    }


def _make_timm_config(backbone: Backbone) -> dict[str, Any]:
    if backbone.blocks not in _TIMM_RESNET_NAMES or backbone.width != 64:
        raise UserError(
            f"transformers can dilate only ResNet-50, -101 and -152, and this backbone has blocks={backbone.blocks} "
            f"and width={backbone.width}. Export with --format onnx or jax."
        )
    name = _TIMM_RESNET_NAMES[backbone.blocks]
    return {"model_type": "timm_backbone", "backbone": name, "out_indices": [4], "output_stride": backbone.stride}


def convert_to_state_dict(variables: Variables, *, timm: bool) -> dict[str, np.ndarray]:
    """Returns `variables` as a state dict of transformers' DETR. This inverts `convert_torch_tensors`.

    The backbone's tensors have timm's names if `timm`, and else those of transformers' own ResNet.
    """
    return {_get_torch_name(name, timm): _to_torch_layout(name, tensor) for name, tensor in variables.items()}


def _to_torch_layout(name: str, tensor: np.ndarray) -> np.ndarray:
    if re.search("attention/(query|key|value)/", name):
        tensor = tensor.reshape(*tensor.shape[:-2], -1)
    elif name.endswith("attention/output/kernel"):
        tensor = tensor.reshape(-1, tensor.shape[-1])
    elif name == "params/encoder/projection/kernel":  # A dense layer becomes a 1x1 convolution.
        tensor = tensor[None, None]
    if name.endswith("/kernel"):
        tensor = tensor.transpose(3, 2, 0, 1) if tensor.ndim == 4 else tensor.T
    return np.ascontiguousarray(tensor, np.float32)


def _get_torch_name(name: str, timm: bool) -> str:
    _, *module_path, leaf = name.split("/")
    torch_leaf = _TORCH_LEAF_NAMES.get(leaf, leaf)
    if "backbone" in module_path:
        return f"{_BACKBONE_PREFIX}{_get_resnet_module_name(module_path[2:], leaf == 'kernel', timm)}.{torch_leaf}"
    name = ".".join([*module_path, torch_leaf])
    for torch_name, flax_name in reversed(DETR_NAME_PAIRS):
        name = name.replace(flax_name, torch_name)
    return name


def _get_resnet_module_name(module_path: list[str], is_convolution: bool, timm: bool) -> str:
    """Returns PyTorch's name for the convolution or the norm at `module_path`, such as ["stage1_block0", "conv2"]."""
    kind = ("conv" if is_convolution else "bn") if timm else ("convolution" if is_convolution else "normalization")
    if module_path == ["stem"]:
        return f"{kind}1" if timm else f"embedder.embedder.{kind}"
    block_name, layer_name = module_path
    stage, block = map(int, re.findall(r"\d+", block_name))
    block_prefix = f"layer{stage}.{block}" if timm else f"encoder.stages.{stage - 1}.layers.{block}"
    if layer_name == "shortcut":
        return f"{block_prefix}.downsample.{0 if is_convolution else 1}" if timm else f"{block_prefix}.shortcut.{kind}"
    layer = int(layer_name.removeprefix("conv"))
    return f"{block_prefix}.{kind}{layer}" if timm else f"{block_prefix}.layer.{layer - 1}.{kind}"
