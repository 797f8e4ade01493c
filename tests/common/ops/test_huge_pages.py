"""The command line restarts with huge pages on a CPU only."""

import os
import sys

import pytest
import tiny

from common.ops.huge_pages import restart_with_huge_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the setting is glibc's")


@pytest.mark.parametrize(
    ("environment", "expected"), [({}, "glibc.malloc.hugetlb=1"), ({"GLIBC_TUNABLES": ""}, "")], ids=["unset", "set"]
)
def test_command_line_requests_huge_pages_unless_the_user_sets_tunables(tmp_path, monkeypatch, environment, expected):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    config = tmp_path / "my $config.py"
    config.write_text("import os\nprint([os.environ['GLIBC_TUNABLES']], flush=True)\nos._exit(3)")
    process = tiny.start_process(["-m", "detr_jax.main", "--config", config], **environment)
    assert tiny.wait_for_exit(process, 3).splitlines()[-1] == str([expected])


@pytest.mark.parametrize(
    ("module_name", "environment", "installed_file", "expected"),
    [
        ("detr_jax.main", {}, None, True),
        ("pdb", {}, None, False),
        ("detr_jax.main", {"JAX_PLATFORMS": "cuda,cpu"}, None, False),
        ("detr_jax.main", {"JAX_PLATFORMS": "cpu"}, "jax_plugins/xla_cuda13/__init__.py", True),
        ("detr_jax.main", {}, "jax_plugins/xla_cuda13/__init__.py", False),
        ("detr_jax.main", {"JAX_PLATFORMS": ""}, "libtpu/__init__.py", False),
        ("detr_jax.main", {}, "vendor-1.dist-info/entry_points.txt", False),
        ("detr_jax.main", {"TPU_LIBRARY_PATH": "libtpu.so"}, None, False),
    ],
)
def test_restart_requires_a_direct_command_and_no_accelerator(
    tmp_path, monkeypatch, module_name, environment, installed_file, expected
):
    if installed_file:
        (path := tmp_path / installed_file).parent.mkdir(parents=True)
        path.write_text("[jax_plugins]\nvendor = vendor_plugin\n" if path.suffix == ".txt" else "")
    restarts = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path), os.path.dirname(os.__file__)])  # Hides installed packages.
        patch.setattr(sys, "orig_argv", ["python", "-m", module_name])
        patch.setattr(os, "environ", environment)
        patch.setattr(os, "execve", lambda *arguments: restarts.append(arguments))
        restart_with_huge_pages("detr_jax.main")
    assert bool(restarts) == expected
