"""Reads Pascal VOC XML. Coordinates are used as written, because few tools besides VOC's own count from 1."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from common.data.discovery.annotation_files import AnnotationFileError, read_bytes, read_prefix
from common.data.discovery.image_index import ImageIndex
from common.data.discovery.paths import filter_by_suffix, get_stem, normalize_name
from common.data.formats.builder import TOO_MANY_OBJECTS, DatasetBuilder, LabeledObject
from common.data.formats.pairing import LabelPairing
from common.data.formats.values import compute_enclosing_box, convert_center_box, parse_flag, parse_number
from common.data.formats.voc_splits import read_split_lists
from common.data.records import Dataset
from common.errors import UserError
from common.spec import Classes
from common.system.limits import MAX_OBJECTS
from common.system.logging import make_progress_bar

_ROTATION_PATH = "attributes/attribute[name='rotation']/value"


@dataclasses.dataclass(slots=True)
class _VocFile:
    """The content of one XML file."""

    file_name: str = ""
    height: int = 0
    width: int = 0
    objects: list[tuple[str, LabeledObject]] = dataclasses.field(default_factory=list)  # With their class names.
    errors: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # Entry and message.


def is_voc_file(path: str) -> bool:
    """Returns whether an XML file starts with VOC's root element."""
    return bool(re.search(rb"<annotation[\s>/]|<!DOCTYPE annotation\b", read_prefix(path, 4096)))


def read_voc(root: str, files: Sequence[str], image_index: ImageIndex) -> Dataset:
    """Returns the dataset in the XML files and split lists among `files`, which are below `root`."""
    builder, xml_paths = DatasetBuilder(), filter_by_suffix(files, ".xml")
    contents = {}
    with make_progress_bar("Reading labels", len(xml_paths), unit="file") as progress_bar:
        for path in xml_paths:
            if image_index.has_stem(get_stem(path)) or is_voc_file(path) or len(xml_paths) == 1:
                contents[path] = _parse_file(path)
            else:
                builder.add_warning(path, "XML file that is not Pascal VOC, ignored")
            progress_bar.update()
    names = sorted({name for content in contents.values() for name, _ in content.objects})
    first_spellings: dict[str, str] = {}
    for name in names:  # VOC declares no classes, so a typo creates a new one.
        if (first := first_spellings.setdefault("".join(normalize_name(name).split()), name)) != name:
            builder.add_warning(root, f"the names {first!r} and {name!r} are kept as two classes")
    labels_by_name = {name: label for label, name in enumerate(names)}
    pairing = LabelPairing(root, image_index, {path: content.file_name for path, content in contents.items()}, builder)
    for record, label_path in pairing.add_records(read_split_lists(files, pairing) or pairing.infer_splits()):
        if label_path:
            content = contents[label_path]
            record.height, record.width = content.height, content.width
            record.objects = [item._replace(label=labels_by_name[name]) for name, item in content.objects]
            for entry, message in content.errors:
                record.add_error(entry, message)
    for path in pairing.orphans:
        pairing.report_orphan(path)
    return builder.build_dataset("voc", Classes(tuple(range(1, len(names) + 1)), tuple(names)), root)


def _parse_file(path: str) -> _VocFile:
    try:
        root = _parse_xml(path)
    except AnnotationFileError as error:
        return _VocFile(errors=[("", error.reason)])
    content = _VocFile(_get_text(root, "filename"))
    with contextlib.suppress(UserError):  # Without a size, validation reads it from the image.
        content.height, content.width = round(_get_number(root, "size/height")), round(_get_number(root, "size/width"))
    for number, element in enumerate(root.iter("object"), 1):
        try:
            content.objects.append(_parse_object(element))
        except UserError as error:
            content.errors.append((f"object {number}", str(error)))
    if not content.objects and not content.errors and root.find(".//bndbox") is not None:
        content.errors.append(("", "not Pascal VOC: its boxes are not inside <object> elements"))
    return content


def _parse_xml(path: str) -> Element:
    """Returns the <annotation> element, with all tags in lowercase and without namespaces."""
    content = read_bytes(path)
    if content.count(b"<object") > MAX_OBJECTS:  # Before parsing, whose memory is many times the file's size.
        raise AnnotationFileError(path, TOO_MANY_OBJECTS)
    try:
        root = ElementTree.fromstring(content.lstrip())
    except DefusedXmlException as error:
        reason = "declares XML entities, which are never expanded; remove its DOCTYPE"
        raise AnnotationFileError(path, reason) from error
    except (ParseError, ValueError, LookupError) as error:
        raise AnnotationFileError(path, f"not valid XML ({error}); export it again, with the encoding UTF-8") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise AnnotationFileError(path, f"not Pascal VOC: its root element is <{root.tag}>, not <annotation>")
    return root


def _parse_object(element: Element) -> tuple[str, LabeledObject]:
    """Returns the class name and the object, whose label is assigned once all class names are known."""
    if not (name := _get_text(element, "name")):
        raise UserError("the object has no <name>")
    box_count = len(element.findall("bndbox"))
    if box_count == 0 and element.find("robndbox") is not None:  # roLabelImg's rotated box.
        *center_box, radians = (_get_number(element, f"robndbox/{key}") for key in ("cx", "cy", "w", "h", "angle"))
        box = compute_enclosing_box(convert_center_box(*center_box), math.degrees(radians))
    elif box_count == 1:
        x0, y0, x1, y1 = (_get_number(element, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax"))
        box = x0, y0, x1, y1
    else:
        raise UserError(f"an object needs one <bndbox>, but this {name!r} has {box_count}")
    if _get_text(element, _ROTATION_PATH) and (degrees := _get_number(element, _ROTATION_PATH)):
        box = compute_enclosing_box(box, degrees)
    difficult_text = _get_text(element, "difficult")
    try:
        return name, LabeledObject(*box, label=0, is_difficult=parse_flag(difficult_text))
    except ValueError as error:
        raise UserError(f"<difficult> must be 0 or 1, not {difficult_text!r}") from error


def _get_text(element: Element, xpath: str) -> str:
    return (element.findtext(xpath) or "").strip()


def _get_number(element: Element, xpath: str) -> float:
    text = _get_text(element, xpath)
    try:
        return parse_number(text)
    except ValueError as error:
        raise UserError(f"<{xpath}> must be a number such as 12 or 12.5, not {text!r}") from error
