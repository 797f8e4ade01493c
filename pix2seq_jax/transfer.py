"""Adapts Pix2Seq to a dataset: sizes its vocabulary and sequences, and initializes it from pretrained weights."""

import dataclasses
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Int

from common.config.overrides import merge_overrides
from common.errors import UserError
from common.nn.variables import Variables
from common.spec import Spec
from common.weights.pretrained import PretrainedWeights
from common.weights.transfer import find_shared_class_rows, load_matching_parameters
from pix2seq_jax.architecture import Pix2SeqArchitecture
from pix2seq_jax.model import Pix2Seq
from pix2seq_jax.primer import weights as primer
from pix2seq_jax.tokenizer import FIRST_CLASS, TOKENS_PER_OBJECT, Tokenizer

_ENCODER_PATHS = {"resnet": "encoder/backbone/", "vit": "encoder/", "detr": "encoder/"}
"""The module that each `PretrainedWeights.kind` initializes. Pix2Seq's own weights initialize all modules."""

_MEAN_CLASS = -1
"""In a token mapping, marks a token that starts as the mean of the pretrained class tokens."""


def fit_capacity(
    requested: PretrainedWeights, max_object_count: int, pretrained: PretrainedWeights | None
) -> PretrainedWeights:
    """Returns `requested` with the encoder of `pretrained`, and with capacity for the dataset's classes and objects.

    Args:
        requested: The model that the config describes, with the dataset's classes and no variables.
        max_object_count: The largest number of objects in an image of the dataset.
        pretrained: The weights that training starts from, if any.
    """
    if pretrained and pretrained.kind == "detr" and requested.architecture.get("primed", True):
        requested = _configure_primer(requested, max_object_count)
    fields = requested.architecture
    if pretrained and pretrained.kind in _ENCODER_PATHS:
        fields = {"encoder_kind": pretrained.kind} | fields
        if fields["encoder_kind"] != pretrained.kind:
            raise UserError(
                f"config.model.encoder_kind is {fields['encoder_kind']!r}, but the weights have a {pretrained.kind!r} "
                "encoder. Leave encoder_kind unset, or pass other --weights."
            )
    supports_primer = pretrained and (pretrained.kind == "detr" or pretrained.architecture.get("primed"))
    if fields.get("primed") and not supports_primer:
        raise UserError(
            "config.model.primed is True, which requires DETR's encoder. "
            "Pass DETR's weights or a primed model as --weights, or leave primed unset."
        )

    tokenizer = fields.get("tokenizer", {})
    has_eos = fields.get("ending", Pix2SeqArchitecture.ending) != "noise"  # EOS takes the position of one object.
    max_objects = max(fields.get("max_objects", 1), max_object_count + has_eos)
    capacity = {
        "tokenizer": tokenizer | {"class_slots": max(tokenizer.get("class_slots", 1), len(requested.classes))},
        "max_objects": max_objects,
        "positions": max(fields.get("positions", Pix2SeqArchitecture.positions), TOKENS_PER_OBJECT * max_objects),
    }
    return dataclasses.replace(requested, architecture=fields | capacity)


def _configure_primer(requested: PretrainedWeights, max_object_count: int) -> PretrainedWeights:
    """Returns `requested` with the primer's decoder, and with its defaults for the fields that are not set."""
    # The primer also generates low-confidence objects, so its sequences are longer than the ground truth's.
    defaults = primer.ARCHITECTURE_DEFAULTS | {"max_objects": 2 * max_object_count + 8}
    decoder = dataclasses.asdict(primer.DECODER_CONFIG)
    return dataclasses.replace(
        requested,
        architecture=merge_overrides(defaults, requested.architecture) | {"decoder": decoder},
        # The bridge's position encoding is relative to the image, so the boxes must be too.
        preprocessing=requested.preprocessing | {"boxes_relative_to": "picture"},
        decoding=primer.DECODING_DEFAULTS,
    )


