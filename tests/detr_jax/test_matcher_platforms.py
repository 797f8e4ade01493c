"""The matcher's callback needs the CPU backend, which JAX_PLATFORMS may omit."""

import tiny

# A second CPU client simulates the accelerator that JAX_PLATFORMS names.
MATCH_SCRIPT = """
import jax, jax.extend, numpy as np
from jax._src import xla_bridge
jax.extend.backend.register_backend_factory("accelerator", xla_bridge.make_cpu_client)
{before_import}
from detr_jax.matcher import match
assert jax.devices()[0].client is jax.extend.backend.get_backend("accelerator")
print(jax.jit(match)(np.float32([[[[5, 1], [1, 5]]]]), np.int32([2])).tolist())
"""


def start_matcher(before_import=""):
    return tiny.start_process(["-c", MATCH_SCRIPT.format(before_import=before_import)], JAX_PLATFORMS="accelerator")


def test_matcher_works_when_jax_platforms_omits_the_cpu():
    assert "[[[1, 0]]]" in tiny.wait_for_exit(start_matcher())


def test_matcher_names_the_setting_when_jax_started_without_the_cpu():
    assert "UserError: DETR's matcher needs" in tiny.wait_for_exit(start_matcher(before_import="jax.devices()"), 1)
