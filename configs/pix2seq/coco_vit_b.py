"""Pix2Seq ViT-B, the official fine-tuning on COCO: from Objects365 weights, 40 epochs, 44.2 AP at 640 pixels.

We have not reproduced that figure.
"""

from ml_collections import ConfigDict

from pix2seq_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_r50_c4")
    config.needs_weights = "gs://pix2seq/obj365_pretrain/vit_b_640x640_b256_s400k"
    config.model.encoder_kind = "vit"
    config.model.encoder.update(layers=12, width=768, hidden=3072, heads=12)
    config.model.decoder.layers = 6
    return config
