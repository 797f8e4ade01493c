"""Pix2Seq-R50-C4, the official fine-tuning on COCO: from Objects365 weights, 40 epochs, 44.7 AP at 640 pixels.

We have not reproduced that figure.
"""

from ml_collections import ConfigDict

from pix2seq_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_r50")
    config.update(image_size=640, epochs=40, batch_size=32, learning_rate=3e-5)
    config.needs_weights = "gs://pix2seq/obj365_pretrain/resnetc_640x640_b256_s400k"
    config.model.backbone.blocks = (3, 4, 6)
    config.model.encoder.update(layers=12, width=512, hidden=2048, heads=16)
    config.model.decoder.update(layers=8, width=512, hidden=2048, heads=16)
    config.model.tokenizer.update(bins=1000, unused=1000)
    config.optimizer.warmup = 2 / 40
    return config
