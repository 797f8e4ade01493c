"""Runs a detector on one padded batch, as a jitted function on this host's devices."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int, UInt8

from common.images.preprocessing import normalize_images
from common.method import BatchDetections, Method
from common.nn.backbones.registry import get_inference_architecture, prepare_inference_variables
from common.nn.variables import Variables, make_init_inputs, unflatten_variables
from common.ops.convolution import get_kernel_dtype
from common.ops.matmul import use_full_precision
from common.ops.memory import get_free_memory, measure_program_memory
from common.runtime import BATCH_AXIS, Runtime, choose_runtime
from common.spec import Size, Spec


def detect_batch(
    method: Method,
    spec: Spec,
    runtime: Runtime,
    variables: Variables,
    pixels: UInt8[Array, "batch height width 3"],
    sizes: Int[Array, "batch 2"],
    seed: Int[Array, ""] | int,
    attention: bool = False,
) -> BatchDetections:
    """Returns a batch's detections, with boxes in normalized coordinates of each unpadded image.

    `variables` come from `prepare_inference_variables`. `sizes` are each image's height and width in `pixels`, and zero
    for a padding example. `attention` also returns the attention maps.
    """
    module = method.build(get_inference_architecture(spec.architecture), runtime)
    images = normalize_images(spec.preprocessing, pixels, sizes)
    with use_full_precision(runtime):
        detections = method.predict(
            spec, module, unflatten_variables(variables), images, sizes, jax.random.key(seed), attention
        )
    boxes = detections.boxes
    if spec.preprocessing.boxes_relative_to == "canvas":
        boxes *= spec.preprocessing.size / jnp.tile(sizes[:, None, ::-1].clip(1), 2)
    return detections._replace(boxes=boxes.clip(0, 1))


class Predictor:
    """`detect_batch`, compiled for this host's devices, and its variables on them.

    `batch_size` is the largest batch that `common.inference.batching` may form, or None to let it choose. `seed` is the
    random seed of sampling.
    """

    def __init__(
        self, method: Method, spec: Spec, dtype: str = "auto", batch_size: int | None = None, seed: int = 0
    ) -> None:
        self.method, self.spec, self.batch_size, self.seed = method, spec, batch_size, seed
        self.runtime = choose_runtime(jax.local_devices(), dtype)
        self.jitted_detect_batch = jax.jit(
            functools.partial(detect_batch, method, spec, self.runtime),
            static_argnames="attention",
            compiler_options=self.runtime.compiler_options,
        )
        self.variables: Variables = {}
        assert self.runtime.mesh is not None
        self._replicated = NamedSharding(self.runtime.mesh, PartitionSpec())
        self._batch_sharding = NamedSharding(self.runtime.mesh, PartitionSpec(BATCH_AXIS))
        self._program_bytes: dict[tuple[int, Size, bool], float] = {}

    def set_variables(self, variables: Variables) -> None:
        """Puts float32 `variables` on the devices, after the folding and casts that each call would else repeat."""
        prepared = {
            name: value.astype(get_kernel_dtype(value.shape, self.runtime), copy=False)
            if name in self._low_precision_kernels
            else value
            for name, value in prepare_inference_variables(self.spec.architecture, variables).items()
        }
        self.variables = jax.device_put(prepared, self._replicated)

    def release_variables(self) -> None:
        """Frees the variables' device memory until the next `set_variables`."""
        self.variables = {}

    def predict_batch(
        self,
        pixels: UInt8[np.ndarray, "batch height width 3"],
        sizes: Int[np.ndarray, "batch 2"],
        *,
        attention: bool = False,
    ) -> BatchDetections:
        """Returns the result of `detect_batch` without waiting for it. The device count must divide the batch size."""
        inputs = jax.device_put((pixels, sizes), self._batch_sharding)
        return self.jitted_detect_batch(self.variables, *inputs, self.seed, attention=attention)

    def has_memory_for(self, batch_size: int, padded_shape: Size, *, attention: bool = False) -> bool:
        """Returns whether such a batch fits in the devices' free memory. True if they report none, as a CPU does."""
        if (free_bytes := get_free_memory()) is None:
            return True
        if (key := (batch_size, padded_shape, attention)) not in self._program_bytes:
            pixels = jax.ShapeDtypeStruct((batch_size, *padded_shape, 3), np.uint8, sharding=self._batch_sharding)
            sizes = jax.ShapeDtypeStruct((batch_size, 2), np.int32, sharding=self._batch_sharding)
            program = self.jitted_detect_batch.lower(self.variables, pixels, sizes, self.seed, attention=attention)
            input_bytes = 2 * pixels.size / jax.local_device_count()  # Two batches are in flight.
            self._program_bytes[key] = measure_program_memory(program) + input_bytes
        return self._program_bytes[key] <= free_bytes

    @functools.cached_property
    def _low_precision_kernels(self) -> set[str]:
        """The names of the kernels whose own layer computes in the runtime's dtype, if that is not float32.

        Any other layer, such as an output head or a Flax layer with the default `dtype`, needs its float32 kernel.
        """
        names: set[str] = set()
        if (dtype := self.runtime.dtype) == jnp.float32:
            return names

        def record_layer(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            if getattr(getattr(layer, "runtime", layer), "dtype", None) == dtype and layer.scope is not None:
                names.add("/".join(["params", *layer.path, "kernel"]))
            return call(*args, **kwargs)

        module = self.method.build(get_inference_architecture(self.spec.architecture), Runtime(dtype=dtype))
        with nn.intercept_methods(record_layer):
            jax.eval_shape(module.init, jax.random.key(0), *make_init_inputs())
        return names
