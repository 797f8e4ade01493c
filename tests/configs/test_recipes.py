"""Every shipped config, at reduced size, under the runtimes of an Ampere GPU, a T4 and a TPU, on 1 and 4 devices.

Each config runs in one of two variants. With ALL_VARIANTS=1, it runs in both, which takes twice as long.
"""

import functools
import json
import os

import numpy as np
import pytest
import safetensors.numpy
import tiny

from common.config.loading import list_config_names
from common.data.coco_classes import COCO_CLASSES
from common.detector import Detector
from common.model_factory import restore_spec
from common.system.files import write_atomic
from common.weights.model_directory import encode_model_files
from common.weights.sources import read_weights
from detr_jax.export.transformers import convert_to_state_dict

pytestmark = pytest.mark.long

# The kind of weights that each config starts from, and its default variant. transformers' ViT has a class token.
RECIPES = {
    "detr/coco_r101": ("timm", "even"),
    "detr/coco_r101_dc5": ("timm", "odd"),
    "detr/coco_r50": ("timm", "odd"),
    "detr/coco_r50_dc5": ("timm", "even"),
    "detr/finetune": ("detr", "odd"),
    "detr/shapes": (None, "even"),
    "pix2seq/coco_r50": (None, "odd"),
    "pix2seq/coco_r50_c4": ("official_resnet", "even"),
    "pix2seq/coco_vit_b": ("official_vit", "even"),
    "pix2seq/coco_vit_l": ("official_vit", "odd"),
    "pix2seq/finetune": ("detr", "odd"),
    "pix2seq/finetune+vit": ("vit", "odd"),
    "pix2seq/shapes": (None, "even"),
}
MAX_GRADIENT_ERROR = 0.2  # bfloat16 reaches 0.14 with batch norm over four examples, and 0.01 without a ResNet.
OFFICIAL_TRANSFORMERS = {
    "model.encoder": {"layers": 2, "width": 32, "hidden": 128, "heads": 2},
    "model.decoder": {"layers": 2, "width": 24, "hidden": 72, "heads": 3},
}


def list_cases():
    """Yields (recipe, variant, hardware, device count). The T4 computes in float32, and is the others' reference."""
    for index, (recipe, (_, default_variant)) in enumerate(RECIPES.items()):
        for variant in ("odd", "even") if os.environ.get("ALL_VARIANTS") else [default_variant]:
            reference_count, other_count = (1, 4) if (variant == "odd") != index % 2 else (4, 1)
            yield recipe, variant, "t4", reference_count
            yield from ((recipe, variant, hardware, other_count) for hardware in ("ampere", "tpu"))


def make_changes(recipe, variant, weights_directory):
    """`odd` has odd sequence lengths, FSDP, remat and two microbatches. `even` has none of them."""
    kind, is_odd = RECIPES[recipe][0], variant == "odd"
    changes = {"batch_size": 8, "steps": 4, "dtype": "auto", "fsdp": is_odd, "remat": is_odd}
    changes |= {"microbatches": 1 + is_odd, "weights": str(weights_directory / kind) if kind else ""}
    stride = {"detr": 32, "timm": 8, None: 8}.get(kind, 16)
    changes["image_size"] = stride * (5 if is_odd != (kind == "vit") else 4)  # A class token changes the parity.
    changes["model.queries" if recipe.startswith("detr") else "model.max_objects"] = 7 if is_odd else 8
    if kind in ("official_resnet", "official_vit"):
        return changes | OFFICIAL_TRANSFORMERS | {"model.backbone": {"blocks": (1, 1, 1), "width": 4}}
    if kind == "vit":
        return changes | {"model.decoder": tiny.TRANSFORMER, "preprocessing.resize": "square"}
    if kind != "detr":
        changes["model"] = {
            "backbone": {"blocks": (1, 1), "width": 8},
            "encoder": tiny.TRANSFORMER,
            "decoder": tiny.TRANSFORMER,
        }
    return changes | {"preprocessing.max_aspect": 1.0}


