"""DETR-R101-DC5 on COCO, as published: from an ImageNet ResNet-101, 500 epochs, 44.9 AP.

We have not reproduced that figure.
"""

from ml_collections import ConfigDict

from detr_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_r101")
    config.model.backbone.dilated = True
    return config
