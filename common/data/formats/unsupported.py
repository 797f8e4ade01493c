"""Recognizes annotation formats that have no reader, so that they are not mistaken for a corrupt supported one."""

import os
import re

from common.data.discovery.annotation_files import read_prefix
from common.data.formats.coco_files import is_coco_file

_NUMBER = rb"-?\d[\d.]*"
# By suffix: each format's name, and a pattern for the first 4 kB of its files.
_SIGNATURES = {
    ".txt": {
        "DOTA": rb"(?m)^(%s ){8}[A-Za-z]\S*( \d)?\s*$" % _NUMBER,
        "KITTI": rb"\A[A-Za-z_]+( %s){14}" % _NUMBER,
        "Keras YOLO": rb"(?m)^[^\n]+\.\w{3,4} (%s,){4}\d+" % _NUMBER,
        "MOT or VisDrone": rb"\A(%s, ?){7}" % _NUMBER,
    },
    ".json": {
        "labelme": rb'"shapes"\s*:\s*\[\s*\{',
        "CreateML": rb'\A\W*\[[^\]]*"coordinates"\s*:',
        "Label Studio JSON": rb'"rectanglelabels"',
        "VGG Image Annotator": rb'"shape_attributes"',
    },
    ".jsonl": {"Hugging Face metadata.jsonl": rb'"file_name"'},
    ".xml": {"CVAT XML": rb"(?s)<annotations>.*<(version|image)\b"},
    ".csv": {"CSV": rb"(?i)\A[^\n]*(x_?min|\bx1\b|bbox)"},
}


def detect_unsupported_format(path: str) -> str | None:
    """Returns the name of the file's format, if it is a known one without a reader."""
    if not (signatures := _SIGNATURES.get(os.path.splitext(path)[1].lower())):
        return None
    prefix = read_prefix(path, 4096)
    name = next((name for name, pattern in signatures.items() if re.search(pattern, prefix)), None)
    return None if name and is_coco_file(path) else name  # A converter may have kept the keys of its source format.
