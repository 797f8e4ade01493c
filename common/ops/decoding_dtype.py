"""The dtype in which each platform decodes one token at a time."""

import dataclasses

import jax.numpy as jnp

from common.runtime import Runtime


def choose_decoding_runtime(runtime: Runtime) -> Runtime:
    """Returns `runtime` for single-token decoding steps, which a CPU computes faster in float32 than in bfloat16."""
    return dataclasses.replace(runtime, dtype=jnp.float32) if runtime.cpu else runtime
