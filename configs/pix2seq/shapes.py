"""The textbook Pix2Seq, tiny and from scratch on generated shapes, in minutes on a laptop.

It has random object order, scale, crop and color augmentation, noise objects, and decoding until EOS. Results are in
docs/results.md.
"""

from ml_collections import ConfigDict

from pix2seq_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("base")
    config.update(data="shapes", image_size=64, steps=8000, batch_size=16, learning_rate=2e-3, dtype="float32")
    config.preprocessing.resize = "square"
    config.model.backbone.update(blocks=(1, 1), width=16, norm="group")
    config.model.encoder.update(layers=1, width=64, hidden=128, heads=4)
    config.model.decoder.update(layers=2, width=64, hidden=128, heads=4)
    config.model.update(dropout=0.0, drop_path=0.0, ending="noise_then_eos", max_objects=7)
    config.model.tokenizer.bins = 64
    config.eos_offset = 3.0
    config.augment.update(scales=(0.9, 1.2), colour=0.2)
    config.optimizer.update(warmup=0.04, hold=0.5, clip=1.0)
    return config
