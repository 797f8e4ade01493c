"""Creates a model's spec, from stored weights or from a config and a dataset, and its initial variables."""

import dataclasses
import functools
import importlib.util
from collections.abc import Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from common.config.overrides import flatten_keys, merge_overrides, parse_config
from common.errors import UserError
from common.method import Method
from common.nn.backbones.registry import get_backbone_kind, parse_backbone_config
from common.nn.variables import Variables, flatten_variables, make_init_inputs
from common.runtime import Runtime
from common.spec import Architecture, Backbone, Classes, Preprocessing, Spec
from common.weights.migrations import require_fields
from common.weights.pretrained import PretrainedWeights


def restore_spec(method: Method, stored: PretrainedWeights, config: ConfigDict | None = None) -> Spec:
    """Returns the spec of the complete detector `stored`, with the image size and decoding keys of `config`."""
    if stored.kind != method.name:
        package = f"{stored.kind}_jax"
        if not stored.class_rows:
            advice = "A backbone can only be a starting point for training."
        elif package.isidentifier() and importlib.util.find_spec(package):
            advice = f"Use {package}."
        else:
            advice = "Pass the `method` that made them."
        raise UserError(f"These are {stored.kind} weights, not {method.name} weights. {advice}")
    _require_known_fields(method, stored)
    return _parse_spec(method, stored if config is None else _apply_inference_keys(method, stored, config))


def create_spec(
    method: Method, config: ConfigDict, pretrained: PretrainedWeights | None, classes: Classes, max_object_count: int
) -> Spec:
    """Returns the spec of a new model, with capacity for `classes` and for `max_object_count` objects in an image.

    A value in `config` takes precedence over the one in `pretrained`, and that over the dataclass's default.
    """
    base = pretrained or PretrainedWeights(method.name, {}, {}, {})
    _require_known_fields(method, base)
    inherited_preprocessing = {key: value for key, value in base.preprocessing.items() if key != "sixteen_bit"}
    requested = PretrainedWeights(
        kind=method.name,
        architecture=_merge_architectures(base.architecture, config.model.to_dict()),
        preprocessing=merge_overrides(inherited_preprocessing, config.preprocessing.to_dict()),
        variables={},
        classes=classes,
        class_rows=tuple(range(len(classes))),
        decoding=base.decoding,
    )
    fitted = method.fit(requested, max_object_count, pretrained)
    spec = _parse_spec(method, _apply_inference_keys(method, fitted, config))
    _refuse_unused_resnet_keys(requested.architecture.get("backbone", {}), spec.architecture.backbone)
    return spec


def compute_variable_shapes(method: Method, spec: Spec) -> Variables:
    """Returns a `jax.ShapeDtypeStruct` for each variable of the model, without computing anything."""
    return jax.eval_shape(functools.partial(_initialize_module, method, spec), jax.random.key(0))


def initialize_variables(method: Method, spec: Spec, seed: int) -> Variables:
    """Returns random variables on the host. The compiler removes the forward pass, so only the initializers run."""
    options = {"xla_backend_optimization_level": 1}  # The program runs once.
    initialize = jax.jit(functools.partial(_initialize_module, method, spec), compiler_options=options)
    return jax.device_get(initialize(jax.random.key(seed)))


def _initialize_module(method: Method, spec: Spec, key: jax.Array) -> Variables:
    """Returns the variables of every collection. Flax derives any other RNG stream from `key`."""
    variables = flatten_variables(method.build(spec.architecture, Runtime()).init(key, *make_init_inputs()))
    return {name: value for name, value in variables.items() if not isinstance(value, tuple)}  # `sow` makes tuples.


def _parse_spec(method: Method, weights: PretrainedWeights) -> Spec:
    preprocessing = parse_config(weights.preprocessing, Preprocessing, "config.preprocessing")
    fields = weights.architecture
    if preprocessing.resize != "square":  # The padding then varies with the batch, and must not reach the features.
        fields = merge_overrides(fields, {"backbone": {"convolves_padding": False}})
    return Spec(
        detector=method.name,
        architecture=_parse_architecture(method, fields),
        preprocessing=preprocessing,
        classes=weights.classes,
        class_rows=weights.class_rows,
        decoding={**method.decoding, **weights.decoding},
    )


def _parse_architecture(method: Method, fields: Mapping[str, Any]) -> Architecture:
    """Returns the architecture with these `fields`. The method's defaults complete a partial section."""
    merged = _merge_architectures(dataclasses.asdict(method.architecture()), fields)
    merged["backbone"] = parse_backbone_config(merged["backbone"])
    return parse_config(merged, method.architecture, "config.model")


def _merge_architectures(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with `overrides`. A backbone of another `kind` inherits no field from the one in `base`."""
    if overrides.get("backbone", {}).get("kind") not in (None, get_backbone_kind(base.get("backbone", {}))):
        base = {**base, "backbone": {}}
    return merge_overrides(base, overrides)


def _apply_inference_keys(method: Method, weights: PretrainedWeights, config: ConfigDict) -> PretrainedWeights:
    return dataclasses.replace(
        weights,
        preprocessing=merge_overrides(weights.preprocessing, {"size": config.image_size}),
        decoding=merge_overrides(weights.decoding, {key: config.get(key) for key in method.decoding}),
    )


def _require_known_fields(method: Method, stored: PretrainedWeights) -> None:
    """Raises for an unknown field. One may be absent, since a subclass may add fields to existing weights."""
    if stored.config_path and stored.kind == method.name:
        architecture = dataclasses.asdict(_parse_architecture(method, stored.architecture))
        known = flatten_keys({"architecture": architecture, "decoding": method.decoding})
        actual = flatten_keys({"architecture": stored.architecture, "decoding": stored.decoding})
        require_fields(actual, known.keys() & actual.keys(), stored.config_path)


def _refuse_unused_resnet_keys(requested: Mapping[str, Any], backbone: Any) -> None:
    """The base config declares ResNet's keys, so the check for undeclared keys does not find these."""
    resnet_keys = requested.keys() & dataclasses.asdict(Backbone()).keys()
    if unused := sorted(resnet_keys - dataclasses.asdict(backbone).keys()):
        raise UserError(
            f"The backbone {backbone.kind!r} does not read these keys of config.model.backbone: {', '.join(unused)}. "
            f"Replace the section: config.model.backbone = ConfigDict({{'kind': {backbone.kind!r}}})."
        )
