"""A tiny DETR from scratch on generated shapes, in minutes on a laptop. Results are in docs/results.md."""

from ml_collections import ConfigDict

from detr_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.update(data="shapes", image_size=64, steps=7000, batch_size=16, learning_rate=1.5e-3, dtype="float32")
    config.model.backbone.update(blocks=(1, 1), width=16, norm="group", frozen_stages=0)
    config.model.encoder.update(layers=1, width=64, hidden=128, heads=4)
    config.model.decoder.update(layers=3, width=64, hidden=128, heads=4)
    config.model.update(queries=12, dropout=0.0, attention_dropout=0.0)
    config.optimizer.update(warmup=0.04, hold=0.5, beta2=0.95)
    return config
