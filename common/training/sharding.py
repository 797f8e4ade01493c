"""Places arrays on the devices: batches are sharded by example, and weights are replicated or, with FSDP, sharded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common.runtime import BATCH_AXIS

MIN_SHARDED_SIZE = 2**12


def make_state_shardings(state: Any, mesh: Mesh, fsdp: bool) -> Any:
    """Returns a sharding for each array. With `fsdp`, a large one is split along its longest axis that divides."""

    def choose_sharding(array: Any) -> NamedSharding:
        axes = [axis for axis, length in enumerate(array.shape) if length % mesh.size == 0]
        if not (fsdp and axes and array.size >= MIN_SHARDED_SIZE):
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*[None] * max(axes, key=array.shape.__getitem__), BATCH_AXIS))

    return jax.tree.map(choose_sharding, state)


def get_host_rows(batch_size: int, microbatch_count: int) -> range:
    """Returns this host's rows of a microbatch that is padded to a multiple of the device count."""
    rows_per_device = -(-batch_size // (microbatch_count * jax.device_count()))
    start = rows_per_device * sum(device.process_index < jax.process_index() for device in jax.devices())
    return range(start, start + rows_per_device * jax.local_device_count())


def make_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of arrays shaped (microbatches, rows, ...)."""
    return NamedSharding(mesh, PartitionSpec(None, BATCH_AXIS))


def put_batch(batch: dict[str, Any], mesh: Mesh) -> dict[str, Any]:
    """Returns the global batch, given this host's rows of it."""
    return jax.make_array_from_process_local_data(make_batch_sharding(mesh), batch)


def compute_max_over_hosts(value: int, mesh: Mesh) -> jax.Array | int:
    """Returns the maximum of every host's `value`. Only reading the result waits for the devices."""
    if jax.process_count() == 1:
        return value
    values = np.full(jax.local_device_count(), value, np.int32)
    return jnp.max(jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(BATCH_AXIS)), values))


def gather_to_host(arrays: dict[str, jax.Array], mesh: Mesh) -> dict[str, np.ndarray]:
    """Returns complete copies of `arrays` on every host. A view could change when the next step reuses its buffer."""
    if not all(array.is_fully_addressable or array.is_fully_replicated for array in arrays.values()):
        arrays = jax.jit(dict, out_shardings=NamedSharding(mesh, PartitionSpec()))(arrays)
    return {name: np.array(array) for name, array in arrays.items()}
