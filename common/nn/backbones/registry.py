"""The backbones by `kind`, and the functions through which models, training, inference and export use them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from common.config.overrides import parse_config
from common.errors import UserError
from common.nn.backbones.base import BackboneModule, Images, Sizes
from common.nn.backbones.resnet import ResNet
from common.nn.variables import Variables
from common.ops.convolution import FeatureMap
from common.runtime import Runtime
from common.spec import Architecture, Backbone, BackboneConfig

_MODULE_NAME = "backbone"
_BACKBONES: dict[str, tuple[type[BackboneConfig], type[BackboneModule]]] = {Backbone.kind: (Backbone, ResNet)}


def register_backbone[M: type[BackboneModule]](config_class: type[BackboneConfig]) -> Callable[[M], M]:
    """Returns a class decorator that registers a module under the default `kind` of `config_class`.

    Registering a kind again replaces it, because a config file may be executed more than once.
    """
    if "kind" not in getattr(config_class, "__dataclass_fields__", ()) or not hasattr(config_class, "kind"):
        raise UserError(f'{config_class.__name__} must be a dataclass with a field such as `kind: str = "my_net"`.')

    def register_module(module_class: M) -> M:
        _BACKBONES[config_class.kind] = config_class, module_class
        return module_class

    return register_module


def get_backbone_kind(fields: Mapping[str, Any]) -> str:
    """Returns the `kind` among a backbone's `fields`. Without one, the backbone is a ResNet."""
    return fields.get("kind") or Backbone.kind


def parse_backbone_config(fields: Mapping[str, Any]) -> BackboneConfig:
    """Returns `fields` as an instance of the config class that is registered for their `kind`."""
    config_class, _ = _get_classes(get_backbone_kind(fields))
    return parse_config(fields, config_class, "config.model.backbone")


def apply_backbone(
    config: BackboneConfig, runtime: Runtime, images: Images, sizes: Sizes, *, include_padding: bool
) -> FeatureMap:
    """Returns the feature maps of `images`. Call it in a compact method, whose submodule "backbone" it creates.

    With `include_padding`, the backbone treats each image's padding as part of the image.
    """
    if include_padding:  # Padding examples keep their size of 0, which excludes them from batch statistics.
        sizes = jnp.where(sizes > 0, jnp.array(images.shape[1:3]), 0)
    if (divisor := config.size_divisor) > 1:  # In this form, an export can prove that its symbolic sides are multiples.
        margins = [(0, (side + divisor - 1) // divisor * divisor - side) for side in images.shape[1:3]]
        images = jnp.pad(images, [(0, 0), *margins, (0, 0)])
    _, module_class = _get_classes(config.kind)
    return module_class(config, runtime, name=_MODULE_NAME)(images, sizes)


def is_frozen_parameter(architecture: Architecture, name: str) -> bool:
    """Returns whether the backbone excludes the variable `name`, such as "params/encoder/...", from training."""
    return _is_backbone_variable(name) and _make_unbound_module(architecture).is_frozen_parameter(name)


def uses_batch_statistics(architecture: Architecture) -> bool:
    """Returns whether the backbone's output for an image may depend on the other images of a training batch."""
    return _make_unbound_module(architecture).uses_batch_statistics()


def get_inference_architecture[A: Architecture](architecture: A) -> A:
    """Returns the architecture that takes the result of `prepare_inference_variables`."""
    return dataclasses.replace(architecture, backbone=_make_unbound_module(architecture).get_inference_config())


def prepare_inference_variables(architecture: Architecture, variables: Variables) -> Variables:
    """Returns a copy of `variables` after the work that each inference call would otherwise repeat."""
    backbone_variables = {name: value for name, value in variables.items() if _is_backbone_variable(name)}
    other_variables = {name: value for name, value in variables.items() if name not in backbone_variables}
    return other_variables | _make_unbound_module(architecture).prepare_inference_variables(backbone_variables)


def _get_classes(kind: str) -> tuple[type[BackboneConfig], type[BackboneModule]]:
    if not isinstance(kind, str) or kind not in _BACKBONES:
        raise UserError(
            f"config.model.backbone.kind is {kind!r}, which is not registered. The known kinds are: "
            f"{', '.join(_BACKBONES)}. For a backbone of your own, first import the file that calls register_backbone."
        )
    return _BACKBONES[kind]


def _make_unbound_module(architecture: Architecture) -> BackboneModule:
    _, module_class = _get_classes(architecture.backbone.kind)
    return module_class(architecture.backbone, parent=None)


def _is_backbone_variable(name: str) -> bool:
    return f"/{_MODULE_NAME}/" in name
