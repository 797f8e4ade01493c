"""Pix2Seq's defaults, at the official code's values. `Pix2SeqConfig` and `Pix2SeqArchitecture` declare the keys."""

from ml_collections import ConfigDict

from common.config.training import make_base_config
from pix2seq_jax.architecture import Pix2SeqArchitecture
from pix2seq_jax.config import Pix2SeqConfig


def get_config() -> ConfigDict:
    config = make_base_config(Pix2SeqConfig, Pix2SeqArchitecture)
    config.optimizer.update(beta2=0.95, weight_decay=0.05, decay_kernels_only=True)
    return config
