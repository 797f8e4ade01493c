"""Training batches: targets match the pixels, and a batch depends only on the seed and the step."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny

from common.boxes import to_corners
from common.config.augmentation import AugmentationConfig
from common.data.prefetch import prefetch_batches
from common.data.records import Record
from common.data.shapes import Shapes
from common.data.transforms.apply import transform_boxes
from common.data.transforms.sampling import sample_transform
from common.training.preparation import make_batches


def make_white_box_record(rng):
    """Returns a black image of random size with one white box, whose label is 1."""
    height, width = np.exp(rng.uniform(np.log(40), np.log(700), 2)).astype(int).tolist()
    x0, y0 = rng.integers([width // 2, height // 2])
    x1, y1 = x0 + rng.integers(width // 4, width // 2), y0 + rng.integers(height // 4, height // 2)
    pixels, all_false = np.zeros((height, width, 3), np.uint8), np.zeros(1, bool)
    pixels[y0:y1, x0:x1] = 255
    boxes = np.array([[x0, y0, x1, y1]], np.float32)
    return Record(0, "", pixels, height, width, boxes, np.array([1]), all_false, all_false, np.ones(1))


def find_white_box(pixels):
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) if len(rows) else None


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("detr", {"augment__recipe": "detr"}),
        ("detr", {"augment__recipe": "zoom"}),
        ("pix2seq", {"augment__recipe": "zoom"}),
        ("pix2seq", {"augment__recipe": "pix2seq", "preprocessing__boxes_relative_to": "canvas"}),
    ],
)
def test_targets_match_pixels_after_augmentation_padding_and_encoding(name, changes):
    rng = np.random.default_rng(0)
    task = tiny.make_task(
        name, image_size=160, batch_size=1, augment__scales=(0.5, 2.0), augment__colour=0.0, **changes
    )
    batches = make_batches(tiny.get_method(name), task, [make_white_box_record(rng) for _ in range(30)])
    comparison_count = 0
    for step in range(90):
        example = jax.tree.map(lambda array: array[0, 0], batches(step))
        targets, scale = example["targets"], np.tile(example["sizes"][::-1], 2)
        if name == "detr":
            has_box, actual, bin_width = targets["count"] == 1, to_corners(targets["boxes"][0]), 0
        else:
            tokenizer = task.spec.architecture.tokenizer
            scale = 160 if "preprocessing__boxes_relative_to" in changes else scale
            has_box, actual = targets["targets"][0, 4] == 101, tokenizer.decode(targets["targets"][0, :5])
            bin_width = scale / (tokenizer.bins - 1)
        if has_box and (expected := find_white_box(example["pixels"])) is not None:
            assert (np.abs(actual * scale - expected) <= bin_width + 0.75).all(), step  # `expected` is in integers.
            comparison_count += 1
    assert comparison_count > 70


def test_quantization_moves_a_box_by_less_than_one_bin():
    rng, task = np.random.default_rng(1), tiny.make_task("pix2seq")
    tokenizer, augmentation = task.spec.architecture.tokenizer, AugmentationConfig("pix2seq", (0.3, 2), flip=True)
    for _ in range(100):
        record = make_white_box_record(rng)
        transform = sample_transform((record.height, record.width), augmentation, task.spec.preprocessing, rng)
        boxes, labels = transform_boxes(record, transform)
        targets = tiny.get_method("pix2seq").encode(task, boxes, labels, (1, 1), rng)["targets"].reshape(-1, 5)
        assert (np.abs(tokenizer.decode(targets[: len(boxes)]) - boxes) < 1 / (tokenizer.bins - 1)).all()


def test_each_epoch_has_each_image_once_in_a_new_order():
    task = tiny.make_task("detr", batch_size=3, augment__recipe="detr")
    batches = make_batches(tiny.get_method("detr"), task, Shapes(0, 96)[:])
    image_ids = [example.record.image_id for step in range(64) for example in batches._sample_batch(step)]
    assert sorted(image_ids[:96]) == sorted(image_ids[96:]) == list(range(96))
    assert image_ids[:96] != image_ids[96:]


@pytest.mark.long
def test_detr_recipe_has_few_padded_shapes_and_little_padding():
    original_sizes, record = [(480, 640), (427, 640), (640, 480), (375, 500), (612, 612), (200, 640)], Shapes(0, 1)[0]
    records = [dataclasses.replace(record, height=height, width=width) for height, width in original_sizes]
    task = tiny.make_task("detr", image_size=800, batch_size=8, augment__recipe="detr")
    batches = make_batches(tiny.get_method("detr"), task, records)
    sizes = np.array([[example.transform.size for example in batches._sample_batch(step)] for step in range(320)])
    padded_shapes = np.array([batches.select_examples(step)[0][2:4] for step in range(320)])
    assert (sizes <= padded_shapes[:, None]).all()
    assert len(np.unique(padded_shapes, axis=0)) <= 20
    assert padded_shapes.prod(-1).mean() < 1.4 * sizes.prod(-1).mean()


@pytest.mark.parametrize("recipe", ["detr", "zoom"])
def test_largest_shape_is_the_maximum_over_batches(recipe):
    sizes, record = [(480, 640), (640, 480), (427, 640), (612, 612), (200, 640), (640, 300)], Shapes(0, 1)[0]
    records = [dataclasses.replace(record, height=height, width=width) for height, width in sizes] * 500
    task = tiny.make_task("detr", image_size=800, augment__recipe=recipe)
    batches = make_batches(tiny.get_method("detr"), task, records)
    areas = [np.prod(batches.select_examples(step)[0][2:4]) for step in range(500)]
    assert max(areas) == np.prod(batches.find_largest_shape())


@pytest.mark.parametrize(("name", "worker_count"), [("detr", 1), ("pix2seq", 2)])
def test_batches_depend_only_on_seed_and_step(name, worker_count):
    batches = make_batches(tiny.get_method(name), tiny.make_task(name, augment__recipe="detr"), Shapes(0, 10)[:])
    expected = [batches(step) for step in range(6, 11)]
    np.testing.assert_equal(list(prefetch_batches(dataclasses.replace(batches), range(6, 11), worker_count)), expected)
    host_batches = [dataclasses.replace(batches, rows=rows)(6) for rows in (range(3), range(3, 6))]
    global_batch = jax.tree.map(lambda *shards: np.concatenate(shards, 1), *host_batches)
    np.testing.assert_equal(jax.tree.map(lambda array: array[:, :4], global_batch), expected[0])
    assert not any(array[:, 4:].any() for array in jax.tree.leaves(global_batch)), "the last two rows are padding"
    assert not np.array_equal(dataclasses.replace(batches, seed=1)(6)["pixels"], expected[0]["pixels"])