def write_starting_weights(directory, reference):
    import transformers

    for kind, blocks in (("timm", (1, 1)), ("detr", (1, 1, 1, 1))):
        spec = tiny.make_task("detr", COCO_CLASSES, model__backbone__norm="frozen", model__backbone__blocks=blocks).spec
        detr = Detector(tiny.get_method("detr"), spec, tiny.make_random_variables(spec))
        if kind == "detr":
            detr.export(directory / kind, "transformers")
            continue
        tensors, prefix = convert_to_state_dict(detr.variables, timm=True), "model.backbone.conv_encoder.model."
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        (directory / kind).mkdir()
        safetensors.numpy.save_file(tensors, directory / kind / "model.safetensors")
        config = {"architecture": "resnet50", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
        (directory / kind / "config.json").write_text(json.dumps(config))

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(directory / "vit")

    (directory / "official_vit").symlink_to(reference / "pix2seq_official/vit")
    # The official C4 checkpoint, cut to the first block of each stage, which compiles in a fraction of the time.
    method = tiny.get_method("pix2seq")
    pretrained = read_weights(reference / "pix2seq_official/resnet_c4", method.import_official)
    pretrained.architecture["backbone"]["blocks"] = (1, 1, 1)
    variables = {
        name: value for name, value in pretrained.variables.items() if "_block" not in name or "_block0" in name
    }
    for name, content in encode_model_files(restore_spec(method, pretrained), variables).items():
        write_atomic(directory / "official_resnet" / name, content)


@pytest.fixture(scope="module")
def weights_directory(reference, tmp_path_factory):
    write_starting_weights(directory := tmp_path_factory.mktemp("weights"), reference)
    return directory


@pytest.fixture(scope="module")
def get_results(weights_directory, tmp_path_factory):
    """Returns a function from a detector to its cases' results. One process for each device count computes them."""

    @functools.cache
    def compute_results(detector):
        directory, results = tmp_path_factory.mktemp("recipes"), {}
        paths, cases = (directory / "cases.json", directory / "results.json"), {}
        for recipe, variant, hardware, device_count in list_cases():
            if recipe.startswith(detector):
                changes = make_changes(recipe, variant, weights_directory)
                cases[f"{recipe} {variant} {hardware}"] = hardware, device_count, recipe.partition("+")[0], changes
        paths[0].write_text(json.dumps(cases))
        command = [tiny.ROOT / "tests/support/run_recipes.py", *paths]
        for device_count in (1, 4):
            tiny.wait_for_exit(
                tiny.start_process(
                    command,
                    device_count,
                    XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE",
                ),
                timeout=1500,
            )
            results |= json.loads(paths[1].read_text())
        return results

    return compute_results


@pytest.mark.parametrize(
    ("recipe", "variant", "hardware", "device_count"),
    [pytest.param(*case, marks=pytest.mark.xdist_group(f"recipes_{case[0].split('/')[0]}")) for case in list_cases()],
)
def test_training_step_and_prediction_match_float32(get_results, recipe, variant, hardware, device_count):
    results = get_results(recipe.split("/")[0])
    actual, expected = (results[f"{recipe} {variant} {name}"] for name in (hardware, "t4"))
    assert "error" not in actual, actual["error"]
    assert actual["dtype"] == ("float32" if hardware == "t4" else "bfloat16")
    assert (actual["sharded_count"] > 0) == (variant == "odd" and device_count == 4)

    # DETR's COCO recipes train with attention dropout, which JAX's public cuDNN attention lacks.
    assert bool(actual["training_kernels"]) == (hardware == "ampere" and not recipe.startswith("detr/coco"))
    assert bool(actual["prediction_kernels"]) == (hardware == "ampere")
    rows_per_device = 8 // (device_count * (2 if variant == "odd" else 1))
    assert all(query_shape[0] == rows_per_device for query_shape, _ in actual["training_kernels"])

    assert actual["loss"] == pytest.approx(expected["loss"], rel=0.005)
    error = np.linalg.norm(np.subtract(actual["gradient"], expected["gradient"]))
    assert error < MAX_GRADIENT_ERROR * np.linalg.norm(expected["gradient"])
    assert np.isfinite(np.concatenate(actual["scores"])).all()
    assert any(actual["scores"]) == (recipe != "pix2seq/finetune")  # Its bridge starts by reporting no objects.
    if recipe.startswith("detr"):  # Rounding can change the tokens that Pix2Seq samples.
        np.testing.assert_allclose(actual["scores"], expected["scores"], atol=0.01)


def test_every_shipped_config_is_listed():
    shipped = {f"{detector}/{name}" for detector in tiny.DETECTORS for name in list_config_names(detector)}
    assert shipped == {recipe.partition("+")[0] for recipe in RECIPES}
