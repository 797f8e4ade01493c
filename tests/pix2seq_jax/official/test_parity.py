"""Parity with outputs of the official TensorFlow code, stage by stage."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
import tiny
from etils import epath

import pix2seq_jax
from common.boxes import swap_xy
from common.config.training import OptimizerConfig
from common.images.preprocessing import load_resized_image, normalize_images
from common.model_factory import compute_variable_shapes, restore_spec
from common.nn.backbones.resnet import ResNet
from common.nn.positions import compute_pix2seq_encoding
from common.nn.variables import unflatten_variables
from common.runtime import Runtime
from common.spec import Classes, Preprocessing
from common.training.optimizer import make_schedule
from common.weights.pretrained import require_matching_shapes
from pix2seq_jax.decoder import Decoder
from pix2seq_jax.decoding import generate_tokens
from pix2seq_jax.loss import compute_loss, compute_normalizers
from pix2seq_jax.method import METHOD
from pix2seq_jax.model import Pix2Seq
from pix2seq_jax.official.converter import PREPROCESSING, read_official
from pix2seq_jax.sequences import build_sequence
from pix2seq_jax.tokenizer import FIRST_CLASS, Tokenizer

TOKENIZER = Tokenizer(bins=1000, rounding="nearest", class_slots=900, unused=1000)


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def get_full_sizes(images):
    """Returns the `sizes` of a batch without padding."""
    return np.tile(images.shape[1:3], (len(images), 1))


@pytest.fixture(scope="module", params=["vit", "resnet", "resnet_c4"])
def official_model(request, reference):
    """The spec, module and variables of an official checkpoint, and the official code's outputs for it."""
    directory = reference / "pix2seq_official" / request.param
    pretrained = read_official(epath.Path(directory))
    spec = restore_spec(METHOD, pretrained)
    require_matching_shapes(compute_variable_shapes(METHOD, spec), pretrained.variables)
    # One ResNet uses the CPU's implementations of the operations, and the other an accelerator's.
    module = Pix2Seq(spec.architecture, Runtime(cpu=request.param != "resnet_c4"))
    return spec, module, unflatten_variables(pretrained.variables), dict(np.load(directory / "expected.npz"))


@pytest.fixture(scope="module")
def preprocessing_outputs(reference):
    return dict(np.load(reference / "pix2seq_official/preprocess.npz"))


def test_activations_loss_and_gradient_match_official(official_model):
    _, module, variables, expected = official_model
    task, images = tiny.make_task("pix2seq"), expected["images"]
    targets = {
        "inputs": expected["input_tokens"][:, None],
        "targets": expected["target_tokens"][:, None],
        "weights": expected["token_weights"][:, None],
        "count": np.zeros(2, int),
    }

    def compute_token_loss(params):
        arguments = variables | {"params": params}, images, get_full_sizes(images), targets
        outputs, collections = module.apply(*arguments, capture_intermediates=True, mutable=["intermediates"])
        terms = compute_loss(task, outputs, targets, compute_normalizers(task, targets))
        return terms["tokens"], (outputs.logits[:, 0], collections["intermediates"])

    compute_gradients = jax.jit(jax.value_and_grad(compute_token_loss, has_aux=True))
    (loss, (logits, intermediates)), gradients = compute_gradients(variables["params"])
    encoder = intermediates["encoder"]
    if "stem" in expected:
        assert_close(encoder["backbone"]["pooled"][0], expected["stem"])
    assert_close(encoder["backbone" if "stem" in expected else "patches"]["__call__"][0], expected["backbone"])
    assert_close(compute_pix2seq_encoding(*expected["backbone"].shape[1:3], 32), expected["encoder_pos"], 1e-6)
    assert_close(encoder["__call__"][0].tokens, expected["encoder_output"])
    assert_close(intermediates["bridge"]["__call__"][0][0].tokens, expected["memory"])
    assert_close(logits, expected["logits"])
    token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, expected["target_tokens"])
    assert_close(token_losses, expected["token_losses"])
    assert_close(loss, expected["loss"])
    np.testing.assert_allclose(optax.tree.norm(gradients), expected["grad_norm"], rtol=1e-4)


def encode_images(module, variables, images):
    return jax.jit(lambda images: module.apply(variables, images, get_full_sizes(images), method="encode"))(images)


def test_memory_at_odd_image_size_matches_official(official_model):
    _, module, variables, expected = official_model
    assert_close(encode_images(module, variables, expected["odd_images"]).tokens, expected["odd_memory"])