def get_default_rates(spec: Spec) -> dict[str, Any]:
    """Returns the config values of the learning rate and its per-module factors for fine-tuning."""
    if not spec.architecture.primed:
        has_backbone = spec.architecture.encoder_kind != "vit"
        return {"learning_rate": 1e-4, "optimizer.factors": (("backbone", 0.2),) if has_backbone else ()}
    # The primer is frozen. Training it lowers AP, whether on the ground truth or on the model's dense predictions.
    factors = (("backbone", 0.2), ("bridge/projection", 3.0), ("bridge|decoder", 0.0))
    return {"learning_rate": 5e-4, "optimizer.factors": factors}


def transfer_weights(spec: Spec, initial_variables: Variables, pretrained: PretrainedWeights) -> Variables:
    """Returns `initial_variables` with the values of `pretrained` in the modules that it has, adapted to `spec`."""
    if pretrained.kind == "detr" and spec.architecture.primed:
        initial_variables = initial_variables | primer.load_variables(spec.architecture)
    if pretrained.kind in _ENCODER_PATHS:
        variables = pretrained.variables
    elif spec.architecture.primed:
        variables = primer.adapt_variables(spec, pretrained)
    else:
        variables = _resize_embeddings(spec, pretrained)
    prefix = _ENCODER_PATHS.get(pretrained.kind, "")
    return load_matching_parameters(initial_variables, variables, [prefix], Pix2Seq(spec.architecture))


def _resize_embeddings(spec: Spec, pretrained: PretrainedWeights) -> Variables:
    """Returns a pretrained Pix2Seq's variables, with tables for the vocabulary and the sequence length of `spec`."""
    variables = dict(pretrained.variables)
    source_tokens = _map_tokens(spec, pretrained)
    for name in ("params/decoder/embedding", "params/decoder/output_bias"):
        class_mean = variables[name][FIRST_CLASS + np.array(pretrained.class_rows)].mean(0, keepdims=True)
        variables[name] = np.concatenate([variables[name], class_mean])[source_tokens]  # _MEAN_CLASS is the last row.
    trained_length = TOKENS_PER_OBJECT * pretrained.architecture["max_objects"]
    source_positions = _map_positions(spec.architecture.positions, trained_length)
    variables["params/decoder/positions"] = variables["params/decoder/positions"][source_positions]
    return variables


def _map_tokens(spec: Spec, pretrained: PretrainedWeights) -> Int[np.ndarray, " vocabulary"]:
    """Returns, for each token of `spec`, the pretrained token that initializes it, or `_MEAN_CLASS` for a new class."""
    old, new = msgspec.convert(pretrained.architecture["tokenizer"], Tokenizer), spec.architecture.tokenizer
    source_tokens = np.full(new.size, _MEAN_CLASS)
    source_tokens[:FIRST_CLASS] = np.arange(FIRST_CLASS)

    # Rows without a class copy pretrained rows without a class, and so keep their low probability.
    if unassigned_rows := sorted(set(range(old.class_slots)) - set(pretrained.class_rows)):
        source_tokens[FIRST_CLASS : new.first_coordinate] = FIRST_CLASS + np.resize(unassigned_rows, new.class_slots)
    source_tokens[FIRST_CLASS + np.array(spec.class_rows)] = _MEAN_CLASS
    new_rows, old_rows = find_shared_class_rows(spec, pretrained)
    source_tokens[FIRST_CLASS + new_rows] = FIRST_CLASS + old_rows

    nearest_bins = np.rint(np.linspace(0, old.bins - 1, new.bins))
    unused_offsets = (old.bins + np.arange(new.unused)).clip(max=old.bins + old.unused - 1)
    source_tokens[new.first_coordinate :] = old.first_coordinate + np.append(nearest_bins, unused_offsets)
    return source_tokens


def _map_positions(position_count: int, trained_length: int) -> Int[np.ndarray, " positions"]:
    """Returns the pretrained position that initializes each position.

    Positions beyond `trained_length` repeat those of the last trained object, which preserves each token's slot.
    """
    positions = np.arange(position_count)
    last_object_positions = trained_length - TOKENS_PER_OBJECT + positions % TOKENS_PER_OBJECT
    return np.where(positions < trained_length, positions, last_object_positions)
