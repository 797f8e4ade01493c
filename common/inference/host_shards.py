"""Divides a list of images among the hosts, and merges the hosts' results."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax

HostResults = list[tuple[int, list[dict[str, Any]]]]
"""For each image that a host has processed, its index in the full list and its COCO results."""


def get_host_indices(image_count: int) -> range:
    """Returns the indices of the images that this host processes."""
    return range(jax.process_index(), image_count, jax.process_count())


def merge_host_results(results_by_host: Iterable[HostResults]) -> list[dict[str, Any]]:
    """Returns the COCO results of all hosts, ordered by image index."""
    entries_by_index = dict(itertools.chain.from_iterable(results_by_host))
    return [entry for index in sorted(entries_by_index) for entry in entries_by_index[index]]
