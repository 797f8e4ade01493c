"""Finds the files of a dataset: archives, annotation files, and the images that they name."""
