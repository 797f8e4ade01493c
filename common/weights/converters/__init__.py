"""Converters for other libraries' checkpoints."""
