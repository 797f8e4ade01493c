"""The fields that specify a Pix2Seq model."""

import dataclasses
from typing import Literal

from common.nn.pre_norm import PreNormArchitecture
from common.spec import PositiveInt, TransformerConfig
from pix2seq_jax.tokenizer import TOKENS_PER_OBJECT, Tokenizer


@dataclasses.dataclass(frozen=True)
class Pix2SeqArchitecture(PreNormArchitecture):
    """The default sizes are the official R50's."""

    encoder: TransformerConfig = dataclasses.field(default_factory=lambda: TransformerConfig(hidden=1024))
    decoder: TransformerConfig = dataclasses.field(default_factory=lambda: TransformerConfig(hidden=1024))
    # resnet: `backbone`, then a pre-norm transformer. vit: patches instead of `backbone`. detr: DETR's encoder.
    encoder_kind: Literal["resnet", "vit", "detr"] = "resnet"
    tokenizer: Tokenizer = dataclasses.field(default_factory=Tokenizer)
    max_objects: PositiveInt = 100  # Objects in a sequence. Training raises it if an image has more.
    positions: PositiveInt = 512  # The decoder's position embeddings. Training raises it to the sequence length.
    # What follows the last object. eos: EOS. noise: noise objects up to `max_objects`. noise_then_eos: a few, then EOS.
    ending: Literal["eos", "noise", "noise_then_eos"] = "noise"
    order: Literal["random", "reading"] = "random"  # Of the objects in a training sequence. reading: top to bottom.
    primed: bool = False  # The decoder is initialized from the primer, and only the dense loss trains the encoder.

    @property
    def sequence_length(self) -> int:
        """The number of tokens in a sequence."""
        return TOKENS_PER_OBJECT * self.max_objects

    @property
    def stride(self) -> int:
        """The distance in pixels between adjacent encoder tokens."""
        return self.patch_size if self.encoder_kind == "vit" else self.backbone.stride
