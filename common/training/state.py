"""The arrays that training holds on the devices."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from common.method import Method, Task
from common.model_factory import compute_variable_shapes
from common.nn.backbones.registry import is_frozen_parameter
from common.nn.variables import Variables
from common.training.optimizer import get_rate_factor, make_optimizer
from common.training.sharding import make_state_shardings


class TrainState(NamedTuple):
    """Everything that a step changes, and the frozen weights. The field names are keys in checkpoints."""

    params: Variables  # The trainable parameters.
    fixed: Variables  # Frozen parameters and other collections, which get no gradient, decay or averaging.
    average: Variables  # The exponential moving average of `params`. Empty if `ema` is 0.
    optimizer: optax.OptState
    skipped: Any  # The number of consecutive steps whose loss or gradient was not finite.

    def get_model_variables(self) -> Variables:
        """Returns the variables to evaluate and save."""
        return self.fixed | (self.average or self.params)


def make_abstract_state(method: Method, task: Task, mesh: Mesh) -> TrainState:
    """Returns the shape, dtype and sharding of each array of the state, without allocating it."""
    shapes = jax.eval_shape(functools.partial(_make_state, method, task), compute_variable_shapes(method, task.spec))
    shardings = make_state_shardings(shapes, mesh, task.settings.fsdp)
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes, shardings
    )


def initialize_state(method: Method, task: Task, mesh: Mesh, variables: Variables) -> TrainState:
    """Returns the state before the first step, on the devices of `mesh`. Every host passes the same `variables`."""
    make_state = functools.partial(_make_state, method, task)
    shardings = make_state_shardings(jax.eval_shape(make_state, variables), mesh, task.settings.fsdp)
    options = {"xla_backend_optimization_level": 0}  # It runs once.
    return jax.jit(make_state, out_shardings=shardings, compiler_options=options)(variables)


def _make_state(method: Method, task: Task, variables: Variables) -> TrainState:
    params = {name: value for name, value in variables.items() if _is_trainable(task, name)}
    return TrainState(
        params=params,
        fixed={name: value for name, value in variables.items() if name not in params},
        average=params if task.settings.ema else {},
        optimizer=make_optimizer(method, task, jnp.zeros(())).init(params),
        skipped=jnp.zeros((), jnp.int32),
    )


def _is_trainable(task: Task, name: str) -> bool:
    is_frozen = is_frozen_parameter(task.spec.architecture, name) or not get_rate_factor(task.settings.optimizer, name)
    return name.startswith("params/") and not is_frozen
