"""The rules of the layout that import-linter cannot express."""

import re

import tiny

PLATFORM_TEST = re.compile(r"runtime\.(cpu|cudnn)\b|default_backend|\.platform\b|libtpu|device_kind")


def test_only_ops_and_runtime_test_the_platform():
    packages = ("common", "detr_jax", "pix2seq_jax", "configs")
    paths = [path for package in packages for path in (tiny.ROOT / package).rglob("*.py")]
    actual = {path.relative_to(tiny.ROOT).parts[:2] for path in paths if PLATFORM_TEST.search(path.read_text("utf-8"))}
    assert actual == {("common", "ops"), ("common", "runtime.py")}
