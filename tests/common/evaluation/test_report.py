import dataclasses
import html.parser
import json

import pytest
import random_models as models
import tiny
from evaluation_data import BOX_A, BOX_B, BOX_C, make_detection, make_record

from common.data.shapes import Shapes
from common.evaluation.coco_metrics import compute_coco_metrics
from common.evaluation.matching import match_detections
from common.evaluation.report.analysis import compute_confusion_matrix
from common.evaluation.report.page import render_report
from common.spec import Classes
from common.training.history import read_history

CLASSES = Classes((1, 2, 3), ("猫", "<script>alert(1)</script>", '" onload="{{ title }}'))


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.attributes, self.text_nodes = [], [], []
        self.feed(content.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text_nodes.append(data)


def test_report_counts_errors_escapes_names_and_is_self_contained():
    records = [dataclasses.replace(record, file_name=f"<img src=x>{record.image_id}.png") for record in Shapes(1, 6)[:]]
    detections = [
        make_detection(box, 0.75, record.image_id, CLASSES.ids[label])
        for record in records
        for box, label in zip(record.boxes.tolist(), record.labels, strict=True)
    ]
    object_count, missed = len(detections), detections.pop()
    detections.append(detections[0] | {"bbox": [0, 0, 2, 2], "score": 0.25})
    metrics = compute_coco_metrics(records, CLASSES, detections)
    page = ParsedPage(render_report("<b>", records, CLASSES, detections, metrics, threshold=0.5, caveats=["<i>"]))

    text = "".join(page.text_nodes)
    assert f"precision 1.000, recall {(object_count - 1) / object_count:.3f}" in text
    assert "1 of the images have a missed object" in text
    assert {"<b>", "<i>", f"<img src=x>{missed['image_id']}.png", *CLASSES.names} <= set(page.text_nodes)
    assert "script" not in page.tags and "onload" not in dict(page.attributes)
    assert all(value.startswith("data:") for name, value in page.attributes if name in ("src", "href"))
    assert [value for name, value in page.attributes if name == "id"] == ["classes", "confusions"]


@pytest.mark.parametrize(
    ("max_classes", "expected"),
    [
        (3, ([0, 1, 2], 0, [[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 1, 0]])),
        (1, ([2], 2, [[0, 0, 1], [1, 1, 0], [1, 0, 0]])),
    ],
)
def test_confusion_matrix_merges_the_classes_with_the_fewest_errors(max_classes, expected):
    records = [make_record([BOX_A, BOX_B, BOX_C], labels=[0, 1, 2])]
    detections = [
        make_detection(BOX_A, category_id=1),
        make_detection(BOX_B, category_id=3),
        make_detection([90, 90, 99, 99], category_id=3),
    ]
    matches = match_detections(records, CLASSES, detections, is_class_agnostic=True)
    actual = compute_confusion_matrix(matches, max_classes)
    assert (actual.labels, actual.other_class_count, actual.counts.tolist()) == expected


def test_run_with_large_images_and_chinese_names_writes_the_report_and_tensorboard_events(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    data, run = tmp_path / "数据", tmp_path / "run"
    data.mkdir()
    (data / "classes.txt").write_text("猫\n狗\n", "utf-8")
    for index in range(3):
        models.make_image(400, 400 + index).resize((400, 400)).save(data / f"{index}.png")
        (data / f"{index}.txt").write_text(f"{index % 2} 0.5 0.5 0.4 0.4\n")
    original_files = {path: path.read_bytes() for path in data.iterdir()}
    detector = tiny.get_package("pix2seq").train(tiny.make_config("pix2seq"), data=data, workdir=run)
    assert detector.classes.names == ("猫", "狗")
    assert "Caching downscaled copies of 3 large images" in capsys.readouterr().out
    assert not (run / "shrunk_pictures").exists()
    assert {path: path.read_bytes() for path in data.iterdir()} == original_files

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    [loss_tag] = [tag for tag in events.Tags()["scalars"] if tag.split("/")[-1] == "loss"]
    expected = [(line["step"], pytest.approx(line["loss"])) for line in read_history(run / "metrics.jsonl")]
    assert [(event.step, event.value) for event in events.Scalars(loss_tag)] == expected
    assert len(EventAccumulator(str(run / "tensorboard/pictures")).Reload().Images("validation/detections")) == 1
    assert {"Training", "猫", "Confusion matrix"} <= set(ParsedPage((run / "report.html").read_bytes()).text_nodes)
    assert list(json.loads((run / "eval/metrics.json").read_bytes())["per_class"]) == ["猫", "狗"]
