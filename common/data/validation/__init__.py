"""Checks, repairs and statistics of a dataset."""
