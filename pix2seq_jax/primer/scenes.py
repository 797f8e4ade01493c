"""Synthetic scenes for pretraining: simulated outputs of an imperfect dense head, and the sequence to decode from them.

Each object of a scene has a box, a confidence and a class distribution. `LOCATIONS_PER_OBJECT` locations predict it,
each with independent noise, and the other locations are background. The target sequence lists every object once, from
top to bottom, and its class targets sum to the object's confidence.

All coordinates are in 0..1. The shipped weights are reproducible only if the order of the random draws is unchanged.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import log_softmax, logit

from common.boxes import to_centred, to_corners
from pix2seq_jax.dense_head import (
    BOX_SCALE,
    CLASS_EMBEDDING_WIDTH,
    LOGIT_SCALE,
    compute_center_radius,
    compute_objectness_target,
)
from pix2seq_jax.sequences import build_sequence
from pix2seq_jax.tokenizer import FIRST_CLASS, TOKENS_PER_OBJECT, Tokenizer

LOCATIONS_PER_OBJECT = 4
"""An object's locations are consecutive, and the first of them is the nearest to its center."""

CLASS_COUNT = CLASS_EMBEDDING_WIDTH
"""With no more classes than this, class embeddings are one-hot, and each class channel is one class's logit."""

_MIN_CONFIDENCE = 0.1

CenteredBoxes = Float[np.ndarray, "boxes 4"]  # (cx, cy, width, height)


class _Locations(NamedTuple):
    """A scene's feature-map locations: those of each object in turn, then the background."""

    object_indices: Int[np.ndarray, " locations"]  # The number of objects, for the background.
    boxes: CenteredBoxes  # The box that each location predicts, before noise is added.
    centers: Float[np.ndarray, "locations 2"]
    objectness: Float[np.ndarray, " locations"]  # A probability.


