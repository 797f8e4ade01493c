"""Augmentation: sampling its parameters, and applying them."""
