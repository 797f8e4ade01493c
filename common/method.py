"""The interface between a detector family and the shared code. Training, inference and export know only this."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import numpy as np
import optax
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from common.config.training import TrainingConfig
from common.nn.variables import Variables
from common.runtime import Runtime
from common.spec import Architecture, Spec
from common.weights.pretrained import PretrainedWeights

LossTerms = dict[str, Float[Array, ""]]
PyTree = Any

METRIC_PREFIX = "metric_"
"""A loss term whose name starts with this is logged, and not minimized."""


class Task(NamedTuple):
    """A model and how it is trained, with every automatic value resolved."""

    spec: Spec
    config: ConfigDict  # All keys, including those that a user's config file adds.
    settings: Any  # The declared keys of `config`, validated, as an instance of `Method.config_type`.


class BatchDetections(NamedTuple):
    """The detections of a batch. A slot with a negative score is empty."""

    boxes: Float[Array, "batch slots 4"]  # x0, y0, x1, y1, normalized as `Preprocessing.boxes_relative_to` says.
    scores: Float[Array, "batch slots"]
    labels: Int[Array, "batch slots"]  # Indices into `Spec.classes`.
    # Only on request: the cross-attention weights of each slot's query or tokens. They cover the feature map of each
    # image in row-major order, whose rows and columns are `grid`, at `stride` pixels.
    attention: Float[Array, "batch slots tokens locations"] | None = None
    grid: Int[Array, "batch 2"] | None = None
    stride: int | None = None


# The parameters below are positional-only, so that an implementation can name them as it likes.
class FitCapacity(Protocol):
    def __call__(
        self, requested: PretrainedWeights, max_object_count: int, pretrained: PretrainedWeights | None, /
    ) -> PretrainedWeights:
        """Returns the `requested` model, which has no variables, with capacity for its classes and objects."""


class BuildModule(Protocol):
    def __call__(self, architecture: Any, runtime: Runtime, /) -> nn.Module:
        """Returns a module that takes (images, sizes, targets). It may use any Flax collections and RNG streams."""


class EncodeTargets(Protocol):
    def __call__(
        self,
        task: Task,
        boxes: Float[np.ndarray, "objects 4"],
        labels: Int[np.ndarray, " objects"],
        extent: tuple[float, float],
        rng: np.random.Generator,
        /,
    ) -> dict[str, np.ndarray]:
        """Returns one image's targets, in static shapes. It runs on the host, in a worker process.

        `boxes` are x0, y0, x1, y1 in 0..1, and `extent` is the image's width and height in the same units. A padding
        example gets all-zero targets, which must add nothing to the loss.
        """


class ComputeNormalizers(Protocol):
    def __call__(self, task: Task, targets: Mapping[str, Array], /) -> LossTerms:
        """Returns the loss's denominators for the whole step's `targets`, so that shards and microbatches add."""


class ComputeLoss(Protocol):
    def __call__(
        self, task: Task, outputs: Any, targets: Mapping[str, Array], normalizers: LossTerms, mesh: Mesh | None, /
    ) -> LossTerms:
        """Returns named terms for the module's `outputs`. Their sum is minimized, except for `METRIC_PREFIX` terms.

        Every term is summed over the microbatches of a step.
        """


class Predict(Protocol):
    def __call__(
        self,
        spec: Spec,
        module: Any,
        variables: PyTree,
        images: Float[Array, "batch height width 3"],
        sizes: Int[Array, "batch 2"],
        key: Array,
        attention: bool,
        /,
    ) -> BatchDetections:
        """Returns the detections in normalized `images` of valid `sizes`, with attention weights if `attention`."""


class ImportOfficial(Protocol):
    def __call__(self, directory: epath.Path, /) -> PretrainedWeights | None:
        """Returns the weights in `directory`, or None if it is not in this detector's official format."""


class TransferWeights(Protocol):
    def __call__(self, spec: Spec, initial_variables: Variables, pretrained: PretrainedWeights, /) -> Variables:
        """Returns the variables to train: the random `initial_variables`, with what `pretrained` supplies."""


class GetDefaults(Protocol):
    def __call__(self, spec: Spec, /) -> Mapping[str, Any]:
        """Returns values, by dotted key, for the config keys that are None because they depend on the model."""


class BuildOptimizer(Protocol):
    def __call__(self, task: Task, learning_rate: Float[Array, ""], /) -> optax.GradientTransformation:
        """Returns the optimizer for one step's `learning_rate`. It sees parameters as a flat dictionary by name.

        The schedule, `optimizer.clip` and `optimizer.factors` are applied around it.
        """


class Export(Protocol):
    def __call__(self, detector: Any, /) -> Iterable[tuple[str, bytes]]:
        """Yields the name and content of each file that exports the `Detector`."""


def build_adamw(task: Task, learning_rate: Float[Array, ""]) -> optax.GradientTransformation:
    """Returns AdamW with the config's `optimizer` section."""
    config = task.settings.optimizer

    def select_decayed(params: Variables) -> dict[str, bool]:
        return {name: name.endswith("/kernel") or not config.decay_kernels_only for name in params}

    return optax.adamw(learning_rate, b2=config.beta2, weight_decay=config.weight_decay, mask=select_decayed)


@dataclasses.dataclass(frozen=True)
class Method:
    """A detector family, as pure functions. Change one with `dataclasses.replace`, and pass the result as `method=`."""

    name: str  # Stored with the weights, which only a method of the same name loads.
    architecture: type[Architecture]
    decoding: Mapping[str, float]  # The config keys that `predict` reads from `Spec.decoding`, with their defaults.
    fit: FitCapacity
    build: BuildModule
    encode: EncodeTargets
    normalisers: ComputeNormalizers
    loss: ComputeLoss
    predict: Predict
    import_official: ImportOfficial
    warm_start: TransferWeights
    defaults: GetDefaults = lambda spec: {"learning_rate": TrainingConfig.learning_rate}
    exports: Mapping[str, Export] = dataclasses.field(default_factory=dict)  # The formats besides `jax`, by name.
    build_optimizer: BuildOptimizer = build_adamw
    config_type: type[TrainingConfig] = TrainingConfig  # A config key that it lacks must be read by a function above.
