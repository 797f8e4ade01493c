"""Joins the classes of a model to those of a dataset by name, regardless of their ids."""

import collections
import re
import unicodedata

from common.errors import UserError, format_list
from common.spec import Classes

# From Pascal VOC's class names to COCO's, both normalized.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv", "tv/monitor": "tv"}


def join_classes(model: Classes, data: Classes) -> list[int | None]:
    """Returns, for each class of `model`, the index of the class of `data` with the same name, or None.

    Exact names match first, then normalized names, then synonyms. Raises `UserError` if no class matches.
    """
    labels: list[int | None] = [None] * len(model)
    for get_key in (str, _normalize_class_name, _resolve_synonym):
        unmatched_labels = collections.defaultdict(list)
        for label in _list_unmatched_labels(data, labels):
            unmatched_labels[get_key(data.names[label])].append(label)
        # In reverse, because Roboflow's first class is a placeholder that may have the name of a real class.
        for index in reversed(range(len(model))):
            if labels[index] is None and (candidates := unmatched_labels[get_key(model.names[index])]):
                labels[index] = candidates.pop()
    if all(label is None for label in labels):
        raise UserError(
            "The model and the data share no class name, so nothing can be scored.\n"
            f"  Model: {format_list(model.names, 100)}\n  Data: {format_list(data.names, 100)}\n"
            "Rename the dataset's classes, or train on this dataset first."
        )
    return labels


def list_unmatched_classes(model: Classes, data: Classes) -> dict[str, list[str]]:
    """Returns the names that `join_classes` does not match, under the keys `model` and `data`."""
    labels = join_classes(model, data)
    return {
        "model": [name for name, label in zip(model.names, labels, strict=True) if label is None],
        "data": [data.names[label] for label in _list_unmatched_labels(data, labels)],
    }


def _list_unmatched_labels(classes: Classes, matched_labels: list[int | None]) -> list[int]:
    return sorted(set(range(len(classes))).difference(matched_labels))


def _normalize_class_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _resolve_synonym(name: str) -> str:
    normalized = _normalize_class_name(name)
    return _SYNONYMS.get(normalized, normalized)
