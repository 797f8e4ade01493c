"""Finds images that must stay in the same split: copies of one source image, and near-identical video frames."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array, csgraph

from common.data.discovery.paths import split_path
from common.data.records import Record
from common.images.decoding import DIGEST_SIZE, THUMBNAIL_SIDE
from common.system.limits import MAX_CLASSES

# Two images are near-identical if their thumbnails and their object heatmaps reach these correlations.
# The second condition separates different scenes in front of one fixed camera.
_MIN_CORRELATIONS = (0.85, 0.7)
_BLOCK_SIZE = 2048
_PARTITION_COUNT = 6
_ROBOFLOW_MARKER = ".rf."

Descriptors = Float[np.ndarray, "2 images features"]


def compute_digest(content: str | bytes) -> bytes:
    """Returns the first `DIGEST_SIZE` bytes of the SHA-256 of `content`."""
    return hashlib.sha256(os.fsencode(content)).digest()[:DIGEST_SIZE]


def get_source_key(record: Record) -> bytes:
    """Returns a digest of the source image's name. Roboflow names its copies of `a.jpg` `a_jpg.rf.HASH.jpg`."""
    name = (split_path(record.file_name) or [""])[-1]
    return compute_digest(name.partition(_ROBOFLOW_MARKER)[0].replace(".", "_"))


def collect_keys(records: Iterable[Record]) -> set[bytes]:
    """Returns the content digests, and the source keys of Roboflow's copies. Other names do not identify an image."""
    keys = set()
    for record in records:
        keys.add(record.digest)
        if _ROBOFLOW_MARKER in record.file_name:
            keys.add(get_source_key(record))
    return keys


def find_copies(records: Sequence[Record], originals: Sequence[Record]) -> dict[int, Record]:
    """Returns, by index in `records`, an image of `originals` with the same content or the same source image."""
    group_ids = group_copies([*originals, *records]).tolist()
    originals_by_group = dict(zip(group_ids, originals, strict=False))
    return {
        index: originals_by_group[group_id]
        for index, group_id in enumerate(group_ids[len(originals) :])
        if group_id in originals_by_group
    }


def group_copies(records: Sequence[Record]) -> Int[np.ndarray, " images"]:
    """Returns a group id for each record. Copies of one source image have the same id."""
    return _label_components(len(records), [_link_copies(records)])


def group_similar(records: Sequence[Record], descriptors: Descriptors) -> Int[np.ndarray, " images"]:
    """Returns group ids as `group_copies` does, with chains of near-identical images in one group too.

    All pairs are compared within blocks: of consecutive records, and of a few random partitions that keep similar
    images together. The time is therefore linear in the number of images, and with several blocks a pair can be missed.
    """
    indices, rng = np.arange(len(records)), np.random.default_rng(0)
    blocks = [indices[max(0, start - 1) : start + _BLOCK_SIZE] for start in range(0, len(records), _BLOCK_SIZE)]
    for _ in range(_PARTITION_COUNT if len(blocks) > 1 else 0):
        blocks += _partition_indices(descriptors, indices, rng)
    edges = [_link_copies(records)]
    for block in blocks:
        adjacency = _compare_descriptors(descriptors[:, block], descriptors[:, block])
        _, component_ids = csgraph.connected_components(coo_array(adjacency))
        _, first_members = np.unique(component_ids, return_index=True)
        edges.append(np.stack([block, block[first_members[component_ids]]]))
    return _label_components(len(records), edges)


def find_similar(descriptors: Descriptors, references: Descriptors) -> Bool[np.ndarray, " images"]:
    """Returns whether each image is near-identical to one of `references`, comparing all pairs."""
    blocks = (descriptors[:, start : start + _BLOCK_SIZE] for start in range(0, descriptors.shape[1], _BLOCK_SIZE))
    return np.concatenate([_compare_descriptors(block, references).any(axis=1) for block in blocks])


def compute_descriptors(records: Sequence[Record]) -> Descriptors:
    """Returns two centered unit vectors for each image: its thumbnail, and a heatmap of its objects."""
    descriptors = np.zeros((2, len(records), THUMBNAIL_SIDE**2), np.float32)
    grid = (np.arange(THUMBNAIL_SIDE)[:, None, None] + 0.5) / THUMBNAIL_SIDE
    locations = np.arange(THUMBNAIL_SIDE**2, dtype=np.int16)
    permutations = np.random.default_rng(0).permuted(np.tile(locations, (MAX_CLASSES, 1)), axis=1)
    for index, record in enumerate(records):
        descriptors[0, index] = np.frombuffer(record.thumbnail, np.uint8)
        corners = record.boxes.reshape(-1, 2, 2) / (record.width, record.height)
        deviations = np.maximum((corners[:, 1] - corners[:, 0]) / 4, 0.5 / THUMBNAIL_SIDE)
        profiles = np.exp(-0.5 * ((grid - corners.mean(axis=1)) / deviations) ** 2) / np.sqrt(deviations)
        heatmaps = np.einsum("yo,xo->oyx", profiles[..., 1], profiles[..., 0]).reshape(-1, THUMBNAIL_SIDE**2)
        # Permuting by class keeps the correlations within a class, and removes those between classes.
        heatmaps = np.take_along_axis(heatmaps, permutations[record.labels], axis=1)
        # Images without objects get one fixed pattern, so that they correlate with each other.
        descriptors[1, index] = heatmaps.sum(axis=0) if len(heatmaps) else locations % 2
    descriptors -= descriptors.mean(axis=2, keepdims=True)
    descriptors /= np.sqrt(np.einsum("kif,kif->ki", descriptors, descriptors))[..., None].clip(1e-6)
    return descriptors


def _compare_descriptors(first: Descriptors, second: Descriptors) -> Bool[np.ndarray, "first second"]:
    return (first[0] @ second[0].T >= _MIN_CORRELATIONS[0]) & (first[1] @ second[1].T >= _MIN_CORRELATIONS[1])


def _partition_indices(descriptors: Descriptors, indices: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halves `indices` along random directions until each part fits one block."""
    if len(indices) <= _BLOCK_SIZE:
        yield indices
        return
    direction = rng.standard_normal(descriptors.shape[2], np.float32)
    projections = sum(descriptor[indices] @ direction for descriptor in descriptors)
    for half in np.array_split(indices[np.argsort(projections)], 2):
        yield from _partition_indices(descriptors, half, rng)


def _link_copies(records: Sequence[Record]) -> Int[np.ndarray, "2 edges"]:
    """Returns an edge from each record to the first record with the same digest or source key."""
    keys, first_indices = collect_keys(records), dict[bytes, int]()
    edges = [
        (index, first_indices.setdefault(key, index))
        for index, record in enumerate(records)
        for key in (record.digest, get_source_key(record))
        if key and key in keys  # An unreadable image has no digest.
    ]
    return np.array(edges, int).reshape(-1, 2).T


def _label_components(node_count: int, edges: Sequence[np.ndarray]) -> Int[np.ndarray, " images"]:
    rows, columns = np.concatenate(edges, axis=1)
    adjacency = coo_array((np.ones(len(rows), bool), (rows, columns)), (node_count, node_count))
    return csgraph.connected_components(adjacency)[1]
