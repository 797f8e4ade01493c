"""Runs, on CPU devices, the runtime that `choose_runtime` gives a real accelerator.

JAX's own cuDNN wrapper, shape checks and partitioner still run. Only the two kernels are replaced, by lowerings
that compute real attention, so that masks and lengths are checked by value.

As a script, it runs a command line: simulation.py HARDWARE DETECTOR [FLAG ...]
"""

import contextlib
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from common import runtime
from common.cli import main
from common.runtime import _identify_device

HARDWARE = {
    "ampere": {
        "platform": "gpu",
        "compute_capability": "8.0",
        "client": types.SimpleNamespace(platform_version="cuda"),
    },
    "t4": {"platform": "gpu", "compute_capability": "7.5", "client": types.SimpleNamespace(platform_version="cuda")},
    "tpu": {"platform": "tpu", "client": types.SimpleNamespace(platform_version="PJRT C API")},
}
kernel_shapes = []  # The query and key shapes of each kernel that was lowered.


def choose_runtime(hardware, cpu_devices, *arguments, **options):
    """Returns the runtime that `hardware` would get, on a mesh of `cpu_devices`."""
    with simulate(hardware):
        return runtime.choose_runtime(cpu_devices, *arguments, **options)


@contextlib.contextmanager
def simulate(hardware):
    """Makes training and inference choose the runtime of `hardware` within this block."""
    identity = _identify_device(types.SimpleNamespace(**HARDWARE[hardware]))
    with (
        mock.patch.object(runtime, "_identify_device", return_value=identity),
        mock.patch.object(cudnn, "check_cudnn_version", return_value=91000),
    ):
        yield


def compute_attention(query, key, value, query_lengths, key_lengths, scale, mask_type):
    kernel_shapes.append((query.shape, key.shape))
    rows, columns = jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1])
    mask = columns <= rows if "CAUSAL" in mask_type.name else jnp.ones((len(rows), len(columns)), bool)
    if "PADDING" in mask_type.name:
        assert len(query) == len(key) == len(query_lengths) == len(key_lengths), "each device needs its own lengths"
        mask = mask & (rows < query_lengths[:, None, None, None]) & (columns < key_lengths[:, None, None, None])
    logits = scale * jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=jnp.float32)
    weights = jnp.where(mask, jax.nn.softmax(jnp.where(mask, logits, -1e30)), 0)
    return jnp.einsum("bnts,bsnh->btnh", weights, value.astype(jnp.float32)).astype(query.dtype)


def run_forward_kernel(query, key, value, bias, query_lengths, key_lengths, *unused, scale, mask_type, **options):
    output = compute_attention(query, key, value, query_lengths, key_lengths, scale, mask_type)
    statistics = jnp.zeros((len(query), query.shape[2], query.shape[1]), jnp.float32)  # Backward recomputes them.
    return [output, statistics] if options["is_training"] else [output]


def run_backward_kernel(query, key, value, bias, query_lengths, key_lengths, *operands, scale, mask_type, **options):
    cotangent = operands[6]

    def compute_output(*arrays):
        return compute_attention(*arrays, query_lengths, key_lengths, scale, mask_type)

    return jax.vjp(compute_output, query, key, value)[1](cotangent)


mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(run_forward_kernel), platform="cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(run_backward_kernel), platform="cpu")

if __name__ == "__main__":
    with simulate(sys.argv[1]):
        raise SystemExit(main.main(sys.argv[2], sys.argv[3:]))
