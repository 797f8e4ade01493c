"""A shim for tools that expect one. The package is described in pyproject.toml."""

from setuptools import setup

setup()
