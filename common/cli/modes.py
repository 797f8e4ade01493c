"""The modes that run a model. Each takes the flags and the `--config.KEY` overrides, and returns the exit status."""

import argparse
import logging
import sys

import jax

from common import hosts
from common.api import Api
from common.cli.predict import find_inputs, list_outputs, predict_files
from common.config.inference import InferenceConfig, parse_inference_config
from common.data.sources import list_data_inputs, open_dataset
from common.detector import Detector, load_detector
from common.errors import UserError
from common.evaluation.results import EVALUATION_FILES, log_scores, render_evaluation
from common.images.drawing import require_font
from common.method import Method
from common.runtime import describe_devices
from common.system.logging import logger
from common.system.outputs import OutputDirectory


def run_train(api: Api, flags: argparse.Namespace, overrides: dict[str, str]) -> int:
    """Trains, or resumes the run in `--workdir`."""
    flag_values = {key: getattr(flags, key) for key in ("data", "images", "data_format", "weights")}
    overrides = overrides | {key: value for key, value in flag_values.items() if value is not None}
    config, workdir = api.prepare(flags.config, flags.workdir, overrides)

    from common.training.loop import train  # Slow to import, and no other mode needs it.

    _hide_checkpoint_tracebacks()
    train(api.load_method(flags.config), config, workdir)
    return 0


def _hide_checkpoint_tracebacks() -> None:
    """Configures the command's own process, so that a failed save or restore is reported by one message.

    Orbax logs a traceback for every array, and TensorStore's pending callbacks then raise on a closed event loop.
    """
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda event: logger.debug("Ignored an unraisable exception: %r", event.exc_value)


def run_eval(api: Api, flags: argparse.Namespace, overrides: dict[str, str]) -> int:
    """Writes the metrics, detections and report of `--weights` on a split of `--data`."""
    method = api.load_method(flags.config)
    config = parse_inference_config(method.decoding, overrides)
    input_paths = list_data_inputs(flags.data, flags.output)
    output = OutputDirectory(flags.output, "results", EVALUATION_FILES, inputs=input_paths)
    dataset = open_dataset(flags.data, images=flags.images, data_format=flags.data_format)
    detector = _prepare_detector(method, flags.weights, config)
    threshold = detector.choose_threshold(flags.threshold)
    evaluation = detector.evaluate_dataset(dataset, flags.split, skip_bad_files=config.skip_bad_files)
    if hosts.is_primary_process():
        log_scores(evaluation.metrics)
        title = f"{flags.weights} on {flags.data}" + (f", {flags.split} split" if flags.split else "")
        output.write_files(render_evaluation(evaluation, threshold, config.font, title=title).items())
        logger.info(
            f"Metrics and detections are in {output.path}. Open its report.html for curves and the worst images."
        )
    return 0


def run_predict(api: Api, flags: argparse.Namespace, overrides: dict[str, str]) -> int:
    """Writes the detections and drawings of `--input`. The exit status is 1 if an image was skipped."""
    method = api.load_method(flags.config)
    config = parse_inference_config(method.decoding, overrides)
    paths, attention = find_inputs(flags.input), bool(flags.attention)
    output_names = list_outputs(paths, attention=attention)
    output = OutputDirectory(
        flags.output, "results", output_names, inputs=paths.values(), process_index=jax.process_index()
    )
    detector = _prepare_detector(method, flags.weights, config)
    threshold = detector.choose_threshold(flags.threshold)
    is_complete = predict_files(detector.predictor, paths, output, threshold, attention=attention, font=config.font)
    return 0 if is_complete else 1


def run_export(api: Api, flags: argparse.Namespace, overrides: dict[str, str]) -> int:
    """Writes `--weights` in `--format`."""
    method = api.load_method(flags.config)
    config = parse_inference_config(method.decoding, overrides)
    if unused_keys := overrides.keys() & {"dtype", "batch_size"}:
        raise UserError(f"An export computes in float32 and takes any batch size. Remove --config.{min(unused_keys)}.")
    detector = load_detector(method, flags.weights, config)
    logger.info("Exporting. This takes up to a few minutes.")
    file_names = hosts.run_on_primary(lambda: detector.export(flags.output, flags.format or "jax"))
    logger.info(f"Wrote {', '.join(file_names)} to {flags.output}")
    return 0


def _prepare_detector(method: Method, weights: str, config: InferenceConfig) -> Detector:
    """Checks the font, loads the detector and logs its devices."""
    require_font(config.font)
    detector = load_detector(method, weights, config)
    logger.info(describe_devices(detector.predictor.runtime))
    logger.info("The first images of each shape take longer, while the model compiles.")
    return detector
