"""Pretrains the primer on synthetic scenes, and writes its parameters.

python -m pix2seq_jax.primer.train [--steps N] [--output FILE]
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy

from common.method import LossTerms
from common.nn.variables import Variables
from common.runtime import choose_runtime
from common.system.logging import logger
from pix2seq_jax.primer.loss import compute_pretraining_losses
from pix2seq_jax.primer.model import TOKENIZER, SceneBatch, apply_model, initialize_parameters
from pix2seq_jax.primer.scenes import generate_scene
from pix2seq_jax.primer.weights import WEIGHTS_PATH
from pix2seq_jax.tokenizer import TOKENS_PER_OBJECT


class _BatchShape(NamedTuple):
    max_objects: int
    batch_size: int


_SPARSE, _MEDIUM, _CROWDED = _BatchShape(8, 16), _BatchShape(20, 9), _BatchShape(44, 4)
_SHAPE_CYCLE = (_SPARSE, _MEDIUM, _CROWDED, _MEDIUM, _CROWDED)
_OBJECT_OFFSET_COUNT = 100  # A batch's position embeddings start at an object index below this.


def pretrain_primer(step_count: int) -> Variables:
    """Returns the contents of primer.safetensors, in float16, after `step_count` steps on one device."""
    runtime = choose_runtime(jax.devices()[:1], "float32", training=True)
    parameters = initialize_parameters(_generate_batch(0, _SPARSE._replace(batch_size=1)), runtime)
    optimizer = _create_optimizer(step_count)

    def compute_loss(parameters: Variables, batch: SceneBatch, first_position: jax.Array) -> tuple[Any, LossTerms]:
        terms = compute_pretraining_losses(apply_model(parameters, batch, first_position, runtime), batch)
        return sum(terms.values()), terms

    @functools.partial(jax.jit, compiler_options=runtime.compiler_options)
    def train_step(parameters: Variables, optimizer_state: Any, batch: SceneBatch, first_position: jax.Array) -> Any:
        gradients, terms = jax.grad(compute_loss, has_aux=True)(parameters, batch, first_position)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, parameters)
        return optax.apply_updates(parameters, updates), optimizer_state, terms

    optimizer_state, recent_terms = optimizer.init(parameters), []
    for step in range(step_count):
        # As a curriculum, the first tenth of the run has only sparse scenes.
        shape = _SPARSE if step < step_count / 10 else _SHAPE_CYCLE[step % len(_SHAPE_CYCLE)]
        batch, first_position = _generate_batch(step, shape), TOKENS_PER_OBJECT * (step % _OBJECT_OFFSET_COUNT)
        parameters, optimizer_state, terms = train_step(parameters, optimizer_state, batch, first_position)
        recent_terms.append(jax.device_get(terms))
        if len(recent_terms) == max(1, step_count // 20):
            means = (f"{name} {np.mean([entry[name] for entry in recent_terms]):.3f}" for name in terms)
            logger.info(f"Step {step + 1}: {', '.join(means)}")
            recent_terms.clear()
    return {name: np.asarray(value, np.float16) for name, value in parameters.items() if name != "probe"}


def _generate_batch(seed: int, shape: _BatchShape) -> SceneBatch:
    rng = np.random.default_rng(seed)
    scenes = [generate_scene(shape.max_objects, TOKENIZER, rng) for _ in range(shape.batch_size)]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *scenes)


def _create_optimizer(step_count: int) -> optax.GradientTransformation:
    """Returns Muon with gradient clipping. Its rate warms up for 2% of the steps, and decays linearly from 40% on."""

    def compute_learning_rate(step: jax.typing.ArrayLike) -> jax.Array:
        return 4e-3 * jnp.interp(step / step_count, jnp.array([0, 0.02, 0.4, 1]), jnp.array([0, 1, 1, 0.01]))

    muon = optax.contrib.muon(
        compute_learning_rate, weight_decay=0.02, muon_weight_dimension_numbers=_get_muon_axes, consistent_rms=0.2
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def _get_muon_axes(parameters: Variables) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
    """Returns each kernel's input and output axes. The other parameters map to None, so Adam updates them."""

    def get_kernel_axes(name: str, rank: int) -> optax.contrib.MuonDimensionNumbers:
        input_rank = 2 if name.endswith("attention/output/kernel") else 1  # Its inputs are (heads, depth).
        return optax.contrib.MuonDimensionNumbers(tuple(range(input_rank)), tuple(range(input_rank, rank)))

    return {
        name: get_kernel_axes(name, value.ndim) if name.endswith("kernel") else None
        for name, value in parameters.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="the number of training steps (default: 8000)")
    parser.add_argument("--output", default=WEIGHTS_PATH, help="the file to write (default: the package's own)")
    arguments = parser.parse_args()
    safetensors.numpy.save_file(pretrain_primer(arguments.steps), arguments.output)


if __name__ == "__main__":
    main()
