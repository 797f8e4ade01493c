"""Computes the data of each section of the report, and renders it with the template `page.html`."""

import base64
import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from PIL import Image

from common.data.records import Record
from common.errors import format_list
from common.evaluation.coco_metrics import CocoDetection, get_class_ap
from common.evaluation.matching import ImageMatches, Ranking, match_detections, rank_detections
from common.evaluation.report.analysis import ImageErrors, compute_confusion_matrix, list_image_errors
from common.evaluation.report.charts import COLOR_COUNT, Series, make_line_chart, make_sparkline
from common.evaluation.report.previews import PreviewRenderer
from common.images.encoding import encode_image
from common.spec import Classes

MAX_TABLE_CLASSES = 300
MAX_MATRIX_CLASSES = 20
MAX_WORST_IMAGES = 12
_CURVE_SAMPLES = np.linspace(0, 1, 101)  # The recalls or thresholds at which a curve is evaluated.

_Context = dict[str, Any]  # Template variables.


def render_report(
    title: str,
    records: Sequence[Record],
    classes: Classes,
    detections: list[CocoDetection],
    metrics: Mapping[str, Any],
    *,
    threshold: float,
    caveats: Sequence[str] = (),
    history: Sequence[Mapping[str, Any]] = (),
    font: str = "",
) -> bytes:
    """Returns the content of `report.html`.

    Args:
        metrics: The result of `compute_coco_metrics` for `records`, `classes` and `detections`.
        threshold: The minimum score of the detections in the error analysis and the previews.
        caveats: Sentences to show above the scores.
        history: The lines of a run's `metrics.jsonl`. If it is empty, the page has no training curves.
        font: The font file for the previews' labels, or "" for the default font.
    """
    matches = match_detections(records, classes, detections)
    overall_ranking, class_rankings = rank_detections(matches)
    class_rankings = {label: ranking for label, ranking in class_rankings.items() if ranking.object_count}
    kept_detections = [detection for detection in detections if detection["score"] >= threshold]
    class_agnostic_matches = match_detections(records, classes, kept_detections, is_class_agnostic=True)
    image_errors = list_image_errors(matches, threshold)
    renderer = PreviewRenderer(classes, kept_detections, threshold, font)
    page = _render_template(
        title=title,
        caveats=caveats,
        metrics=metrics,
        threshold=threshold,
        image_count=len(records),
        object_count=overall_ranking.object_count,
        class_count=len(classes),
        training=_build_training_charts(history) if history else None,
        curves=_build_precision_recall_charts(overall_ranking, class_rankings, classes, threshold),
        class_table=_build_class_table(class_rankings, classes, metrics["per_class"], threshold),
        confusion=_build_confusion_table(class_agnostic_matches, classes),
        error_image_count=len(image_errors),
        worst_images=[_build_error_previews(errors, renderer) for errors in image_errors[:MAX_WORST_IMAGES]],
    )
    return page.encode(errors="replace")  # A file name need not be valid Unicode.


def _render_template(**context: Any) -> str:
    import jinja2  # Imported here to shorten the start-up of commands that write no report.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,  # Class and file names come from the dataset, and must never be parsed as markup.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(format_score=_format_score, format_count="{:,}".format, format_list=format_list)
    return environment.get_template("page.html").render(context)


def _format_score(score: float | None) -> str:
    return "\N{EN DASH}" if score is None or math.isnan(score) else f"{score:.3f}"


def _sort_labels_by_frequency(labels: Sequence[int], class_rankings: Mapping[int, Ranking]) -> list[int]:
    return sorted(labels, key=lambda label: -class_rankings[label].object_count)


