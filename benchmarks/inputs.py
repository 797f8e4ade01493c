"""Generates the benchmarks' inputs: labeled images, and a DETR-R50 with random weights.

The PyTorch processes import this module too, so it imports JAX only inside the function that needs it.
"""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

# COCO's most common (width, height), at about their frequencies.
SIZES = [(640, 480), (640, 427), (480, 640), (640, 480), (640, 426), (500, 375), (427, 640), (640, 360), (612, 612)]
OBJECTS_PER_IMAGE = 7


def generate_jpeg(size: tuple[int, int], rng: np.random.Generator) -> bytes:
    """Returns a JPEG of (width, height) `size`. Its noise makes the file about as large as one of COCO's."""
    background = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pixels = np.asarray(background) + rng.integers(-16, 17, (size[1], size[0], 1), np.int16)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=92)
    return buffer.getvalue()


def write_dataset(
    directory: Path,
    image_count: int,
    sizes: Sequence[tuple[int, int]] = SIZES,
    objects_per_image: int = OBJECTS_PER_IMAGE,
) -> Path:
    """Writes a COCO dataset of 80 classes whose images cycle through `sizes`, and returns `directory`."""
    rng, images = np.random.default_rng(0), []
    annotations: list[dict] = []
    directory.mkdir(parents=True)
    jpegs = [generate_jpeg(size, rng) for size in sizes]
    for index in range(image_count):
        width, height = size = sizes[index % len(sizes)]
        (directory / f"{index:05}.jpg").write_bytes(jpegs[index % len(sizes)])
        images.append({"id": index, "file_name": f"{index:05}.jpg", "width": width, "height": height})
        for box in (rng.uniform(0.05, 0.5, (objects_per_image, 4)) * np.tile(size, 2)).tolist():
            annotation = {"image_id": index, "category_id": int(rng.integers(80)), "bbox": box}
            annotations.append({"id": len(annotations), **annotation})
    categories = [{"id": class_id, "name": f"class {class_id}"} for class_id in range(80)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "annotations.json").write_text(json.dumps(coco))
    return directory


def generate_pixels(batch_size: int, height: int = 800, width: int = 1333) -> np.ndarray:
    """Returns distinct uint8 images of shape (batch_size, height, width, 3)."""
    image = np.asarray(Image.open(io.BytesIO(generate_jpeg((width, height), np.random.default_rng(1)))))
    return np.stack([np.roll(image, 50 * index, 1) for index in range(batch_size)])


def write_detr(directory: Path) -> None:
    """Writes a random DETR-R50 in transformers' format, which both implementations load."""
    import detr_jax
    from common.detector import Detector
    from common.model_factory import create_spec, initialize_variables
    from common.spec import Classes
    from detr_jax.method import METHOD

    classes = Classes(tuple(range(80)), tuple(f"class {class_id}" for class_id in range(80)))
    spec = create_spec(METHOD, detr_jax.load_config("coco_r50"), None, classes, OBJECTS_PER_IMAGE)
    variables = initialize_variables(METHOD, spec, 0)
    variables |= {name: value + 0.2 for name, value in variables.items() if name.endswith("conv3/scale")}
    Detector(METHOD, spec, variables).export(directory, "transformers")
