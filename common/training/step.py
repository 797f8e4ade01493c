"""One training step, as a pure function of the global batch. Sharding supplies every sum across devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from common.images.preprocessing import normalize_images
from common.method import METRIC_PREFIX, LossTerms, Method, Task
from common.nn.variables import Variables, flatten_variables, unflatten_variables
from common.ops.loops import scan
from common.ops.matmul import use_full_precision
from common.runtime import Runtime
from common.training.optimizer import make_optimizer
from common.training.state import TrainState


def compute_loss(
    method: Method,
    task: Task,
    runtime: Runtime,
    params: Variables,
    fixed: Variables,
    microbatch: dict[str, Any],
    normalizers: LossTerms,
    key: Array,
) -> tuple[Float[Array, ""], tuple[LossTerms, Variables]]:
    """Returns a microbatch's part of the step's loss, its terms, and `fixed` with updated collections."""
    module, sizes, targets = method.build(task.spec.architecture, runtime), microbatch["sizes"], microbatch["targets"]
    images = runtime.shard_batch(normalize_images(task.spec.preprocessing, microbatch["pixels"], sizes))
    variables = unflatten_variables(params | fixed)
    rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)}  # Flax derives any other stream from "params".
    mutable = sorted(variables.keys() - {"params"})
    outputs, updated = module.apply(variables, images, sizes, targets, rngs=rngs, mutable=mutable)
    terms = method.loss(task, outputs, targets, normalizers, runtime.mesh)
    return _sum_loss_terms(terms), (terms, fixed | flatten_variables(updated))


def _sum_loss_terms(terms: LossTerms) -> Float[Array, ""]:
    return jnp.stack([term for name, term in terms.items() if not name.startswith(METRIC_PREFIX)]).sum()


def compute_gradients(
    method: Method, task: Task, runtime: Runtime, params: Variables, fixed: Variables, batch: dict[str, Any], key: Array
) -> tuple[Variables, LossTerms, Variables]:
    """Returns the gradients, the loss terms and the updated `fixed`, for a batch shaped (microbatches, rows, ...)."""
    all_targets = jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(-1, *array.shape[2:]), batch["targets"])
    normalizers = method.normalisers(task, all_targets)
    differentiate = jax.grad(functools.partial(compute_loss, method, task, runtime), has_aux=True)

    def accumulate_gradients(carry: tuple[Variables, Variables], inputs: Any) -> tuple[Any, LossTerms]:
        (total, fixed), (microbatch, key) = carry, inputs
        gradients, (terms, fixed) = differentiate(params, fixed, microbatch, normalizers, key)
        return (optax.tree.add(total, gradients), fixed), terms

    inputs = batch, jax.random.split(key, len(batch["sizes"]))
    (gradients, fixed), terms = scan(accumulate_gradients, (optax.tree.zeros_like(params), fixed), inputs, runtime)
    return gradients, jax.tree.map(jnp.sum, terms), fixed


def train_step(
    method: Method,
    task: Task,
    runtime: Runtime,
    state: TrainState,
    batch: dict[str, Any],
    seed: Int[Array, ""],
    step: Int[Array, ""],
    learning_rate: Float[Array, ""],
) -> tuple[TrainState, dict[str, Array]]:
    """Returns the next state and the metrics of `step`, which counts from 1.

    A step whose loss or gradient is not finite changes nothing but `state.skipped`.
    """
    key = jax.random.fold_in(jax.random.key(seed), step)
    with use_full_precision(runtime):
        gradients, terms, fixed = compute_gradients(method, task, runtime, state.params, state.fixed, batch, key)
    updates, optimizer = make_optimizer(method, task, learning_rate).update(gradients, state.optimizer, state.params)
    params: Any = optax.apply_updates(state.params, updates)
    decay = jnp.minimum(task.settings.ema, step / (9 + step))  # Lower at first, so that a short run forgets its start.
    average: Any = optax.incremental_update(params, state.average, 1 - decay) if state.average else {}

    loss, gradient_norm = _sum_loss_terms(terms), optax.tree.norm(gradients)
    is_finite = jnp.isfinite(loss) & jnp.isfinite(gradient_norm)
    updated = TrainState(params, fixed, average, optimizer, skipped=0)
    state = optax.tree.where(is_finite, updated, state._replace(skipped=state.skipped + 1))
    metrics = {name if name.startswith(METRIC_PREFIX) else f"loss_{name}": term for name, term in terms.items()}
    return state, {"loss": loss, **metrics, "gradient_norm": gradient_norm, "skipped": state.skipped}


def compile_step(method: Method, task: Task, runtime: Runtime, state: TrainState) -> jax.stages.Wrapped:
    """Returns the jitted `train_step`, which donates its state and keeps the shardings of the given `state`."""
    shardings = jax.tree.map(lambda array: array.sharding, state)
    return jax.jit(
        functools.partial(train_step, method, task, runtime),
        out_shardings=(shardings, shardings.skipped),
        donate_argnums=0,
        compiler_options=runtime.compiler_options,
    )
