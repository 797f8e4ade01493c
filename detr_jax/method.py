"""DETR, as a `Method`: the functions that training, inference and the command line call."""

from common.method import Method
from detr_jax import loss, postprocess, transfer
from detr_jax.config import DetrConfig
from detr_jax.export.onnx import export_onnx
from detr_jax.export.transformers import export_transformers
from detr_jax.model import Detr, DetrArchitecture
from detr_jax.targets import encode_targets

METHOD = Method(
    name="detr",
    architecture=DetrArchitecture,
    decoding={},
    fit=transfer.fit_capacity,
    build=Detr,
    encode=encode_targets,
    normalisers=loss.compute_normalizers,
    loss=loss.compute_loss,
    predict=postprocess.predict,
    import_official=lambda directory: None,  # Pix2Seq can start from DETR's checkpoints too, so `common` reads them.
    warm_start=transfer.transfer_weights,
    config_type=DetrConfig,
    exports={"transformers": export_transformers, "onnx": export_onnx},
)