def test_greedy_decoding_matches_official(official_model):
    spec, module, variables, expected = official_model
    class_ids = tuple(range(1, 91))
    classes = Classes(class_ids, tuple(map(str, class_ids)))
    spec = dataclasses.replace(spec, classes=classes, class_rows=class_ids, decoding={"top_p": 0})
    decoder, decoder_variables = Decoder(spec.architecture, module.runtime), {"params": variables["params"]["decoder"]}

    @jax.jit
    def decode_memory(memory):
        return generate_tokens(spec, decoder, decoder_variables, memory, np.zeros(2, bool), jax.random.key(0))

    state = decode_memory(encode_images(module, variables, expected["images"]))
    np.testing.assert_array_equal(state.tokens[:, 1:], expected["greedy_tokens"])
    np.testing.assert_array_equal(state.labels + 1, expected["greedy_classes"])
    assert_close(state.scores, expected["greedy_scores"], 1e-5)
    corners = spec.architecture.tokenizer.decode(state.tokens[:, 1:].reshape(2, 100, 5))
    assert_close(swap_xy(corners), expected["greedy_boxes"], 1e-6)


@pytest.mark.parametrize("variant", ["resnet", "resnet_c4"])
def test_batch_norm_in_training_matches_official_and_ignores_padding_example(reference, variant):
    directory = reference / "pix2seq_official" / variant
    pretrained, expected = read_official(epath.Path(directory)), np.load(directory / "expected.npz")
    variables = {name: tree["encoder"]["backbone"] for name, tree in unflatten_variables(pretrained.variables).items()}
    module = ResNet(restore_spec(METHOD, pretrained).architecture.backbone, Runtime(training=True, cpu=True))
    images = np.concatenate([expected["images"], expected["images"][:1] + 1])
    sizes = get_full_sizes(images)
    sizes[-1] = 0  # The added image is a padding example.
    features, updated = jax.jit(lambda: module.apply(variables, images, sizes, mutable=["batch_stats"]))()
    assert_close(features[:2], expected["train_backbone"], 1e-3)
    assert_close(updated["batch_stats"]["stem"]["mean"], expected["train_stem_moving_mean"], 1e-5)
    assert_close(updated["batch_stats"]["stem"]["variance"], expected["train_stem_moving_variance"], 1e-5)


def test_sequence_matches_official(reference):
    expected = np.load(reference / "pix2seq_official/vit/expected.npz")
    positions = np.arange(15)
    is_deterministic = (positions % 5 != 0) | (positions == 0)  # The input class tokens are random.
    for index, (boxes, labels) in enumerate(zip(expected["boxes"], expected["labels"], strict=True)):
        object_tokens = TOKENIZER.encode(swap_xy(boxes[labels != 0]), FIRST_CLASS + labels[labels != 0])
        actual = build_sequence(object_tokens, 3, TOKENIZER, 0.1, np.random.default_rng(0))
        np.testing.assert_array_equal(actual["targets"], expected["target_tokens"][index])
        assert_close(actual["weights"], expected["token_weights"][index], 1e-7)
        expected_inputs = expected["input_tokens"][index]
        np.testing.assert_array_equal(actual["inputs"][is_deterministic], expected_inputs[is_deterministic])


@pytest.mark.parametrize("direction", ["down", "up"])
def test_resized_image_and_box_tokens_match_official(preprocessing_outputs, direction):
    expected = {name.removeprefix(f"{direction}_"): value for name, value in preprocessing_outputs.items()}
    preprocessing, image = Preprocessing(**PREPROCESSING, size=48), expected["image"]
    height, width = size = preprocessing.compute_resized_size(image.shape[:2])
    assert list(size) == expected["content_size"].tolist()
    pixels = np.zeros((1, 48, 48, 3), np.uint8)
    pixels[0, :height, :width] = load_resized_image(preprocessing, image, size)
    assert_close(normalize_images(preprocessing, pixels, np.array([size]))[0], expected["canvas"], 1 / 255)

    corners = swap_xy(expected["boxes"]) * np.tile([width / 48, height / 48], 2)
    tokens = TOKENIZER.encode(corners, FIRST_CLASS + expected["labels"])
    np.testing.assert_array_equal(tokens.ravel(), expected["tokens"][:20])
    pixel_boxes = swap_xy(TOKENIZER.decode(tokens)) * 48 * np.tile(np.divide(image.shape[:2], size), 2)
    assert_close(pixel_boxes, expected["decoded_pixels"])


def test_quantization_matches_official(preprocessing_outputs):
    actual = TOKENIZER.quantize(preprocessing_outputs["quantize_in"])
    np.testing.assert_array_equal(actual, preprocessing_outputs["quantize_bins"])


def test_learning_rate_schedule_matches_official(preprocessing_outputs):
    config = OptimizerConfig(**pix2seq_jax.load_config("coco_vit_b").optimizer.to_dict() | {"warmup": 0.1})
    actual = make_schedule(config, 3e-5, 1000)(preprocessing_outputs["lr_steps"])
    np.testing.assert_allclose(actual, preprocessing_outputs["lr_values"], rtol=1e-5)
