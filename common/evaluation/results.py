"""Presents an evaluation: its scores and their caveats in the log, and its output files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from common.data.records import Record
from common.errors import format_list
from common.evaluation.coco_metrics import CocoDetection
from common.evaluation.report.page import render_report
from common.evaluation.report.previews import PreviewRenderer
from common.images.encoding import encode_image
from common.spec import Classes
from common.system.files import encode_json
from common.system.logging import logger

EVALUATION_FILES = ("detections.json", "detections.jpg", "report.html", "metrics.json")


class Evaluation(NamedTuple):
    """A model's detections on `records`, in the ids of the dataset's `classes`, and the content of `metrics.json`."""

    records: Sequence[Record]
    classes: Classes
    detections: list[CocoDetection]
    metrics: dict[str, Any]


def format_scores(metrics: Mapping[str, Any]) -> str:
    """Returns a summary such as "AP 0.444, AP50 0.650"."""
    scores = {name: "undefined" if metrics[name] is None else f"{metrics[name]:.3f}" for name in ("AP", "AP50")}
    return ", ".join(f"{name} {score}" for name, score in scores.items())


def list_caveats(metrics: Mapping[str, Any]) -> list[str]:
    """Returns a sentence for each reason why the scores differ from the model's accuracy on new images."""
    caveats, unmatched_classes = [], metrics["unmatched_classes"]
    if image_count := metrics["trained_on_images"]:
        caveats.append(
            f"The model trained on {image_count:,} of these {metrics['images']:,} images, or on copies of them, so the "
            "scores are higher than on new images."
        )
    if names := unmatched_classes["data"]:
        caveats.append(f"Dataset classes that the model lacks, whose objects score 0: {format_list(names, 100)}.")
    if names := unmatched_classes["model"]:
        caveats.append(f"Model classes that the dataset lacks, which are not scored: {format_list(names, 100)}.")
    return caveats


def log_scores(metrics: Mapping[str, Any]) -> None:
    """Logs AP, AP50, the image count and the caveats."""
    logger.info("\n".join([f"{format_scores(metrics)} on {metrics['images']:,} images.", *list_caveats(metrics)]))


def render_evaluation(
    evaluation: Evaluation, threshold: float, font: str, *, title: str, history: Sequence[Mapping[str, Any]] = ()
) -> dict[str, bytes]:
    """Returns the content of each of `EVALUATION_FILES` by name, in that order. The arguments are `render_report`'s."""
    records, classes, detections, metrics = evaluation
    caveats = list_caveats(metrics)
    if image_count := metrics["validation_images"]:
        caveats.append(
            f"{image_count:,} of these images are validation images, which selected the model's weights and threshold."
        )
    if metrics["trained_on_images"] is None:
        caveats.append("These weights do not record which images they trained on.")
    contents = (
        encode_json(detections, indent=None),
        encode_image(PreviewRenderer(classes, detections, threshold, font).draw_samples(records)),
        render_report(title, *evaluation, threshold=threshold, caveats=caveats, history=history, font=font),
        encode_json(metrics),
    )
    return dict(zip(EVALUATION_FILES, contents, strict=True))
