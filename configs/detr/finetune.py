"""The published DETR, fine-tuned on your data: --config finetune --data DIRECTORY

The image size, batch size, length and number of queries follow from the data. Results are in docs/finetuning.md.
"""

from ml_collections import ConfigDict

from detr_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.update(weights="facebook/detr-resnet-50", learning_rate=1e-4, ema=0.99, patience=4)
    config.model.backbone.frozen_stages = 2
    config.model.update(dropout=0.0, attention_dropout=0.0)
    config.optimizer.update(factors=(("class_head", 20.0),), warmup=0.02, hold=0.6, end=0.05)
    config.augment.update(scales=(0.8, 1.25), colour=0.15)
    config.loss.classes = 4.0  # Localization transfers from COCO. At the paper's weight, its loss dominates.
    return config
