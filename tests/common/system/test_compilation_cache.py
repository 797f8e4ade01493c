import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny


@pytest.mark.long
def test_hosts_without_a_shared_home_resume_from_the_compilation_cache(tmp_path, monkeypatch):
    def start_job():
        flags = [*tiny.make_flags(steps=80, checkpoint_every=5), f"--workdir={tmp_path / 'run'}", "--processes=2"]
        command = ["-m", "pix2seq_jax.main", *flags, f"--coordinator={tiny.get_free_address()}"]
        return [
            tiny.start_process(
                [*command, f"--process_id={process_id}"],
                XDG_CACHE_HOME=str(tmp_path / f"home{process_id}"),
                JAX_DEBUG_LOG_MODULES="jax._src.compiler",
            )
            for process_id in range(2)
        ]

    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)  # Only the default directory is replaced.
    primary, secondary = start_job()
    tiny.wait_until(lambda: any((tmp_path / "run").glob("checkpoints/5*")), primary)
    primary.send_signal(signal.SIGTERM)
    for process in (primary, secondary):
        tiny.wait_for_exit(process, 128 + signal.SIGTERM)
    with ThreadPoolExecutor() as pool:  # Either process would block on a full pipe while the other is read.
        outputs = list(pool.map(tiny.wait_for_exit, start_job()))
    assert all(re.search(r"cache hit for 'jit_train_step'", output) for output in outputs)
    assert not (tmp_path / "run/compilation_cache").exists()
