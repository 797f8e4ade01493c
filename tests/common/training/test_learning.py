"""Both detectors learn from scratch."""

import pytest
import tiny

from common.training.history import read_history

SETTINGS = {  # The `shapes` config, with a smaller model and fewer steps.
    "image_size": 48,
    "steps": 1500,
    "eval_every": 500,
    "model": {"backbone": {"width": 8}, "encoder": {"width": 32, "hidden": 64}, "decoder": {"width": 32, "hidden": 64}},
}


@pytest.mark.long
@pytest.mark.parametrize("name", tiny.DETECTORS)
def test_training_from_scratch_raises_ap(name, tmp_path):
    package = tiny.get_package(name)
    untrained = package.train("shapes", workdir=tmp_path / "untrained", **SETTINGS | {"steps": 1})
    trained = package.train("shapes", workdir=tmp_path / "trained", **SETTINGS)
    scores = [line["AP50"] for line in read_history(tmp_path / "trained/metrics.jsonl") if "AP50" in line]
    assert scores[-1] > scores[0]
    assert untrained.evaluate("shapes")["AP50"] < 0.01 and trained.evaluate("shapes")["AP50"] > 0.05
