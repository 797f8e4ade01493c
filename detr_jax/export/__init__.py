"""Exports of DETR for transformers and for ONNX runtimes."""
