"""The accelerator-specific parts of multi-process setup: TPU pods, and the GPUs of a Slurm task."""

import importlib.util
import os


def is_tpu_pod_possible() -> bool:
    """Returns whether this host may be part of a TPU pod. Only `jax.distributed.initialize` can confirm it."""
    if "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        return True
    is_single_host = "TPU_SKIP_MDS_QUERY" in os.environ  # Colab and Kaggle set it.
    has_libtpu = importlib.util.find_spec("libtpu") is not None
    return has_libtpu and not is_single_host and os.environ.get("JAX_PLATFORMS") != "cpu"


def select_slurm_gpus() -> list[int] | None:
    """Returns this Slurm task's indices into the visible GPUs: an empty list for all of them, None for JAX's default.

    JAX's default is the GPU at index SLURM_LOCALID, which is correct only if the host runs one task per GPU.
    """
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or "SLURM_GTIDS" not in os.environ:
        return None
    local_task_count = len(os.environ["SLURM_GTIDS"].split(","))
    has_bound_gpus = "SLURM_GPUS_PER_TASK" in os.environ  # Only the task's own GPUs are then visible to it.
    if local_task_count == 1 or has_bound_gpus:
        return []
    if not (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return None
    gpus_per_task = len(visible_devices.split(",")) // local_task_count  # 0 if --gpu-bind has bound each task's GPU.
    first_index = gpus_per_task * int(os.environ["SLURM_LOCALID"])
    return list(range(first_index, first_index + gpus_per_task))
