"""The benchmarks are too slow to run in the tests, so this only imports them."""

import pytest
import tiny


@pytest.mark.parametrize(
    "name", ["accelerator_checks", "growth", "indexing", "input_pipeline", "jax_workloads", "memory", "modes", "speed"]
)
def test_benchmark_imports_in_new_process(name):
    tiny.wait_for_exit(tiny.start_process(["-c", f"from benchmarks import {name}"], cwd=tiny.ROOT))
