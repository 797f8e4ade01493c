"""Dense, dropout and feed-forward layers that follow a `Runtime`."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from common.ops.dropout import apply_dropout
from common.ops.matmul import get_output_dtype, project
from common.runtime import Runtime

_XAVIER_UNIFORM = nn.initializers.xavier_uniform()


def make_uniform_initializer(limit: float) -> Any:
    """Returns an initializer that samples uniformly from -`limit` to `limit`."""
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -limit, limit)


def make_dense(
    features: int | tuple[int, ...],
    runtime: Runtime,
    kernel_init: Initializer = _XAVIER_UNIFORM,
    bias_init: Initializer = nn.initializers.zeros,
    *,
    axis_count: int = 1,
    name: str | None = None,
) -> nn.DenseGeneral:
    """Returns a dense layer from the last `axis_count` axes to the shape `features`, in the runtime's dtype."""
    return nn.DenseGeneral(
        features,
        axis=tuple(range(-axis_count, 0)),
        dtype=runtime.dtype,
        kernel_init=kernel_init,
        bias_init=bias_init,
        dot_general=lambda x, kernel, *_, **__: project(x, kernel, runtime, axis_count=axis_count),
        # `project` casts its own operands, and its result may be wider than they are.
        promote_dtype=lambda x, kernel, bias, **_: [x, kernel, bias.astype(get_output_dtype(runtime))],  # type: ignore[arg-type]
        name=name,
    )


def apply_torch_dense(
    x: Float[Array, "*batch inputs"], features: int, runtime: Runtime, name: str
) -> Float[Array, "*batch features"]:
    """Returns the output of a new dense submodule `name`, which is initialized as `torch.nn.Linear` is."""
    initializer = make_uniform_initializer(x.shape[-1] ** -0.5)
    return make_dense(features, runtime, initializer, initializer, name=name)(x)


class Dropout(nn.Module):
    """`nn.Dropout` with the cheaper mask of `common.ops.dropout`. It is active if `runtime.training` is set.

    Flax derives its keys from the module's path, so renaming one changes the masks of a resumed run.
    """

    rate: float
    runtime: Runtime

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return apply_dropout(x, self.make_key(), self.rate)

    def make_key(self) -> Array | None:
        """Returns the next key of the "dropout" stream, or None if dropout is inactive."""
        return self.make_rng("dropout") if self.rate and self.runtime.training else None


class DropPath(Dropout):
    """Stochastic depth (arXiv 1603.09382): drops a residual branch for entire examples."""

    def __call__(self, x: Float[Array, "batch ..."]) -> Float[Array, "batch ..."]:
        return apply_dropout(x, self.make_key(), self.rate, x.shape[:1] + (1,) * (x.ndim - 1))


class FeedForward(nn.Module):
    """A transformer's position-wise network: two dense layers, with dropout after the activation."""

    hidden_width: int
    activation: Callable[[Any], Array]
    dropout: float
    runtime: Runtime
    has_torch_biases: bool = False  # The biases are initialized as in PyTorch, instead of to zero.

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        def apply_dense(x: Array, features: int, name: str) -> Array:
            bias_init = (
                make_uniform_initializer(x.shape[-1] ** -0.5) if self.has_torch_biases else nn.initializers.zeros
            )
            return make_dense(features, self.runtime, bias_init=bias_init, name=name)(x)

        hidden = Dropout(self.dropout, self.runtime)(self.activation(apply_dense(x, self.hidden_width, "up")))
        return apply_dense(hidden, x.shape[-1], "down")
