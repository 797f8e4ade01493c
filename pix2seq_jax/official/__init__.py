"""Reads the checkpoints of google-research/pix2seq."""
