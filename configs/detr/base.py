"""DETR's defaults, at the paper's values. `DetrConfig` and `DetrArchitecture` declare the keys."""

from ml_collections import ConfigDict

from common.config.training import make_base_config
from detr_jax.config import DetrConfig
from detr_jax.model import DetrArchitecture


def get_config() -> ConfigDict:
    config = make_base_config(DetrConfig, DetrArchitecture)
    del config.model.class_slots  # It is the dataset's number of classes.
    config.optimizer.clip = 0.1
    return config
