"""Writes small datasets in each format. An object is (label, x0, y0, x1, y1) in pixels."""

import json
import os
import zlib
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from common.data.sources import open_dataset
from common.data.validation.checks import inspect_dataset, validate_dataset

NAMES = ("cat", "dog")
CAT = (0, 10, 20, 30, 40)
DOG = (1, 40, 5, 70, 25)
SIZE = (80, 60)


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_image(path, size=SIZE, orientation=None):
    """Writes a random image and returns `path`. `size` is the stored width and height; `orientation` the EXIF tag."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    seed = zlib.crc32(os.fsencode("/".join(path.parts[-3:])))  # Differs between splits and names.
    noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8))
    noise.resize(size).save(path, **({"exif": exif} if orientation else {}))
    return path


def make_coco_content(images, names=NAMES, ids=None, sizes=None):
    """Returns the content of a COCO file. `images` maps file names to objects, and `sizes` to (width, height)."""
    ids = ids or range(1, len(names) + 1)
    content = {"images": [], "annotations": [], "categories": []}
    content["categories"] = [{"id": id, "name": name} for id, name in zip(ids, names, strict=True)]
    for index, (name, objects) in enumerate(images.items(), 1):
        width, height = (sizes or {}).get(name, SIZE)
        content["images"].append({"id": index, "file_name": name, "width": width, "height": height})
        for label, x0, y0, x1, y1 in objects:
            entry = {"image_id": index, "category_id": ids[label], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            content["annotations"].append({"id": len(content["annotations"]) + 1, **entry})
    return content


def write_coco(path, images, **options):
    return write_file(path, json.dumps(make_coco_content(images, **options)))


def write_voc(path, objects, names=NAMES, size=SIZE, file_name="", extra=""):
    """Writes a VOC file and returns `path`. `extra` is XML to insert in each <object>."""
    object_xml = "".join(
        f"<object><name>{escape(names[label])}</name>{extra}<bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for label, x0, y0, x1, y1 in objects
    )
    size_xml = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return write_file(
        path, f"<annotation><filename>{escape(file_name)}</filename>{size_xml}\n{object_xml}</annotation>"
    )


def write_yolo(path, objects, size=SIZE):
    width, height = size
    rows = [
        (label, (x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height)
        for label, x0, y0, x1, y1 in objects
    ]
    return write_file(path, "".join(" ".join(map(str, row)) + "\n" for row in rows))


def load_dataset(path, **options):
    """Returns the dataset with all of its splits validated."""
    dataset = open_dataset(path, **options)
    return validate_dataset(dataset, list(dataset.splits))


def list_objects(record):
    return [(int(label), *box.round(2).tolist()) for label, box in zip(record.labels, record.boxes, strict=True)]


def get_contents(path, **options):
    """Returns the objects of each image, by split."""
    return {
        name: [list_objects(record) for record in records]
        for name, records in load_dataset(path, **options).splits.items()
    }


def list_problems(path, *, fatal):
    """Returns the messages of the errors if `fatal` is true, or else of the warnings."""
    dataset = open_dataset(path)
    return [
        str(problem) for problem in inspect_dataset(dataset, list(dataset.splits)).problems if problem.fatal == fatal
    ]
