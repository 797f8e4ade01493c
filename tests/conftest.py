"""Shared fixtures. Tests run on the CPU and reach no network but huggingface.co."""

import importlib.util
import os
import tempfile
from pathlib import Path

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1"  # Most of the time goes to compiling.
os.environ["NO_GCE_CHECK"] = "true"
# timm and transformers download too, and httpcore2 2.19 raises OverflowError for a timeout past 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))

REFERENCE = Path(os.environ.get("REFERENCE_DATA", Path(__file__).parents[2] / "shared" / "data")).resolve()


@pytest.fixture(scope="session")
def reference():
    """The directory of real data and official outputs. A test that uses it is marked `reference`."""
    return REFERENCE


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "reference" in item.fixturenames:
            item.add_marker("reference")


def pytest_runtest_setup(item):
    report_missing = pytest.fail if os.environ.get("REQUIRE_REFERENCE") else pytest.skip
    if item.get_closest_marker("reference") and not REFERENCE.is_dir():
        report_missing("set REFERENCE_DATA to the directory of reference data")
    if item.get_closest_marker("peer") and not importlib.util.find_spec("torch"):
        report_missing("install the `peers` extra")


def pytest_configure(config):
    """Gives the tests and their subprocesses a temporary cache directory. Downloaded models stay in the user's."""
    if not hasattr(config, "workerinput"):
        os.environ.setdefault(
            "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface")
        )
        cache = tempfile.TemporaryDirectory()
        os.environ["XDG_CACHE_HOME"] = cache.name
        config.add_cleanup(cache.cleanup)
