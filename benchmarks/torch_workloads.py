"""The PyTorch baselines of `benchmarks.speed`, using transformers and torchvision.

Each `prepare_*` function mirrors the one in `jax_workloads`. Its `variant` is "eager" or "compiled" unless stated.
"""

import itertools
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
import transformers
from PIL import Image
from torchvision import io, tv_tensors
from torchvision.transforms import v2

from benchmarks import inputs

Workload = Callable[[], Any]
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
NORMALIZE = v2.Compose(
    [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
)
PREDICT_SCRIPT = """
import sys, torch, transformers
from PIL import Image
image = Image.open(sys.argv[2])
processor = transformers.DetrImageProcessor.from_pretrained(sys.argv[1])
model = transformers.DetrForObjectDetection.from_pretrained(sys.argv[1]).to(sys.argv[3])
with torch.no_grad():
    outputs = model(**processor(image, return_tensors="pt").to(sys.argv[3]))
print(processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]]))
"""
torch.backends.cudnn.benchmark = True


def get_peak_device_bytes() -> int:
    """Returns the GPU's peak memory, or 0 on a CPU."""
    return torch.cuda.max_memory_allocated() if HAS_GPU else 0


def _load_detr(directory: Path, dtype: str = "float32", **options: Any) -> Any:
    model: Any = transformers.DetrForObjectDetection.from_pretrained(directory / "detr", dtype=dtype, **options)
    return model.to(DEVICE, memory_format=torch.channels_last)


def _generate_images(batch_size: int) -> torch.Tensor:
    return NORMALIZE(torch.from_numpy(inputs.generate_pixels(batch_size)).permute(0, 3, 1, 2))


def _move_to_device(images: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return images.to(DEVICE, dtype, non_blocking=True, memory_format=torch.channels_last)


class _AugmentedDataset(torch.utils.data.Dataset):
    """DETR's official augmentation, on tensors or, as in the official code, on PIL images.

    An index always gives the same output size. `sizes` replaces the random final size of each image.
    """

    def __init__(self, directory: Path, *, use_tensors: bool, sizes: list[list[int]] | None = None) -> None:
        coco = json.loads((directory / "data/annotations.json").read_text())
        self.paths = [directory / "data" / image["file_name"] for image in coco["images"]]
        self.boxes = torch.tensor([entry["bbox"] for entry in coco["annotations"]]).reshape(len(self.paths), -1, 4)
        self.use_tensors, self.sizes = use_tensors, sizes

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        rng, index = random.Random(index), index % len(self.paths)
        path = self.paths[index]
        image = io.decode_image(path) if self.use_tensors else Image.open(path).convert("RGB")
        boxes = tv_tensors.BoundingBoxes(self.boxes[index], format="XYWH", canvas_size=v2.functional.get_size(image))
        sample = v2.RandomHorizontalFlip()(image, boxes)
        if rng.random() < 0.5:
            sample = v2.Resize(rng.choice([400, 500, 600]))(sample)
            sample = v2.RandomCrop([rng.randint(384, min(side, 600)) for side in sample[1].canvas_size])(sample)
        resize = v2.Resize(self.sizes[index]) if self.sizes else v2.Resize(rng.randrange(480, 801, 32), max_size=1333)
        image, boxes = v2.ConvertBoundingBoxFormat("CXCYWH")(resize(sample))
        normalized_boxes = boxes / torch.tensor(boxes.canvas_size[::-1] * 2)
        normalized_boxes = normalized_boxes[(normalized_boxes[:, 2:] > 0).all(1)]
        labels = {"boxes": normalized_boxes, "class_labels": torch.arange(len(normalized_boxes))}
        return NORMALIZE(v2.functional.to_image(image)), labels


def _collate_examples(examples: list[Any]) -> tuple[torch.Tensor, torch.Tensor, list[Any]]:
    """Returns the padded images, their pixel mask and their labels."""
    images, labels = zip(*examples, strict=True)
    size = [max(image.shape[axis] for image in images) for axis in (1, 2)]
    padded, mask = torch.zeros(len(images), 3, *size), torch.zeros(len(images), *size, dtype=torch.bool)
    for index, image in enumerate(images):
        _, height, width = image.shape
        padded[index, :, :height, :width], mask[index, :height, :width] = image, True
    return padded, mask, list(labels)


def _create_trainer(directory: Path, dtype: str, variant: str, *, dynamic: bool) -> Callable[[Iterable[Any]], None]:
    """Returns a function that takes a step on each of its batches. The backbone's stem and first stage are frozen."""
    model = _load_detr(directory, auxiliary_loss=True, attention_dropout=0.0).train()
    for name, parameter in model.named_parameters():
        is_early_layer = any(part in name for part in ("embedder", "stages.0", "model.conv1", "layer1"))
        parameter.requires_grad_(not ("backbone" in name and is_early_layer))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-6, fused=True)
    if variant == "compiled":
        model.model.compile(dynamic=dynamic)

    def run_steps(batches: Iterable[Any]) -> None:
        for images, mask, labels in batches:
            labels = [{key: value.to(DEVICE) for key, value in image_labels.items()} for image_labels in labels]
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
                loss = model(_move_to_device(images), mask.to(DEVICE), labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trainable, 0.1)
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()

    return run_steps


def prepare_training_step(directory: Path, variant: str, dtype: str, batch_size: int, steps: int) -> Workload:
    run_steps = _create_trainer(directory, dtype, variant, dynamic=False)
    dataset = _AugmentedDataset(directory, use_tensors=True)
    mask = torch.ones(batch_size, 800, 1333, dtype=torch.bool, device=DEVICE)
    batch = _move_to_device(_generate_images(batch_size)), mask, [dataset[index][1] for index in range(batch_size)]
    return lambda: run_steps([batch] * steps)


def prepare_file_training(directory: Path, variant: str, dtype: str, batch_size: int, steps: int) -> Workload:
    """Uses the JAX workload's image sizes, shuffled so that they are not grouped by shape."""
    run_steps = _create_trainer(directory, dtype, variant, dynamic=True)
    sizes = json.loads((directory / "sizes.json").read_text())
    loader = torch.utils.data.DataLoader(
        _AugmentedDataset(directory, use_tensors=True, sizes=random.Random(0).sample(sizes, len(sizes))),
        batch_size,
        sampler=itertools.cycle(range(batch_size * steps)),
        collate_fn=_collate_examples,
        num_workers=(os.cpu_count() or 1) if HAS_GPU else 1,
        pin_memory=HAS_GPU,
        multiprocessing_context="fork",
    )
    batches = iter(loader)
    return lambda: run_steps(itertools.islice(batches, steps))


def _optimize_for_inference(model: Any, variant: str, *, dynamic: bool = False) -> Any:
    torch.set_grad_enabled(False)
    if variant == "compiled":
        torch._inductor.config.freezing = True  # Folds batch norm, and packs the weights for oneDNN.
        model.compile(mode="reduce-overhead" if HAS_GPU else None, dynamic=dynamic)
    return model.eval()


def _compute_first_scores(logits: torch.Tensor) -> list[float]:
    return logits[0].float().softmax(-1)[:, :-1].amax(-1).sort().values.tolist()


def prepare_inference(directory: Path, variant: str, dtype: str, batch_size: int) -> Workload:
    model = _optimize_for_inference(_load_detr(directory, dtype), variant)
    images = _move_to_device(_generate_images(batch_size), model.dtype)
    batches = images.split(batch_size if HAS_GPU else 1)  # A CPU is faster with one image at a time.

    def run_inference() -> list[float]:
        scores = [_compute_first_scores(model(batch).logits) for batch in batches]
        return scores[0]

    return run_inference


def prepare_file_inference(directory: Path, variant: str, dtype: str, image_count: int) -> Workload:
    model = _optimize_for_inference(_load_detr(directory, dtype), variant, dynamic=True)
    processor = transformers.DetrImageProcessor.from_pretrained(directory / "detr")
    paths, batch_size = sorted(directory.glob("data/*.jpg"))[:image_count], 16 if HAS_GPU else 1

    def detect_objects() -> list[float]:
        results = []
        for start in range(0, image_count, batch_size):
            images = [io.decode_image(path) for path in paths[start : start + batch_size]]
            batch = processor(images, return_tensors="pt", device=DEVICE)
            outputs = model(_move_to_device(batch["pixel_values"], model.dtype), batch["pixel_mask"])
            results += processor.post_process_object_detection(outputs, 0, [image.shape[1:] for image in images])
        return results[0]["scores"].float().sort().values.tolist()

    return detect_objects


def prepare_decoding(directory: Path, variant: str, dtype: str, batch_size: int) -> Workload:
    """Uses a BART decoder of Pix2Seq-R50's size."""
    sizes: dict[str, Any] = {"vocab_size": 3000, "d_model": 256, "decoder_ffn_dim": 1024, "decoder_attention_heads": 8}
    config = transformers.BartConfig(
        **sizes, encoder_layers=0, decoder_layers=6, forced_eos_token_id=None, eos_token_id=None
    )
    model: Any = transformers.BartForConditionalGeneration(config)
    model = model.to(DEVICE, getattr(torch, dtype)).eval()
    features: Any = torch.randn(batch_size, 400, 256, device=DEVICE, dtype=model.dtype)
    options: dict[str, Any] = {"do_sample": True, "top_p": 0.4, "top_k": 0, "max_new_tokens": 500}
    if variant == "compiled":
        options["cache_implementation"] = "static"
        if not HAS_GPU:  # On a GPU, `generate` compiles the model itself.
            model.forward = torch.compile(model.forward, dynamic=False)

    def generate_tokens() -> None:
        encoder_outputs = transformers.modeling_outputs.BaseModelOutput(features)
        assert model.generate(encoder_outputs=encoder_outputs, **options).cpu().shape == (batch_size, 501)

    return generate_tokens


def prepare_augmentation(directory: Path, variant: str, image_count: int) -> Workload:
    """`variant` is "PIL" or "tensors"."""
    torch.set_num_threads(1)
    dataset = _AugmentedDataset(directory, use_tensors=variant == "tensors")
    starts = range(0, image_count, 2)
    return lambda: len([_collate_examples([dataset[start], dataset[start + 1]])[2] for start in starts])


def prepare_predict_command(directory: Path, variant: str) -> Workload:
    """`variant` is always "script"."""
    command = [sys.executable, "-c", PREDICT_SCRIPT, f"{directory}/detr", f"{directory}/data/00000.jpg", DEVICE]
    return lambda: subprocess.run(command, check=True, capture_output=True).returncode
