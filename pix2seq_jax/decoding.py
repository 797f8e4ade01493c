"""Autoregressive decoding in a compiled loop. Each position is constrained to the tokens that are valid there."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from common.method import BatchDetections, PyTree
from common.nn.detr_encoder import EncoderOutput
from common.ops.decoding_dtype import choose_decoding_runtime
from common.runtime import Runtime
from common.spec import Spec
from pix2seq_jax.architecture import Pix2SeqArchitecture
from pix2seq_jax.decoder import Decoder, KVCache
from pix2seq_jax.model import Pix2Seq
from pix2seq_jax.sampling import sample_token
from pix2seq_jax.tokenizer import CLASS_SLOT, EOS, FIRST_CLASS, NOISE, START, TOKENS_PER_OBJECT

DEFAULTS = {"top_p": 0.4, "temperature": 1.0, "eos_offset": 0.0}

# Every step reads the entire KV cache, so decoding starts with a short cache and extends it in stages. Each stage
# compiles a loop of its own.
_TOKENS_PER_STAGE = 128
_MAX_STAGE_COUNT = 4


class DecodingState(NamedTuple):
    """The state of the decoding loop. From a sequence's EOS onward, its tokens are EOS and its scores are -1."""

    position: Int[Array, ""]  # The number of steps taken.
    tokens: Int[Array, "batch 1+length"]  # Begins with START.
    scores: Float[Array, "batch objects"]
    labels: Int[Array, "batch objects"]  # Indices into `Spec.classes`.
    is_finished: Bool[Array, " batch"]
    kv_caches: list[KVCache]  # One for each layer.


class _StepOutput(NamedTuple):
    """The result of one step. `score` and `label` are 0 unless the step is at an object's class token."""

    token: Int[Array, " batch"]
    score: Float[Array, " batch"]
    label: Int[Array, " batch"]


_Sampler = Callable[[Float[Array, "batch width"], Int[Array, ""]], _StepOutput]
"""Maps the decoder's hidden state and the position in the sequence to the step's output."""


def predict(
    spec: Spec,
    module: Pix2Seq,
    variables: PyTree,
    images: Float[Array, "batch height width 3"],
    sizes: Int[Array, "batch 2"],
    key: Array,
    attention: bool = False,
) -> BatchDetections:
    """Returns the detections in a batch of normalized images.

    `sizes` holds each image's height and width before padding, and is 0 for a padding example. `key` seeds the
    sampling. With `attention`, the result includes each token's cross-attention weights.
    """
    architecture = spec.architecture
    memory: Any = module.apply(variables, images, sizes, method="encode")
    decoder = make_step_decoder(architecture, module.runtime)
    decoder_variables = {"params": variables["params"]["decoder"]}
    state = generate_tokens(spec, decoder, decoder_variables, memory, sizes[:, 0] == 0, key)

    object_shape = (images.shape[0], architecture.max_objects, TOKENS_PER_OBJECT)
    corners = architecture.tokenizer.decode(state.tokens[:, 1:].reshape(object_shape))
    detections = BatchDetections(_sort_corners(corners), state.scores, state.labels)
    if not attention:
        return detections
    attention_weights = _compute_cross_attention(decoder, decoder_variables, state.tokens[:, :-1], memory)
    return detections._replace(
        attention=attention_weights.reshape(*object_shape, -1), grid=memory.grid, stride=architecture.stride
    )


def make_step_decoder(architecture: Pix2SeqArchitecture, runtime: Runtime) -> Decoder:
    """Returns the decoder module to pass to `generate_tokens`."""
    return Decoder(architecture, choose_decoding_runtime(runtime))


def generate_tokens(
    spec: Spec,
    decoder: Decoder,
    variables: PyTree,
    memory: EncoderOutput,
    is_finished: Bool[Array, " batch"],
    key: Array,
) -> DecodingState:
    """Decodes until every sequence is finished or has the maximum length, and returns the final state.

    `variables` are the decoder's. Padding examples start with `is_finished=True`, so they do not extend the loop.
    """
    architecture = spec.architecture
    apply_decoder: Callable[..., Any] = functools.partial(decoder.apply, variables)
    cross_attention_caches = apply_decoder(memory, method="precompute_cross_attention")
    sample_coordinate, sample_class = _make_samplers(spec, apply_decoder, key)

    def decode_step(state: DecodingState) -> DecodingState:
        position = state.position
        hidden, kv_caches = apply_decoder(
            state.tokens[:, position], position, state.kv_caches, cross_attention_caches, method="decode_step"
        )
        object_index, slot = jnp.divmod(position, TOKENS_PER_OBJECT)
        token, score, label = jax.lax.cond(slot == CLASS_SLOT, sample_class, sample_coordinate, hidden, position)
        is_finished = state.is_finished | (token == EOS)
        return DecodingState(
            position=position + 1,
            tokens=state.tokens.at[:, position + 1].set(jnp.where(is_finished, EOS, token)),
            scores=state.scores.at[:, object_index].set(jnp.where(is_finished, -1, score)),
            labels=state.labels.at[:, object_index].set(label),
            is_finished=is_finished,
            kv_caches=kv_caches,
        )

    def decode_stage(state: DecodingState, start: int, stop: int) -> DecodingState:
        state = state._replace(kv_caches=[cache.resize(stop) for cache in state.kv_caches])
        if architecture.ending == "noise":  # With a fixed trip count, an accelerator does not wait for the host.
            return jax.lax.fori_loop(start, stop, lambda _, state: decode_step(state), state)
        return jax.lax.while_loop(lambda state: (state.position < stop) & ~state.is_finished.all(), decode_step, state)

    state = _create_initial_state(architecture, is_finished, decoder.runtime.dtype)
    for start, stop in itertools.pairwise(_compute_stage_boundaries(architecture.sequence_length)):
        state = decode_stage(state, start, stop)
    return state


