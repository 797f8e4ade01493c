"""Exports DETR as one ONNX graph from pixels to detections, through transformers' model, since JAX writes no ONNX."""

import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from common.errors import UserError, format_list
from common.nn.variables import Variables
from common.spec import Spec
from detr_jax.export.transformers import convert_to_state_dict, make_transformers_config, require_exportable

if TYPE_CHECKING:
    from common.detector import Detector

OPSET_VERSION = 18


def export_onnx(detector: "Detector") -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of a model directory's files, and of model.onnx, which embeds the weights."""
    require_exportable(detector.spec, detector.variables)
    if missing := [name for name in ("torch", "transformers", "onnxscript") if not importlib.util.find_spec(name)]:
        raise UserError(f"The ONNX export needs {', '.join(missing)}. Install the `onnx` extra.")
    yield from detector.encode_model().items()
    yield "model.onnx", _serialize_graph(detector.spec, detector.variables)


def _serialize_graph(spec: Spec, variables: Variables) -> bytes:
    import torch

    class DetectionModule(torch.nn.Module):
        """Maps uint8 pixels to normalized corners, scores and labels, in order of descending score."""

        def __init__(self) -> None:
            super().__init__()
            self.detr = _build_torch_model(spec, variables)
            self.mean = torch.nn.Buffer(torch.tensor(spec.preprocessing.mean))
            self.deviation = torch.nn.Buffer(torch.tensor(spec.preprocessing.deviation))
            self.class_rows = torch.nn.Buffer(torch.tensor(spec.class_rows))

        def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
            outputs = self.detr(((pixels.float() / 255 - self.mean) / self.deviation).permute(0, 3, 1, 2))
            scores, labels = outputs.logits.softmax(-1).index_select(-1, self.class_rows).max(-1)
            centers, half_sizes = outputs.pred_boxes[..., :2], outputs.pred_boxes[..., 2:] / 2
            boxes = torch.cat([centers - half_sizes, centers + half_sizes], -1).clamp(0, 1)
            scores, order = scores.sort(descending=True)
            return boxes.gather(1, order[..., None].expand(-1, -1, 4)), scores, labels.gather(1, order)

    stride = spec.architecture.backbone.stride
    example_pixels = torch.zeros(2, 3 * stride, 5 * stride, 3, dtype=torch.uint8)  # Tracing makes an axis of 1 static.
    program = torch.onnx.export(
        DetectionModule().eval(),
        (example_pixels,),
        input_names=["pixels"],
        output_names=["boxes", "scores", "labels"],
        dynamic_shapes=[{0: "batch", 1: "height", 2: "width"}],
        opset_version=OPSET_VERSION,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with paths of the exporting machine.
    return program.model_proto.SerializeToString()


def _build_torch_model(spec: Spec, variables: Variables) -> Any:
    """Returns transformers' `DetrForObjectDetection` with `variables` as its weights."""
    import torch
    from transformers import DetrConfig, DetrForObjectDetection

    state_dict = {name: torch.tensor(tensor) for name, tensor in convert_to_state_dict(variables, timm=False).items()}
    config = DetrConfig(**make_transformers_config(spec, timm=False))
    model, loading_info = DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=state_dict, attn_implementation="eager", output_loading_info=True
    )
    if mismatched_names := [*loading_info["missing_keys"], *loading_info["unexpected_keys"]]:
        raise UserError(
            f"The installed transformers names DETR's tensors differently: {format_list(mismatched_names, 3)}. "
            "Install another version of transformers, or export with --format jax."
        )
    if spec.architecture.backbone.dilated:  # The config of transformers' ResNet has no dilation option.
        first_block, *other_blocks = model.model.backbone.model.encoder.stages[-1].layers
        first_block.shortcut.convolution.stride = first_block.layer[1].convolution.stride = (1, 1)
        for block in other_blocks:
            block.layer[1].convolution.dilation = block.layer[1].convolution.padding = (2, 2)
    return model
