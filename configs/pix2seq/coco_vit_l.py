"""Pix2Seq ViT-L, the official fine-tuning on COCO: from Objects365 weights, 40 epochs, 47.6 AP at 640 pixels.

We have not reproduced that figure.
"""

from ml_collections import ConfigDict

from pix2seq_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_vit_b")
    config.needs_weights = "gs://pix2seq/obj365_pretrain/vit_l_640x640_b256_s400k"
    config.model.encoder.update(layers=24, width=1024, hidden=4096, heads=16)
    config.model.decoder.layers = 8
    return config
