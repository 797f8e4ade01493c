"""Pix2Seq-R50 on COCO as in the paper (arXiv 2109.10852): from scratch, 1333 pixels, 300 epochs, 43.0 AP.

We have not reproduced that figure. The paper's code is unreleased, and its authors expect about 42 AP from the
released code, which this follows apart from the size, bins, length, batch and rate.
"""

from ml_collections import ConfigDict

from pix2seq_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    # The paper's step has two augmentations of 128 images. Twice the epochs at batch 256 give as many examples.
    config.update(data="tfds:coco/2017", keep="last", skip_empty=True)
    config.update(image_size=1333, epochs=2 * 300, batch_size=256, learning_rate=3e-3)
    config.preprocessing.update(resize="square", antialias=False, boxes_relative_to="canvas")
    config.model.update(encoder_kind="resnet", ending="noise", max_objects=100)
    config.model.backbone.blocks = (3, 4, 6, 3)
    config.model.tokenizer.update(bins=2000, rounding="nearest", class_slots=900, unused=0)
    config.optimizer.warmup = 10 / 300
    config.augment.update(recipe="pix2seq", scales=(0.3, 2.0))
    return config
