import logging
import logging.handlers
import sys

import pytest

from common.evaluation.results import log_scores
from common.system.logging import logger, make_progress_bar

METRICS = {"AP": 0.25, "AP50": 0.5, "images": 3, "trained_on_images": 0, "unmatched_classes": {"data": [], "model": []}}
MESSAGE = "AP 0.250, AP50 0.500 on 3 images."


@pytest.fixture
def user_handler():
    """A handler that a user has added to the library's logger."""
    logger, handler = logging.getLogger("pix2seq_detr_jax"), logging.handlers.BufferingHandler(capacity=100)
    previous_level = logger.level
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)
    logger.setLevel(previous_level)


def test_messages_reach_the_console_and_a_user_handler(user_handler, capsys):
    log_scores(METRICS)
    assert [(record.levelno, record.getMessage()) for record in user_handler.buffer] == [(logging.INFO, MESSAGE)]
    assert capsys.readouterr() == (MESSAGE + "\n", "")


def test_file_name_that_is_not_utf8_is_escaped_for_every_handler(user_handler):
    logger.info("100% of caf\udce9.jpg")
    assert user_handler.buffer[0].getMessage() == "100% of caf\\udce9.jpg"


def test_warning_level_silences_messages_and_progress_bars(user_handler, capsys, monkeypatch):
    def is_progress_bar_enabled():
        with make_progress_bar("Evaluating", 1, unit="image") as progress_bar:
            return not progress_bar.disable

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert is_progress_bar_enabled()
    logging.getLogger("pix2seq_detr_jax").setLevel(logging.WARNING)
    log_scores(METRICS)
    assert not is_progress_bar_enabled()
    assert user_handler.buffer == [] and capsys.readouterr() == ("", "")
