"""A loop over the first axis of arrays, for gradient accumulation."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from common.runtime import Runtime


def scan[Carry](
    body: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, inputs: Any, runtime: Runtime
) -> tuple[Carry, Any]:
    """Returns `jax.lax.scan(body, carry, inputs)`.

    A CPU unrolls it, since a convolution's gradient takes 25 times as long there inside a compiled loop.
    """
    length = len(jax.tree.leaves(inputs)[0])
    if length > 1 and not runtime.cpu:
        return jax.lax.scan(body, carry, inputs)
    outputs = []
    for index in range(length):
        if index:  # Iterations must not run concurrently, each with its own memory.
            carry, inputs = jax.lax.optimization_barrier((carry, inputs))
        carry, output = body(carry, jax.tree.map(operator.itemgetter(index), inputs))
        outputs.append(output)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *outputs)
