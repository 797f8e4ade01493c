"""Training sequences: object order, noise objects and token weights."""

import numpy as np
import pytest
import tiny

from pix2seq_jax.sequences import encode_targets, sample_noise_boxes
from pix2seq_jax.tokenizer import EOS, FIRST_CLASS, NOISE, START

BOXES = np.array([[0.1, 0.5, 0.3, 0.9], [0.4, 0.1, 0.8, 0.3], [0.6, 0.3, 0.7, 0.4]])
LABELS = np.array([2, 0, 1])


def sample_sequences(sequence_count, **overrides):
    """Returns the inputs, targets and weights for BOXES, each of shape (sequences, objects, 5)."""
    task = tiny.make_task("pix2seq", sequence__per_picture=sequence_count, model__max_objects=8, **overrides)
    targets = encode_targets(task, BOXES, LABELS, (1, 1), np.random.default_rng(0))
    return [targets[name].reshape(sequence_count, 8, 5) for name in ("inputs", "targets", "weights")]


@pytest.mark.parametrize(
    ("ending", "expected_noise_counts"), [("eos", {0}), ("noise", {5}), ("noise_then_eos", {0, 1, 2})]
)
def test_sequence_has_shuffled_objects_then_noise_then_eos(ending, expected_noise_counts):
    inputs, targets, weights = sample_sequences(100, model__ending=ending)
    class_tokens = targets[..., 4]
    assert len({tuple(row) for row in class_tokens[:, :3]}) == 6, "every permutation of the objects occurs"
    assert set((class_tokens == NOISE).sum(1)) == expected_noise_counts
    assert (np.diff(class_tokens[:, 3:]) <= 0).all(), "noise objects precede EOS"
    assert (weights[:, :3] == 1).all()
    assert (weights[class_tokens == NOISE] == [0, 0, 0, 0, 1]).all()
    assert (weights[class_tokens == EOS] == np.float32(0.1)).all()
    assert (inputs[:, 0, 0] == START).all()
    np.testing.assert_array_equal(inputs[..., 1:], targets[..., :4])
    assert 0.4 < (inputs[:, 1:4, 0] == NOISE).mean() < 0.6


def test_reading_order_sorts_objects_from_top_to_bottom():
    _, targets, _ = sample_sequences(3, model__order="reading")
    assert (targets[:, :3, 4] - FIRST_CLASS == [0, 1, 2]).all()


def test_noise_boxes_are_half_jittered_and_a_quarter_shifted():
    rng, true_boxes = np.random.default_rng(0), np.array([[0.45, 0.45, 0.55, 0.55]])
    boxes = np.concatenate([sample_noise_boxes(true_boxes, 50, rng) for _ in range(400)])
    assert boxes.min() >= 0 and boxes.max() <= 1 and (boxes[:, :2] <= boxes[:, 2:]).all()
    is_jittered = np.abs(boxes - true_boxes).max(1) <= 0.01
    assert is_jittered.mean() == pytest.approx(0.5, abs=0.04)
    has_true_size = np.isclose(boxes[:, 2:] - boxes[:, :2], 0.1).all(1)  # Shifted, and not clipped at the border.
    assert has_true_size.mean() == pytest.approx(0.25 * 0.9**2, abs=0.03)
