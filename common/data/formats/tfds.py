"""Opens detection datasets of TensorFlow Datasets, such as `coco/2017` and `voc/2007`.

TFDS finds, describes and prepares them. Their shards are read directly, because TFDS has no random access to
TFRecord files, and a batch consists of arbitrary examples.
"""

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow_datasets as tfds
from filelock import FileLock

from common.data.coco_classes import COCO_CLASSES
from common.data.discovery.paths import SPLITS, infer_split_from_name
from common.data.formats.tfds_index import read_split
from common.data.records import Dataset, Record
from common.errors import UserError, format_list
from common.spec import Classes
from common.system.directories import get_cache_directory
from common.system.logging import logger

_DOWNLOAD_GB = {"coco/2017": 27, "coco/2014": 40, "coco": 40}  # The sums of the archives in TFDS's checksum list.


class _LazySplits(Mapping[str, list[Record]]):
    """Indexes a split on first use, so that evaluation does not wait for `train`."""

    def __init__(self, split_infos: Mapping[str, Any]) -> None:
        self._split_infos = split_infos
        self._records: dict[str, list[Record]] = {}

    def __getitem__(self, name: str) -> list[Record]:
        if name not in self._records:
            self._records[name] = read_split(self._split_infos[name])
        return self._records[name]

    def __contains__(self, name: object) -> bool:
        return name in self._split_infos

    def __iter__(self) -> Iterator[str]:
        return iter(self._split_infos)

    def __len__(self) -> int:
        return len(self._split_infos)


def open_named_dataset(name: str) -> Dataset:
    """Returns the dataset `name` from `TFDS_DATA_DIR`, after downloading and preparing it if it is not there."""
    data_dir = os.path.expanduser(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    try:
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        builder = _prepare_dataset(name, data_dir)
    except ValueError as error:
        raise UserError(f"Cannot open tfds:{name}; names look like tfds:coco/2017. {error}") from error
    return open_prepared_dataset(os.fspath(builder.data_dir))


def open_prepared_dataset(directory: str) -> Dataset:
    """Returns the dataset in a `directory` that contains `dataset_info.json`."""
    info = tfds.builder_from_directory(directory).info
    features = info.features
    if not ("image" in features and "objects" in features and {"bbox", "label"} <= set(features["objects"].keys())):
        actual = format_list(list(features.keys()))
        raise UserError(f"{info.full_name} needs the features image, objects/bbox and objects/label, but has {actual}.")
    if info.file_format and (file_format := info.file_format.value) not in ("tfrecord", "array_record"):
        raise UserError(f"{directory} has the file format {file_format}. Prepare it as array_record or tfrecord.")
    names = tuple(features["objects"]["label"].names)
    coco_ids = dict(zip(COCO_CLASSES.names, COCO_CLASSES.ids, strict=True))
    is_coco = info.name == "coco" and set(names) <= set(coco_ids)
    classes = Classes(tuple(coco_ids[name] for name in names) if is_coco else tuple(range(len(names))), names)
    # In reverse order, so that `test` replaces `test2015`.
    splits = {infer_split_from_name(name) or "all": info.splits[name] for name in sorted(info.splits, reverse=True)}
    return Dataset("tfds", classes, _LazySplits({name: splits[name] for name in SPLITS if name in splits}))


def _prepare_dataset(name: str, data_dir: str) -> Any:
    """Downloads and prepares a dataset. Returns its TFDS builder."""
    download_gb = _DOWNLOAD_GB.get(name.partition(":")[0])
    cost = f"{download_gb} GB and needs about {3 * download_gb} GB of disk" if download_gb else "it"
    notice = f"tfds:{name} is not in {data_dir} (TFDS_DATA_DIR sets the directory). Preparing it downloads {cost}"
    if not importlib.util.find_spec("tensorflow"):
        raise UserError(f"{notice}, and needs TensorFlow: in this project's directory, run pip install '.[prepare]'.")
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # Raised if the calling program has initialized TensorFlow.
        tf.config.set_visible_devices([], "GPU")  # JAX needs the GPU memory.
    file_format = "array_record" if importlib.util.find_spec("array_record") else "tfrecord"
    try:
        builder = tfds.builder(name, data_dir=data_dir, file_format=file_format)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise UserError(f"TFDS has no dataset {name!r}; names look like tfds:coco/2017.") from error
    if not download_gb and (download_bytes := sum(url.size for url in (builder.url_infos or {}).values())):
        notice += f" (up to {download_bytes / 1e9:.1f} GB)"
    logger.info(f"{notice}. This happens once, and can take hours.")
    cache_directory = get_cache_directory("tfds")
    cache_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(cache_directory / "prepare.lock"):  # Every process of a run calls this function.
            builder.download_and_prepare()
    except (OSError, tfds.download.DownloadError) as error:
        raise UserError(f"Could not prepare tfds:{name}: {error}. Check the connection and the disk.") from error
    return builder