def _build_training_charts(history: Sequence[Mapping[str, Any]]) -> _Context:
    steps = [line["step"] for line in history]

    def list_series(names: Sequence[str]) -> list[Series]:
        return [Series(name, steps, [line.get(name, math.nan) for line in history]) for name in names]

    loss_names = sorted({name for line in history for name in line if name.startswith("loss")})
    if len(loss_names) <= 2:  # A single term equals the total.
        loss_names = ["loss"]
    return {
        "loss_chart": make_line_chart(list_series(loss_names)),
        "ap_chart": make_line_chart(list_series(["AP", "AP50", "AP75"])),
    }


def _build_precision_recall_charts(
    overall_ranking: Ranking, class_rankings: Mapping[int, Ranking], classes: Classes, threshold: float
) -> _Context:
    labels = _sort_labels_by_frequency(list(class_rankings), class_rankings)[: COLOR_COUNT - 1]
    rankings = [(classes.names[label], class_rankings[label]) for label in labels]
    if len(rankings) != 1:
        rankings.insert(0, ("all classes", overall_ranking))
    recall_series = [
        Series(name, _CURVE_SAMPLES, ranking.interpolate_precision(_CURVE_SAMPLES)) for name, ranking in rankings
    ]
    curves = overall_ranking.compute_precision_recall_f1(_CURVE_SAMPLES)
    threshold_series = [
        Series(name, _CURVE_SAMPLES, curve)
        for name, curve in zip(("F1", "recall", "precision"), curves[::-1], strict=True)
    ]
    precision, recall, f1 = overall_ranking.compute_precision_recall_f1(threshold)
    return {
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "has_omitted_classes": len(labels) < len(class_rankings),
        "recall_chart": make_line_chart(recall_series, min_y_limit=1),
        "threshold_chart": make_line_chart(threshold_series, min_y_limit=1, marker_x=threshold),
    }


def _build_class_table(
    class_rankings: Mapping[int, Ranking], classes: Classes, per_class: dict[str, float | None], threshold: float
) -> _Context:
    ap_by_label = {label: get_class_ap(per_class, classes, label) or 0 for label in class_rankings}
    labels = sorted(class_rankings, key=ap_by_label.__getitem__)
    frequent_labels = set(_sort_labels_by_frequency(labels, class_rankings)[:MAX_TABLE_CLASSES])

    def build_row(label: int) -> _Context:
        ranking = class_rankings[label]
        precision, recall, _ = ranking.compute_precision_recall_f1(threshold)
        return {
            "name": classes.names[label],
            "object_count": ranking.object_count,
            "ap": ap_by_label[label],
            "precision": precision,
            "recall": recall,
            "sparkline": make_sparkline(ranking.interpolate_precision(_CURVE_SAMPLES[::4])),
        }

    return {
        "rows": [build_row(label) for label in labels if label in frequent_labels],
        "labeled_class_count": len(labels),
        "empty_class_names": [name for label, name in enumerate(classes.names) if label not in class_rankings],
    }


def _build_confusion_table(class_agnostic_matches: Sequence[ImageMatches], classes: Classes) -> _Context:
    matrix = compute_confusion_matrix(class_agnostic_matches, MAX_MATRIX_CLASSES)
    return {
        "names": [classes.names[label] for label in matrix.labels],
        "other_class_count": matrix.other_class_count,
        "counts": matrix.counts.tolist(),
    }


def _build_error_previews(errors: ImageErrors, renderer: PreviewRenderer) -> _Context:
    def build_preview(image: Image.Image, error_labels: Int[np.ndarray, " errors"]) -> _Context:
        name_counts = collections.Counter(renderer.classes.names[label] for label in error_labels).most_common()
        return {
            "jpeg_base64": base64.b64encode(encode_image(image)).decode(),
            "error_count": len(error_labels),
            "error_classes": [f"{name} ({count})" if count > 1 else name for name, count in name_counts],
        }

    return {
        "file_name": errors.record.file_name,
        "labels": build_preview(renderer.draw_labels(errors.record), errors.false_negatives),
        "detections": build_preview(renderer.draw_detections(errors.record), errors.false_positives),
    }
