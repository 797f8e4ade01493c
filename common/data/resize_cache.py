"""Downscales large images once, so that training does not decode them at full size in every epoch."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from PIL import Image

from common import hosts
from common.data.records import Record
from common.images.decoding import read_image
from common.images.encoding import encode_image
from common.spec import Preprocessing
from common.system.files import write_atomic
from common.system.logging import logger

_MIN_REDUCTION = 1.5  # An image is cached if both of its sides are over this many times as long as training needs.


def cache_resized_images(
    records: Sequence[Record], preprocessing: Preprocessing, max_zoom: float, directory: Path
) -> list[Record]:
    """Returns `records` with each large image replaced by a downscaled copy. Sizes and boxes are unchanged.

    Args:
        records: The training records, which must be the same on every host.
        preprocessing: Determines each image's size in evaluation.
        max_zoom: The largest factor by which augmentation enlarges an image beyond that size.
        directory: Holds the copies. Existing ones are reused.
    """
    sizes = {}
    for index, record in enumerate(records):
        evaluation_size = preprocessing.compute_resized_size((record.height, record.width))
        height, width = (round(max_zoom * side) + 1 for side in evaluation_size)
        if record.height > _MIN_REDUCTION * height and record.width > _MIN_REDUCTION * width:
            sizes[index] = height, width
    paths = {index: directory / f"{index}-{records[index].digest.hex()}.jpg" for index in sizes}

    def write_resized_image(index: int) -> None:
        image = read_image(records[index].picture, min_size=sizes[index], sixteen_bit=preprocessing.sixteen_bit)
        resized = image.resize(sizes[index][::-1], Image.Resampling.BICUBIC)
        write_atomic(paths[index], encode_image(resized, quality=95, subsampling=0))

    host_indices = list(sizes)[jax.process_index() :: jax.process_count()]
    if uncached := [index for index in host_indices if not paths[index].exists()]:
        logger.info(f"Caching downscaled copies of {len(sizes):,} large images for training. The originals are kept.")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_resized_image, uncached))
    hosts.all_gather(None)  # A barrier, since each host reads the other hosts' copies.
    return [
        dataclasses.replace(record, picture=paths[index]) if index in paths else record
        for index, record in enumerate(records)
    ]
