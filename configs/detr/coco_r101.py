"""DETR-R101 on COCO, as published: from an ImageNet ResNet-101, 500 epochs, 43.5 AP.

We have not reproduced that figure.
"""

from ml_collections import ConfigDict

from detr_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_r50")
    config.weights = "timm/resnet101.tv_in1k"
    config.model.backbone.blocks = (3, 4, 23, 3)
    return config
