"""Builds an image's training sequences on the host, with the paper's sequence augmentation."""

import numpy as np
from jaxtyping import Float, Int

from common.boxes import to_centred, to_corners
from common.method import Task
from pix2seq_jax.tokenizer import CLASS_SLOT, EOS, FIRST_CLASS, NOISE, START, TOKENS_PER_OBJECT, Tokenizer

Boxes = Float[np.ndarray, "objects 4"]


def encode_targets(
    task: Task, boxes: Boxes, labels: Int[np.ndarray, " objects"], extent: tuple[float, float], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns one image's targets.

    Args:
        task: The model's spec and the training config.
        boxes: Corners (x0, y0, x1, y1) in 0..1.
        labels: Indices into `task.spec.classes`.
        extent: The image's width and height in the units of `boxes`. Noise boxes stay within it.
        rng: The source of the object order, the noise objects and the input class tokens.

    Returns:
        For the token loss, `inputs`, `targets` and `weights`, each of shape (sequences, length). For the dense losses,
        `boxes` and `labels` (class rows), padded to `max_objects`, and the `count` of objects before padding.
    """
    class_rows = np.array(task.spec.class_rows)[labels]
    sequences = [
        _sample_sequence(task, boxes, FIRST_CLASS + class_rows, extent, rng)
        for _ in range(task.settings.sequence.per_picture)
    ]
    padding = (0, task.spec.architecture.max_objects - len(boxes))
    return {name: np.stack([sequence[name] for sequence in sequences]) for name in sequences[0]} | {
        "boxes": np.pad(boxes, (padding, (0, 0))).astype(np.float32),
        "labels": np.pad(class_rows, padding).astype(np.int32),
        "count": np.array(len(boxes), np.int32),
    }


def _sample_sequence(
    task: Task, boxes: Boxes, class_tokens: np.ndarray, extent: tuple[float, float], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns one sequence: the ground-truth objects in `architecture.order`, then noise objects."""
    architecture, sequence_config = task.spec.architecture, task.settings.sequence
    order = rng.permutation(len(boxes)) if architecture.order == "random" else np.lexsort(boxes.T[:2])

    free_count = architecture.max_objects - len(boxes)
    if architecture.ending == "noise_then_eos":
        max_noise_count = max(0, min(sequence_config.noise_objects, free_count - 1))  # EOS needs a position too.
        noise_count = int(rng.integers(max_noise_count + 1))
    else:
        noise_count = free_count if architecture.ending == "noise" else 0
    scale = np.tile(extent, 2)
    noise_boxes = sample_noise_boxes(boxes / scale, noise_count, rng) * scale

    object_tokens = architecture.tokenizer.encode(
        np.vstack([boxes[order], noise_boxes]), np.append(class_tokens[order], np.full(noise_count, NOISE))
    )
    return build_sequence(
        object_tokens, architecture.max_objects, architecture.tokenizer, sequence_config.eos_weight, rng
    )


def build_sequence(
    object_tokens: Int[np.ndarray, "objects 5"],
    max_objects: int,
    tokenizer: Tokenizer,
    eos_weight: float,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Returns the `inputs`, `targets` and loss `weights` for teacher forcing, each of shape (5 * max_objects,).

    The targets are padded with EOS tokens of weight `eos_weight`.
    """
    object_count = len(object_tokens)
    targets = np.full((max_objects, TOKENS_PER_OBJECT), EOS, np.int32)
    weights = np.full(targets.shape, eos_weight, np.float32)
    targets[:object_count], weights[:object_count] = object_tokens, 1
    # The model learns to classify a noise box, but not to generate its coordinates.
    weights[targets[:, CLASS_SLOT] == NOISE, :CLASS_SLOT] = 0

    # The input class tokens are random, so that a misclassification at inference does not affect later objects.
    inputs = targets.copy()
    random_classes = FIRST_CLASS + rng.integers(tokenizer.class_slots, size=object_count)
    inputs[:object_count, CLASS_SLOT] = np.where(rng.random(object_count) < 0.5, NOISE, random_classes)
    shifted_inputs = np.append(np.int32(START), inputs.ravel()[:-1])
    return {"inputs": shifted_inputs, "targets": targets.ravel(), "weights": weights.ravel()}


def sample_noise_boxes(true_boxes: Boxes, count: int, rng: np.random.Generator) -> Boxes:
    """Returns the corners of `count` noise boxes in 0..1.

    On average, half are jittered copies of `true_boxes`, a quarter are shifted copies, and a quarter are random. All
    are random if `true_boxes` is empty.
    """
    centers = rng.random((count, 2))
    boxes = to_corners(np.hstack([centers, np.abs(_sample_truncated_normal(0.5, (count, 2), rng))]))
    if len(true_boxes):
        source_boxes = true_boxes[rng.integers(len(true_boxes), size=count)]
        sizes = to_centred(source_boxes)[:, 2:]
        is_shifted = rng.random((count, 1)) < 0.5
        boxes = np.where(is_shifted, to_corners(np.hstack([centers, sizes])), boxes)
        is_jittered = rng.permutation(count)[:, None] < rng.integers(count + 1)
        jitter = np.tile(sizes, 2) * _sample_truncated_normal(0.05, (count, 4), rng)
        boxes = np.where(is_jittered, source_boxes + jitter, boxes)
    return boxes.clip(0, 1)


def _sample_truncated_normal(stddev: float, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Returns normal samples within two standard deviations of 0, by rejection sampling."""
    samples = rng.standard_normal(shape)
    while (is_rejected := np.abs(samples) > 2).any():
        samples[is_rejected] = rng.standard_normal(is_rejected.sum())
    return stddev * samples
