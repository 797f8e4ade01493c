"""DETR-R50 on COCO, as published (arXiv 2005.12872): from an ImageNet ResNet-50, 500 epochs, 42.0 AP.

We have not reproduced that figure.
"""

from ml_collections import ConfigDict

from detr_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.update(data="tfds:coco/2017", weights="timm/resnet50.tv_in1k", keep="last")
    config.update(image_size=800, epochs=500, batch_size=64, learning_rate=1e-4)
    config.model.backbone.update(blocks=(3, 4, 6, 3), dilated=False)
    config.optimizer.update(factors=(("backbone", 0.1),), schedule="step", hold=0.8, end=0.1)
    config.augment.recipe = "detr"
    return config
