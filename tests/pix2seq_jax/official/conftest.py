"""Fixtures for the tests of official checkpoints."""

import shutil

import pytest


@pytest.fixture
def checkpoint_directory(reference, tmp_path):
    """A writable copy of a small official checkpoint."""
    return shutil.copytree(reference / "pix2seq_official/vit", tmp_path / "vit", copy_function=shutil.copyfile)
