"""Pix2Seq on your data: --config finetune --data DIRECTORY

By default, the published DETR's backbone and encoder are trained to feed the primer: a frozen decoder that was
pretrained on synthetic scenes. An official checkpoint given as --weights is trained whole. The learning rates depend on
which: see `pix2seq_jax.transfer.get_default_rates`. Results are in docs/finetuning.md.
"""

from ml_collections import ConfigDict

from pix2seq_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.update(weights="facebook/detr-resnet-50", learning_rate=None, ema=0.98, patience=4, length=0.7)
    config.model.backbone.frozen_stages = 2
    config.model.update(dropout=0.0, attention_dropout=0.0, drop_path=0.0)
    config.optimizer.update(factors=None, warmup=0.02, hold=0.6, end=0.05, clip=1.0)
    config.augment.update(scales=(0.8, 1.25), colour=0.15)
    return config
