"""Runs a predictor on a split, and scores its detections."""

from collections.abc import Sequence
from typing import Any

from common import hosts
from common.data.class_names import join_classes, list_unmatched_classes
from common.data.provenance import Provenance
from common.data.records import Record
from common.errors import UserError
from common.evaluation.coco_metrics import compute_coco_metrics
from common.evaluation.results import Evaluation
from common.inference.batching import stream_detections
from common.inference.host_shards import HostResults, get_host_indices, merge_host_results
from common.inference.predictor import Predictor
from common.spec import Classes
from common.system.logging import make_progress_bar


def evaluate_records(
    predictor: Predictor, records: Sequence[Record], classes: Classes, provenance: Provenance | None
) -> Evaluation:
    """Returns the detections and the content of `metrics.json`, on every host.

    `classes` are the dataset's. `provenance` identifies the images that the model was trained and validated on.
    """
    detections = detect_records(predictor, records, classes)
    metrics = hosts.run_on_primary(lambda: compute_coco_metrics(records, classes, detections)) | {
        "trained_on_images": provenance and sum(map(provenance.was_trained_on, records)),
        "validation_images": provenance and sum(record.digest in provenance.held_out for record in records),
        "unmatched_classes": list_unmatched_classes(predictor.spec.classes, classes),
    }
    return Evaluation(records, classes, detections, metrics)


def detect_records(predictor: Predictor, records: Sequence[Record], classes: Classes) -> list[dict[str, Any]]:
    """Returns the COCO results of all `records` with no threshold, on every host. Each host runs one shard.

    The model's classes are joined by name to the dataset's `classes`, and detections of any other class are dropped.
    """
    model_classes = predictor.spec.classes
    category_by_model_id = {
        model_id: {"category_id": classes.ids[class_index], "name": classes.names[class_index]}
        for model_id, class_index in zip(model_classes.ids, join_classes(model_classes, classes), strict=True)
        if class_index is not None
    }
    host_indices = get_host_indices(len(records))
    shard = [records[index] for index in host_indices]
    results: HostResults = []
    with make_progress_bar("Evaluating", len(shard), unit="image") as progress_bar:
        for shard_index, detections in stream_detections(predictor, [record.picture for record in shard]):
            if isinstance(detections, UserError):
                raise detections
            record = shard[shard_index]
            entries = [
                entry | category_by_model_id[entry["category_id"]]
                for entry in detections.to_coco(record.image_id, record.file_name)
                if entry["category_id"] in category_by_model_id
            ]
            results.append((host_indices[shard_index], entries))
            progress_bar.update()
    return merge_host_results(hosts.all_gather(results))