def _make_samplers(spec: Spec, apply_decoder: Callable[..., Any], key: Array) -> tuple[_Sampler, _Sampler]:
    """Returns the sampler for an object's four coordinate tokens, and the sampler for its class token."""
    tokenizer, ending = spec.architecture.tokenizer, spec.architecture.ending
    options = {**DEFAULTS, **spec.decoding}
    has_eos, has_noise = ending != "noise", ending != "eos"
    class_tokens = FIRST_CLASS + np.array(spec.class_rows)
    bin_tokens = tokenizer.first_coordinate + np.arange(tokenizer.bins)
    class_candidates = np.append(class_tokens, NOISE) if has_noise else class_tokens
    coordinate_candidates = np.append(bin_tokens, EOS) if has_eos else bin_tokens
    coordinate_projection = apply_decoder(coordinate_candidates, method="get_output_projection")
    vocabulary_projection = apply_decoder(method="get_output_projection")

    def sample_index(logits: Array, position: Array) -> Array:
        return sample_token(logits, jax.random.fold_in(key, position), options["top_p"], options["temperature"])

    def sample_coordinate(hidden: Array, position: Array) -> _StepOutput:
        logits = apply_decoder(hidden, coordinate_projection, method="compute_logits")
        if has_eos:  # EOS, the last candidate, is valid only in place of an object's first token.
            eos_bias = jnp.where(position % TOKENS_PER_OBJECT == 0, -options["eos_offset"], -jnp.inf)
            logits = logits.at[:, -1].add(eos_bias)
        token = jnp.asarray(coordinate_candidates)[sample_index(logits, position)]
        return _StepOutput(token, jnp.zeros(hidden.shape[0]), jnp.zeros(hidden.shape[0], jnp.int32))

    def sample_class(hidden: Array, position: Array) -> _StepOutput:
        # The sampled token, which may be NOISE, is only the next input. The detection's label is the most probable
        # class, and its score is that class's probability in a softmax over the entire vocabulary.
        logits = apply_decoder(hidden, vocabulary_projection, method="compute_logits")
        class_probabilities = jax.nn.softmax(logits)[:, class_tokens]
        token = jnp.asarray(class_candidates)[sample_index(logits[:, class_candidates], position)]
        return _StepOutput(token, class_probabilities.max(-1), class_probabilities.argmax(-1))

    return sample_coordinate, sample_class


def _create_initial_state(architecture: Pix2SeqArchitecture, is_finished: Array, cache_dtype: Any) -> DecodingState:
    batch_size, transformer = is_finished.shape[0], architecture.decoder
    empty = jnp.zeros((batch_size * transformer.heads, 0, transformer.width // transformer.heads), cache_dtype)
    return DecodingState(
        position=jnp.array(0),
        tokens=jnp.full((batch_size, 1 + architecture.sequence_length), EOS).at[:, 0].set(START),
        scores=jnp.full((batch_size, architecture.max_objects), -1, jnp.float32),
        labels=jnp.zeros((batch_size, architecture.max_objects), jnp.int32),
        is_finished=is_finished,
        kv_caches=[KVCache(empty, empty)] * transformer.layers,
    )


def _compute_stage_boundaries(length: int) -> list[int]:
    """Returns the positions, from 0 to `length`, that divide a sequence into stages of equal length."""
    stage_count = min(_MAX_STAGE_COUNT, math.ceil(length / _TOKENS_PER_STAGE))
    return [length * stage // stage_count for stage in range(stage_count + 1)]


def _sort_corners(corners: Float[Array, "*boxes 4"]) -> Float[Array, "*boxes 4"]:
    """Returns the boxes with x0 <= x1 and y0 <= y1, which generated coordinates do not guarantee."""
    first, second = corners[..., :2], corners[..., 2:]
    return jnp.concatenate([jnp.minimum(first, second), jnp.maximum(first, second)], -1)


def _compute_cross_attention(
    decoder: Decoder, variables: PyTree, inputs: Int[Array, "batch length"], memory: EncoderOutput
) -> Float[Array, "batch length locations"]:
    """Returns the cross-attention weights of a teacher-forced pass over `inputs`, averaged over the layers."""
    _, collections = decoder.apply(variables, inputs[:, None], memory, mutable=["attention"])
    return jnp.stack([layer["cross_attention"]["weights"][0] for layer in collections["attention"].values()]).mean(0)
