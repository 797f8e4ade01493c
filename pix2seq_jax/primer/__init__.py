"""The primer: a small pretrained decoder, for fine-tuning Pix2Seq from DETR's encoder on little data.

A few hundred images are too few to train a decoder, but enough to train a dense detection head. The primer converts a
dense head's predictions to a token sequence, from top to bottom and without duplicates, as a learned non-maximum
suppression. It never sees pixels, so it is pretrained on synthetic predictions, and is frozen during fine-tuning, while
the auxiliary losses of `pix2seq_jax.dense_head` train the encoder to produce such predictions.

- `scenes` generates the synthetic predictions and their target sequences.
- `model` and `loss` are the forward pass and the objective of pretraining.
- `train` is the command that pretrains the primer and writes primer.safetensors.
- `weights` builds a model's bridge and decoder variables from that file.
"""
