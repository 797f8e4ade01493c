"""Training batches. Each is a pure function of (seed, step), so a run resumes on any number of hosts and workers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import grain
import jax
import numpy as np

from common.config.augmentation import AugmentationConfig
from common.data.loader import Example, ExampleLoader, TargetEncoder
from common.data.records import Record, get_representative_records
from common.data.transforms.sampling import sample_transform
from common.spec import Preprocessing, Size, round_up

GROUPED_STEPS = 32
"""The number of consecutive steps whose examples are regrouped by shape, if image sizes vary."""


@dataclasses.dataclass
class Batches:
    """Maps a step to this host's rows of its batch: `pixels`, `sizes` and `targets`, shaped (microbatches, rows, ...).

    Every host samples the global batch and its padded shape from the annotated sizes, then decodes only its own rows.
    """

    records: Sequence[Record]
    preprocessing: Preprocessing
    augmentation: AugmentationConfig
    encode: TargetEncoder
    seed: int
    batch_size: int  # Over all hosts and microbatches.
    microbatches: int = 1
    rows: range | None = None  # This host's rows of each microbatch, by default all. Any past its end are padding.

    def __post_init__(self) -> None:
        self._record_indices = grain.MapDataset.range(len(self.records)).shuffle(seed=self.seed).repeat()
        self._cached_group: dict[int, list[list[Example]]] = {}
        self._has_variable_sizes = self.augmentation.recipe == "detr" and self.preprocessing.resize != "square"
        self.loader = ExampleLoader(self.preprocessing, self.encode, self.seed)

    def __call__(self, step: int) -> dict[str, Any]:
        shape, examples = self.select_examples(step)
        pixels = np.empty(shape, np.uint8)
        return assemble_batch(pixels, [self.loader.load_rows(pixels.reshape(-1, *shape[2:]), examples)])

    @property
    def microbatch_size(self) -> int:
        """The number of examples in a microbatch over all hosts. The last microbatch may have fewer."""
        return -(-self.batch_size // self.microbatches)

    def select_examples(self, step: int) -> tuple[tuple[int, ...], list[Example | None]]:
        """Returns the shape of `pixels` and this host's examples in row-major order, with None for padding."""
        examples = self._sample_batch(step)
        selected: list[Example | None] = []
        for index in range(self.microbatches):
            microbatch = examples[index * self.microbatch_size : (index + 1) * self.microbatch_size]
            selected += [microbatch[row] if row < len(microbatch) else None for row in self._host_rows]
        padded_shape = self._compute_padded_shape([example.transform.size for example in examples])
        return self.get_pixel_shape(padded_shape), selected

    def get_pixel_shape(self, padded_shape: Size) -> tuple[int, ...]:
        """Returns (microbatches, rows, height, width, 3) for this host."""
        return self.microbatches, len(self._host_rows), *padded_shape, 3

    def find_largest_shape(self) -> Size:
        """Returns the padded height and width of the largest batch that the records can produce."""
        original_sizes = {(record.height, record.width) for record in get_representative_records(self.records)}
        sizes = [self.preprocessing.compute_resized_size(size) for size in original_sizes]
        if self._has_variable_sizes:
            # Crops can reach `max_size`, and regrouping keeps the widest and the tallest images in separate batches.
            sizes.append((self.preprocessing.size, self.preprocessing.max_size))
            sizes = [(min(size), max(size)) for size in sizes]
        return self.preprocessing.compute_padded_shape(sizes)

    @property
    def _host_rows(self) -> range:
        return range(self.microbatch_size) if self.rows is None else self.rows

    def _sample_batch(self, step: int) -> list[Example]:
        """Returns the examples of `step` over all hosts."""
        step_count = GROUPED_STEPS if self._has_variable_sizes else 1
        group_index, batch_index = divmod(step, step_count)
        if (batches := self._cached_group.get(group_index)) is None:
            batches = self._sample_group(group_index, step_count)
            self._cached_group = {group_index: batches}
        return batches[batch_index]

    def _sample_group(self, group_index: int, step_count: int) -> list[list[Example]]:
        """Returns the batches of `step_count` consecutive steps. Regrouping examples by shape saves much padding."""
        rng, example_count = np.random.default_rng((self.seed, 0, group_index)), step_count * self.batch_size
        examples = []
        for global_index in range(group_index * example_count, (group_index + 1) * example_count):
            record: Any = self.records[self._record_indices[global_index]]  # type: ignore[call-overload]
            transform = sample_transform((record.height, record.width), self.augmentation, self.preprocessing, rng)
            examples.append(Example(record, transform, global_index))
        if self._has_variable_sizes:
            examples.sort(key=self._compute_sort_key)
        return [examples[start : start + self.batch_size] for start in rng.permutation(step_count) * self.batch_size]

    def _compute_sort_key(self, example: Example) -> tuple[int, int]:
        """Orders padded shapes from the widest through the squares to the tallest, so neighbors need little padding."""
        height, width = self._compute_padded_shape([example.transform.size])
        if height == width:
            return 0, height
        return (-width, -height) if height < width else (height, width)

    def _compute_padded_shape(self, sizes: list[Size]) -> Size:
        if not self._has_variable_sizes:
            return self.preprocessing.compute_padded_shape(sizes)
        return _select_bucket(self.preprocessing, *(round_up(max(sides), 32) for sides in zip(*sizes, strict=True)))


@functools.lru_cache(maxsize=4096)
def _select_bucket(preprocessing: Preprocessing, height: int, width: int) -> Size:
    """Returns a padded shape. DETR's recipe gives 0.6 to 1 times the evaluation size, so it has smaller buckets too."""
    for fraction in (0.68, 0.84):
        smaller = dataclasses.replace(preprocessing, size=round(fraction * preprocessing.size))
        if min(height, width) <= round_up(smaller.size, 32) and max(height, width) <= round_up(smaller.max_size, 32):
            return smaller.compute_padded_shape([(height, width)])
    return preprocessing.compute_padded_shape([(height, width)])


def assemble_batch(pixels: np.ndarray, annotations: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the batch of `pixels` and `annotations`, the results of `load_rows` for its consecutive rows."""

    def concatenate_rows(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays).reshape(*pixels.shape[:2], *arrays[0].shape[1:])

    return {"pixels": pixels, **jax.tree.map(concatenate_rows, *annotations)}
