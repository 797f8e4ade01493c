"""Runs in gs://, through gcsfs and TensorStore, against a bucket on loopback."""

import json
import threading

import bucket_server
import pytest
import tiny

pytestmark = pytest.mark.long


@pytest.fixture
def bucket():
    with bucket_server.BucketServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_run_in_bucket_recovers_from_corrupt_checkpoint(bucket):
    def run_training():
        flags = [*tiny.make_flags(steps=6, checkpoint_every=2, log_every=1), "--workdir=gs://bucket/run"]
        return tiny.wait_for_exit(
            tiny.start_process([bucket_server.__file__, "pix2seq", *flags], **bucket.get_environment())
        )

    def list_steps(directory):
        return {name.split("/")[2] for name in bucket.objects if name.startswith(f"run/{directory}/")} - {".keep"}

    def read_losses():
        return [json.loads(line)["loss"] for line in bucket.objects["run/metrics.jsonl"][1].splitlines()]

    run_training()
    expected_losses, expected_model = read_losses(), bucket.objects["run/model/model.safetensors"][1]
    assert list_steps("checkpoints") == {"4", "6"} and len(expected_losses) == 6
    for name in list(bucket.objects):
        if name.startswith(("run/eval/", "run/model/")):
            del bucket.objects[name]
        elif name.startswith("run/checkpoints/6/state/") and "/d/" in name:
            bucket.put(name, b"corrupt")

    output = run_training()
    assert "step 6 is corrupt" in output and "Resuming from step 4" in output and "Traceback" not in output
    assert list_steps("damaged_checkpoints") == {"6"} and list_steps("checkpoints") == {"4", "6"}
    assert read_losses() == expected_losses and bucket.objects["run/model/model.safetensors"][1] == expected_model
