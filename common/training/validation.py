"""Evaluates a run's weights on its validation split, and saves the best as the run's model."""

from collections.abc import Sequence
from typing import Any

from common import hosts
from common.data.provenance import Provenance
from common.data.records import Record
from common.evaluation.matching import DEFAULT_THRESHOLD, find_best_threshold
from common.evaluation.report.previews import PreviewRenderer
from common.evaluation.results import Evaluation, log_scores, render_evaluation
from common.inference.evaluate import evaluate_records
from common.inference.predictor import Predictor
from common.method import Method, Task
from common.nn.variables import Variables
from common.system.files import read_json, write_atomic
from common.system.logging import logger
from common.training import tensorboard
from common.training.history import read_history
from common.training.run_directory import RunDirectory
from common.weights.model_directory import encode_model_files
from common.weights.tensors import read_tensors


class Validator:
    """Scores `records` with the model of `task`, and writes the results to `run`."""

    def __init__(
        self, method: Method, task: Task, run: RunDirectory, records: Sequence[Record], provenance: Provenance
    ) -> None:
        self._spec, self._settings = task.spec, task.settings
        self._run, self._records, self._provenance = run, records, provenance
        self._predictor = Predictor(method, task.spec, task.settings.dtype, None, task.settings.seed)
        trained_count = sum(map(provenance.was_trained_on, records))
        self.caveat = f" (trained on {trained_count:,} of these {len(records):,} images)" if trained_count else ""

    def evaluate(self, step: int, variables: Variables) -> dict[str, Any]:
        """Returns the scores of `variables`, which become the run's model unless it has a better one."""
        evaluation = self._score_variables(variables)
        scores = {name: evaluation.metrics[name] for name in ("AP", "AP50", "AP75")}
        hosts.run_on_primary(lambda: self._write_step_results(step, variables, evaluation, scores))
        return scores

    def write_final_results(self) -> None:
        """Evaluates the run's model into `run.eval`, whose metrics.json marks the run as finished."""
        evaluation = self._score_variables(read_tensors(self._run.model))
        hosts.run_on_primary(lambda: self._write_report(evaluation))

    def _score_variables(self, variables: Variables) -> Evaluation:
        self._predictor.set_variables(variables)
        evaluation = evaluate_records(self._predictor, self._records, self._spec.classes, self._provenance)
        self._predictor.release_variables()  # Training needs the device memory.
        return evaluation

    def _write_step_results(
        self, step: int, variables: Variables, evaluation: Evaluation, scores: dict[str, Any]
    ) -> None:
        classes, detections, config_path = self._spec.classes, evaluation.detections, self._run.model / "config.json"
        threshold = find_best_threshold(self._records, classes, detections)
        # The model directory stores its own score, so no order of kills and resumes lets a worse model replace it.
        keeps_best = self._settings.keep == "best" and config_path.exists()
        best_ap = read_json(config_path)["validation"]["AP"] if keeps_best else 0
        if (scores["AP"] or 0) >= (best_ap or 0):
            files = encode_model_files(self._spec, variables, threshold, self._provenance, {"step": step, **scores})
            for name, content in files.items():
                write_atomic(self._run.model / name, content)
        previews = PreviewRenderer(classes, detections, threshold or DEFAULT_THRESHOLD, self._settings.font)
        tensorboard.write_image(self._run.tensorboard, step, previews.draw_samples(self._records))

    def _write_report(self, evaluation: Evaluation) -> None:
        run, model_config = self._run, read_json(self._run.model / "config.json")
        log_scores(evaluation.metrics)
        step, threshold = model_config["validation"]["step"], model_config["threshold"] or DEFAULT_THRESHOLD
        title = f"{run.path.name}: {self._spec.detector} at step {step:,}, on the validation split"
        history = read_history(run.metrics)
        files = render_evaluation(evaluation, threshold, self._settings.font, title=title, history=history)
        for name, content in files.items():
            write_atomic(run.report if name == run.report.name else run.eval / name, content)
        logger.info(f"Open {run.report} in a browser for curves, confusions and the worst images.")