def generate_scene(max_objects: int, tokenizer: Tokenizer, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Returns a scene with fewer than `max_objects` objects, so that EOS fits in its sequence.

    Returns:
        `dense_predictions` (locations, DENSE_CHANNELS) and `centers` (locations, 2): the simulated head's output.
        `inputs`, `targets` and `weights` (length,): the sequence. Its class tokens are placeholders.
        `class_targets` (max_objects, CLASS_COUNT): the class probabilities of each object of the sequence.
        `class_mask` (CLASS_COUNT,): the classes that exist in this scene.
        `sequence_indices` (locations,): the index of each location's object in the sequence, or -1 for the background.
        `corner_bins` (locations, 4): each location's box without noise, quantized, as (x0, y0, x1, y1).
    """
    # The feature map has about 11 to 36 locations along each axis.
    spacing = np.exp(rng.uniform(np.log(1 / 36), np.log(1 / 11)) + rng.normal(0, 0.15, 2))
    min_count = 0 if rng.random() < 0.3 else max_objects * 2 // 3
    boxes = _sample_boxes(int(rng.integers(min_count, max_objects)), spacing, rng)
    object_count, box_noise = len(boxes), rng.uniform(0.01, 0.07)
    confidences = _sample_confidences(object_count, rng)

    locations = _sample_locations(boxes, confidences, max_objects * (LOCATIONS_PER_OBJECT + 1), spacing, rng)
    box_offsets = _sample_box_offsets(locations, box_noise, spacing, rng)
    class_mask, class_logits = _sample_class_logits(object_count, rng)
    noisy_class_logits = class_logits[locations.object_indices]
    noisy_class_logits += rng.normal(0, 0.5, noisy_class_logits.shape)
    dense_predictions = np.column_stack(
        [
            logit(locations.objectness) / LOGIT_SCALE,
            box_offsets / BOX_SCALE,
            np.where(class_mask, log_softmax(noisy_class_logits, 1), 0) / LOGIT_SCALE,
        ]
    )

    order, sequence = _sample_target_sequence(to_corners(boxes), max_objects, tokenizer, rng)
    class_targets = np.zeros((max_objects, CLASS_COUNT), np.float32)
    class_targets[:object_count] = (confidences[:, None] * np.exp(log_softmax(class_logits[:-1], 1)))[order]
    return sequence | {
        "dense_predictions": dense_predictions.astype(np.float32),
        "centers": locations.centers.astype(np.float32),
        "class_targets": class_targets,
        "class_mask": class_mask,
        "sequence_indices": np.append(np.argsort(order), -1)[locations.object_indices],
        "corner_bins": tokenizer.quantize(to_corners(locations.boxes)),
    }


def _sample_boxes(max_count: int, spacing: np.ndarray, rng: np.random.Generator) -> CenteredBoxes:
    """Returns up to `max_count` distinct boxes within the image."""
    proposal_count = 3 * max_count
    max_size = min(0.7, 1.2 / (max_count + 1) ** 0.5)
    typical_size = np.exp(rng.uniform(np.log(0.7 * spacing.min()), np.log(max_size)))
    log_scales = rng.normal(0, rng.uniform(0.05, 0.7), (proposal_count, 1))
    log_aspects = rng.normal(0, rng.uniform(0.03, 0.3), (proposal_count, 2))
    scene_log_aspect = rng.normal(0, 0.2, 2)
    sizes = np.maximum(typical_size * np.exp(log_scales + log_aspects + scene_log_aspect), 0.4 * spacing)

    # Confining the centers to a region simulates the density of an image with many more objects.
    region_size = np.minimum(1, rng.uniform([0.5, 0.15], [2.0, 1.6]))
    centers = rng.random(2) * (1 - region_size) + rng.random((proposal_count, 2)) * region_size
    if rng.random() < 0.25:  # Objects aligned in rows, whose nearly equal ymin makes their order ambiguous.
        row_centers = rng.choice(centers[: 1 + max_count // 5, 1], proposal_count)
        centers[:, 1] = row_centers + 0.05 * typical_size * rng.standard_normal(proposal_count)

    corners = to_corners(np.hstack([centers, sizes])).clip(0, 1)
    boxes = to_centred(corners)
    is_large_enough = (boxes[:, 2:] > 0.3 * spacing).all(1)
    return boxes[is_large_enough & ~_find_duplicates(corners)][:max_count]


def _find_duplicates(corners: Float[np.ndarray, "boxes 4"]) -> Bool[np.ndarray, " boxes"]:
    """Returns whether each box nearly coincides with an earlier one, so that the two would be a single object."""
    sizes = corners[:, 2:] - corners[:, :2]
    pair_sizes = np.tile(np.maximum(sizes[:, None], sizes), 2).clip(1e-3)
    relative_distances = (np.abs(corners[:, None] - corners) / pair_sizes).mean(-1)
    return np.tril(relative_distances < 0.22, -1).any(1)


def _sample_confidences(object_count: int, rng: np.random.Generator) -> Float[np.ndarray, " objects"]:
    """Returns each object's probability of being a true positive, from a mixture of high and low confidences."""
    is_confident = rng.random(object_count) < rng.uniform(0.2, 1)
    high_confidences = 1 - rng.uniform(0.1, 0.7, object_count) ** 2
    return np.where(is_confident, high_confidences, rng.uniform(_MIN_CONFIDENCE, 0.7, object_count))


def _sample_locations(
    boxes: CenteredBoxes, confidences: np.ndarray, location_count: int, spacing: np.ndarray, rng: np.random.Generator
) -> _Locations:
    """Returns locations around each object's center, then background locations with random boxes."""
    object_count = len(boxes)
    object_indices = np.minimum(np.arange(location_count) // LOCATIONS_PER_OBJECT, object_count)
    location_boxes = np.hstack([rng.random((location_count, 2)), spacing * rng.uniform(0.3, 3, (location_count, 2))])
    location_boxes[: object_count * LOCATIONS_PER_OBJECT] = boxes.repeat(LOCATIONS_PER_OBJECT, 0)

    # Offsets and distances from the box's center are in center radii.
    is_nearest = np.arange(location_count) % LOCATIONS_PER_OBJECT == 0
    offsets = rng.uniform(-1, 1, (location_count, 2)) * np.where(is_nearest, 0.5, 1.15)[:, None]
    centers = location_boxes[:, :2] + offsets * compute_center_radius(location_boxes[:, 2:], spacing)

    # The nearest location predicts the object's confidence. The others predict less, and the background almost 0.
    distances = np.linalg.norm(offsets, axis=1) * np.where(is_nearest, 1, rng.uniform(0.6, 1.1, location_count))
    objectness = np.append(confidences, 0)[object_indices] * compute_objectness_target(distances)
    objectness *= np.where(is_nearest, 1, rng.uniform(0.3, 1, location_count))
    objectness = np.maximum(objectness, np.exp(rng.uniform(-9, -3, location_count)))
    return _Locations(object_indices, location_boxes, centers.clip(spacing / 2, 1), objectness)


def _sample_box_offsets(
    locations: _Locations, box_noise: float, spacing: np.ndarray, rng: np.random.Generator
) -> Float[np.ndarray, "locations 4"]:
    """Returns the offsets from each location's center to its box's edges, with Gaussian noise.

    `box_noise` scales the standard deviation, which grows with the box's size and falls with the objectness.
    """
    stddev = np.tile(box_noise * (locations.boxes[:, 2:] + spacing / 2), 2) * (1.7 - locations.objectness[:, None])
    return to_corners(locations.boxes) + stddev * rng.standard_normal(stddev.shape) - np.tile(locations.centers, 2)


def _sample_class_logits(
    object_count: int, rng: np.random.Generator
) -> tuple[Bool[np.ndarray, " classes"], Float[np.ndarray, "objects+1 classes"]]:
    """Returns the mask of the scene's classes, and the class logits of each object and then of the background.

    The number of classes is log-uniform, and the logits of the others are -inf.
    """
    class_mask = np.arange(CLASS_COUNT) < np.exp(rng.uniform(0, np.log(1.5 * CLASS_COUNT)))
    logits = rng.normal(0, 1.5, (object_count + 1, CLASS_COUNT))
    labels = rng.integers(class_mask.sum(), size=object_count)
    logits[np.arange(object_count), labels] += rng.uniform(0, 10, object_count)
    return class_mask, np.where(class_mask, logits, -np.inf)


def _sample_target_sequence(
    corners: Float[np.ndarray, "objects 4"], max_objects: int, tokenizer: Tokenizer, rng: np.random.Generator
) -> tuple[Int[np.ndarray, " objects"], dict[str, np.ndarray]]:
    """Returns the order of the objects from top to bottom, and their sequence in that order."""
    object_count = len(corners)
    # With noise in the order, the decoder learns to go back to an object that it has skipped.
    order = np.argsort(corners[:, 1] + rng.normal(0, 0.004, object_count))
    object_tokens = tokenizer.encode(corners[order], np.full(object_count, FIRST_CLASS))
    sequence = build_sequence(object_tokens, max_objects, tokenizer, eos_weight=0, rng=rng)
    sequence["weights"][TOKENS_PER_OBJECT * object_count] = 1  # Only the first EOS is trained.
    return order, sequence
