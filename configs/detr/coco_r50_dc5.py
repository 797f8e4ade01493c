"""DETR-R50-DC5 on COCO, as published: from an ImageNet ResNet-50, 500 epochs, 43.3 AP.

We have not reproduced that figure.
"""

from ml_collections import ConfigDict

from detr_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_r50")
    config.model.backbone.dilated = True
    return config
