"""Layers, backbones and encoders that both detectors use."""
