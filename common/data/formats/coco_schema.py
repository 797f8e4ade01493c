"""Parses the JSON of one COCO annotation file, and its entries."""

import json
import math
from typing import Annotated, Any

import msgspec

from common.data.discovery.annotation_files import NOT_UTF8, AnnotationFileError, read_bytes
from common.data.formats.builder import LabeledObject
from common.data.formats.values import Box, compute_enclosing_box, parse_flag, parse_number
from common.errors import UserError
from common.system.limits import MAX_PIXELS

_PixelCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_PIXELS)]


# Fields are `Any`, so that an invalid entry is reported by its index and the others are still read.
class CocoImage(msgspec.Struct, gc=False):
    id: Any = None
    file_name: Any = None
    coco_url: Any = None
    height: Any = None
    width: Any = None


class CocoAnnotation(msgspec.Struct, gc=False):
    id: Any = None
    image_id: Any = None
    category_id: Any = None
    bbox: Any = None
    area: Any = None
    iscrowd: Any = 0
    attributes: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # Parsing polygons is most of the time and memory of `json.load`.


class CocoCategory(msgspec.Struct):
    id: int | float | str
    name: str | int | float


class CocoFile(msgspec.Struct):
    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation] | msgspec.UnsetType | None = msgspec.UNSET


class _RunLengthMask(msgspec.Struct):
    size: tuple[_PixelCount, _PixelCount]
    counts: str | list[_PixelCount]


def parse_file(path: str) -> CocoFile:
    """Returns the content of a file. Raises `AnnotationFileError` if it is not JSON with COCO's lists."""
    content = read_bytes(path)
    try:
        try:
            return msgspec.json.decode(content, type=CocoFile)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            # The slower standard parser reports the line of a syntax error, and accepts the NaN that Python writes.
            return msgspec.json.decode(msgspec.json.encode(json.loads(content)), type=CocoFile)
    except msgspec.ValidationError as error:
        expected = 'an object with the lists "images", "annotations" and "categories"'
        raise AnnotationFileError(path, f"not COCO annotations ({error}); expected {expected}") from error
    except UnicodeError as error:
        raise AnnotationFileError(path, NOT_UTF8) from error
    except (ValueError, RecursionError) as error:
        reason = f"not valid JSON ({error}); if it is truncated, copy or export it again"
        raise AnnotationFileError(path, reason) from error


def parse_id(value: Any) -> int | str:
    """Returns an id as it is written, except that the 7.0 of a data frame becomes 7."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else str(value)


def get_id_key(value: Any) -> str:
    """Returns the string by which an id is compared, because scripts write 7 in one list and "7" in another."""
    return str(value if type(value) is int else parse_id(value))


def parse_object(annotation: CocoAnnotation, label: int) -> LabeledObject:
    """Returns the object of an annotation, with the class index `label`. Raises `UserError` if a field is invalid."""
    box = _parse_box(annotation)
    try:
        is_crowd = parse_flag(annotation.iscrowd)
        area = math.nan if annotation.area in (None, "", []) else parse_number(annotation.area)
        attributes = annotation.attributes
        if isinstance(attributes, dict) and (degrees := parse_number(attributes.get("rotation") or 0)):
            box = compute_enclosing_box(box, degrees)
    except ValueError as error:
        raise UserError(f"iscrowd must be 0 or 1, and area and rotation must be numbers ({error})") from error
    return LabeledObject(*box, label, is_crowd, False, area)


def _parse_box(annotation: CocoAnnotation) -> Box:
    try:
        if not annotation.bbox:
            return _compute_segmentation_box(annotation.segmentation)
        x, y, width, height = map(parse_number, annotation.bbox if isinstance(annotation.bbox, list) else ())
    except (ValueError, msgspec.DecodeError) as error:
        raise UserError(f"bbox must be four numbers [x, y, width, height], not {annotation.bbox!r:.80}") from error
    return x, y, x + width, y + height


def _compute_segmentation_box(raw_segmentation: msgspec.Raw) -> Box:
    segmentation = msgspec.json.decode(raw_segmentation, type=list[list[float]] | _RunLengthMask, strict=False)
    if isinstance(segmentation, _RunLengthMask):
        return _compute_mask_box(segmentation)
    xs, ys = ([value for polygon in segmentation for value in polygon[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def _compute_mask_box(segmentation: _RunLengthMask) -> Box:
    from faster_coco_eval.core import mask  # Slow to import.

    encoded = msgspec.to_builtins(segmentation) | {"size": list(segmentation.size)}
    is_compressed = isinstance(segmentation.counts, str)
    x, y, width, height = mask.toBbox(encoded if is_compressed else mask.frPyObjects(encoded, *segmentation.size))
    return x, y, x + width, y + height
