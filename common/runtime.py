"""How a model runs: its dtype, device mesh and choice of kernels. None of this is stored with the weights."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common.system.compilation_cache import enable_compilation_cache

BATCH_AXIS = "batch"
"""The name of the mesh's only axis."""

# `jax.pure_callback`, and so DETR's matcher, needs the CPU backend, which JAX_PLATFORMS=cuda or =tpu leaves out. Listed
# last, it is not the default. This runs on import, since JAX reads the list once, on first use of any device.
if (_platforms := jax.config.values["jax_platforms"]) and "cpu" not in _platforms.split(","):
    jax.config.update("jax_platforms", f"{_platforms},cpu")


@dataclasses.dataclass(frozen=True)
class Runtime:
    """Run-time options of a module. The defaults are float32 inference on one device, with the reference kernels."""

    training: bool = False  # Dropout is on, and batch norm uses the batch's statistics.
    dtype: Any = jnp.float32  # Of matrix products. Norms, position encodings, boxes and losses stay float32.
    cudnn: bool = False  # `common.ops` may use cuDNN's fused attention.
    cpu: bool = False  # `common.ops` uses the implementations that are fastest on a CPU.
    remat: bool = False  # The backward pass recomputes each layer's activations.
    mesh: Mesh | None = None

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The `compiler_options` argument of `jax.jit`."""
        if not self.cpu:
            return {}
        options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
        if self.training:  # YNNPACK's convolutions are slower than XLA's own in the backward pass.
            fusion_types = "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
            options["xla_cpu_experimental_ynn_fusion_type"] = fusion_types
        if self.training and not self.remat:  # With remat and FSDP, it takes three times the memory of the default.
            options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        return options

    def shard_batch(self, x: jax.Array) -> jax.Array:
        """Returns `x`, sharded along its first axis. Without this, FSDP gathers the batch instead of the weights."""
        if self.mesh is None or self.mesh.size == 1:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS)))

    def map_shards(
        self, function: Callable[..., jax.Array], in_axes: int | tuple[int, ...] = 0, out_axis: int = 0
    ) -> Callable[..., jax.Array]:
        """Returns `function` applied to each device's shard of the batch.

        As in `jax.vmap`, `in_axes` is the batch axis of all arguments or of each, and `out_axis` that of the result.
        """
        if self.mesh is None or self.mesh.size == 1:
            return function
        in_specs, out_specs = jax.tree.map(lambda axis: PartitionSpec(*[None] * axis, BATCH_AXIS), (in_axes, out_axis))
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def wrap_remat(self, module_class: type[nn.Module]) -> Any:
        """Returns `module_class`, wrapped in `nn.remat` if `remat` is set."""
        return nn.remat(module_class) if self.remat else module_class


def choose_runtime(
    devices: Sequence[jax.Device], dtype: str = "auto", *, training: bool = False, remat: bool = False
) -> Runtime:
    """Returns the fastest runtime for `devices`, and enables the compilation cache.

    `dtype` is "float32", "bfloat16" or "auto", which is bfloat16 on a TPU and on an NVIDIA GPU from Ampere on.
    """
    enable_compilation_cache()
    platform, is_ampere = _identify_device(devices[0])
    is_bfloat16 = dtype == "bfloat16" or (dtype == "auto" and (is_ampere or platform == "tpu"))
    return Runtime(
        training=training,
        dtype=jnp.bfloat16 if is_bfloat16 else jnp.float32,
        cudnn=is_bfloat16 and is_ampere,
        cpu=platform == "cpu",
        remat=remat,
        mesh=Mesh(np.array(sorted(devices, key=lambda device: device.process_index)), (BATCH_AXIS,)),
    )


def _identify_device(device: jax.Device) -> tuple[str, bool]:
    """Returns the platform of `device`, and whether it is an NVIDIA GPU of the Ampere generation or a later one."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    return device.platform, is_cuda and float(device.compute_capability) >= 8


def describe_devices(runtime: Runtime) -> str:
    """Returns a message that names the devices and the dtype, and warns of a GPU that JAX does not use."""
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"
    message = f"Devices: {devices}, computing in {jnp.dtype(runtime.dtype).name}."
    if runtime.cpu and Path("/dev/nvidiactl").exists():
        message += "\nThis machine has a GPU that JAX does not use. Install the `cuda` extra, and unset JAX_PLATFORMS."
    return message
