"""The shipped primer decodes the dense predictions that the dense losses train a model to make."""

import jax
import numpy as np
import optax

from common.boxes import compute_giou
from common.nn.variables import unflatten_variables
from common.runtime import Runtime
from common.spec import Classes, Spec
from pix2seq_jax.architecture import Pix2SeqArchitecture
from pix2seq_jax.decoder import Decoder
from pix2seq_jax.decoding import generate_tokens
from pix2seq_jax.dense_head import BOX_CHANNELS, DENSE_CHANNELS, DenseOutputs, compute_dense_losses
from pix2seq_jax.primer.model import compute_memory
from pix2seq_jax.primer.weights import DECODER_CONFIG, load_variables
from pix2seq_jax.tokenizer import Tokenizer

BOXES = np.float32([[0.6, 0.05, 0.8, 0.3], [0.1, 0.2, 0.25, 0.4], [0.3, 0.5, 0.7, 0.9], [0.85, 0.7, 0.95, 0.85]])
LABELS = np.array([2, 0, 1, 2])


def optimize_dense_predictions(centers, spacing):
    """Returns the predictions that minimize the dense losses for BOXES, by gradient descent on the predictions."""
    targets = {"boxes": BOXES[None], "labels": LABELS[None], "count": np.array([len(BOXES)])}
    optimizer = optax.adam(optax.linear_schedule(0.1, 0, 200))

    def compute_loss(predictions):
        outputs = DenseOutputs(predictions, centers, spacing, is_valid=np.ones(centers.shape[:2], bool))
        return sum(compute_dense_losses(outputs, targets, class_slots=3).values())

    def update_predictions(_, carry):
        predictions, optimizer_state = carry
        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(predictions), optimizer_state)
        return predictions + updates, optimizer_state

    initial = np.zeros((*centers.shape[:2], DENSE_CHANNELS), np.float32)
    initial[..., BOX_CHANNELS] = -1, -1, 1, 1
    return jax.lax.fori_loop(0, 200, update_predictions, (initial, optimizer.init(initial)))[0]


def test_shipped_primer_decodes_each_object_exactly_once():
    centers, spacing = (np.float32([*np.ndindex(16, 12)])[None] + 0.5) / [16, 12], np.float32([[1 / 16, 1 / 12]])
    tokenizer = Tokenizer(bins=200, rounding="nearest", class_slots=3)  # The primer was trained with 256 bins.
    architecture = Pix2SeqArchitecture(
        decoder=DECODER_CONFIG, tokenizer=tokenizer, ending="eos", max_objects=12, primed=True
    )
    spec = Spec("pix2seq", architecture, None, Classes((0, 1, 2), tuple("abc")), (0, 1, 2), {"top_p": 0})
    variables = load_variables(architecture)
    memory = compute_memory(variables, architecture, optimize_dense_predictions(centers, spacing), centers, Runtime())

    decoder = Decoder(architecture, Runtime())
    decoder_variables = {"params": unflatten_variables(variables)["params"]["decoder"]}
    state = generate_tokens(spec, decoder, decoder_variables, memory, np.zeros(1, bool), jax.random.key(0))
    is_confident = np.asarray(state.scores[0] > 0.5)
    assert state.labels[0, is_confident].tolist() == LABELS.tolist()
    actual_boxes = tokenizer.decode(state.tokens[0, 1:].reshape(-1, 5))[is_confident]
    assert (compute_giou(actual_boxes, BOXES) > 0.8).all()
