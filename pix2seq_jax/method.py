"""Pix2Seq, as a `Method`: the functions that training, inference and the command line call."""

from common.method import Method
from pix2seq_jax import decoding, loss, sequences, transfer
from pix2seq_jax.architecture import Pix2SeqArchitecture
from pix2seq_jax.config import Pix2SeqConfig
from pix2seq_jax.model import Pix2Seq
from pix2seq_jax.official import converter

METHOD = Method(
    name="pix2seq",
    architecture=Pix2SeqArchitecture,
    decoding=decoding.DEFAULTS,
    fit=transfer.fit_capacity,
    build=Pix2Seq,
    encode=sequences.encode_targets,
    normalisers=loss.compute_normalizers,
    loss=loss.compute_loss,
    predict=decoding.predict,
    import_official=converter.read_official,
    warm_start=transfer.transfer_weights,
    config_type=Pix2SeqConfig,
    defaults=transfer.get_default_rates,
)
