"""Pairs images with label files and assigns them to splits, for formats with one label file per image."""

import collections
import filecmp
import os
from collections.abc import Iterator, Mapping, Sequence

from common.data.discovery.image_index import ImageIndex
from common.data.discovery.paths import get_file_name, get_relative_path, get_stem, infer_split_from_path, split_path
from common.data.formats.builder import DatasetBuilder, RecordBuilder
from common.data.records import MissingImageProblem
from common.errors import format_list


class LabelPairing:
    """The assignment of label files to images.

    Attributes:
        label_paths: The label file of each image that has one.
        orphans: The label files without an image.
    """

    def __init__(
        self, root: str, image_index: ImageIndex, declared_names: Mapping[str, str], builder: DatasetBuilder
    ) -> None:
        """`declared_names` maps each label file to the image name inside it, or to an empty string."""
        self.root, self.image_index, self._builder = root, image_index, builder
        self.label_paths: dict[str, str] = {}
        self.orphans: list[str] = []
        self._errors_by_image: dict[str, str] = {}
        for image, candidates in self._find_label_candidates(declared_names).items():
            self._assign_label_file(image, candidates)
        for path in image_index.ignored_copies:
            builder.add_warning(path, "copy of an image in a directory of labels, ignored")

    def infer_splits(self) -> dict[str | None, list[str]]:
        """Returns the images of each split, by directory names. A directory without a labeled image is skipped."""
        labeled_directories = {os.path.dirname(image) for image in self.label_paths}
        splits = collections.defaultdict(list)
        for image in sorted({*self.image_index.images, *self.label_paths}):
            if (directory := os.path.dirname(image)) in labeled_directories:
                image_split = infer_split_from_path(directory, self.image_index.root)
                splits[image_split or self._infer_label_split(self.label_paths.get(image, image))].append(image)
        return splits

    def add_records(
        self, splits: Mapping[str | None, Sequence[str]], *, has_missing_split: bool = False
    ) -> Iterator[tuple[RecordBuilder, str | None]]:
        """Adds a record for each image to the builder, and yields it with its label file. Then reports other images.

        Args:
            splits: The image paths of each split.
            has_missing_split: The config's train or val path was not found, so an unlisted image may belong to it.
        """
        for split, images in splits.items():
            for image in dict.fromkeys(images):
                label_path = self.label_paths.get(image)
                file_name = get_relative_path(image, self.image_index.root)
                record = RecordBuilder(get_stem(image), file_name, image, label_path or image)
                if image in self._errors_by_image:
                    record.add_error("", self._errors_by_image[image])
                elif label_path is None and os.path.exists(image):
                    record.add_warning("", "image without a label file, used as background")
                self._builder.add_record(split, record)
                yield record, label_path
        self._report_unlisted_images({image for images in splits.values() for image in images}, has_missing_split)

    def report_orphan(self, label_path: str) -> None:
        """Records a fatal problem for a label file without an image."""
        message = f"its image, {get_stem(label_path)}.*, is missing"
        split = self._infer_label_split(label_path) or "all"
        self._builder.problems.append(MissingImageProblem(label_path, "", message, fatal=True, split=split))

    def _report_unlisted_images(self, listed_images: set[str], has_missing_split: bool) -> None:
        unlisted_images = [image for image in self.image_index.images if image not in listed_images]
        unlabeled_by_key = {
            _get_copy_key(image): image for image in listed_images - self.label_paths.keys() if os.path.isfile(image)
        }
        for image in (image for image in unlisted_images if image in self.label_paths):
            original = unlabeled_by_key.get(_get_copy_key(image)) if os.path.isfile(image) else None
            if original and filecmp.cmp(image, original, shallow=False):
                self._builder.add_error(image, "", f"this copy of {original} takes its labels; remove the copy")
            elif has_missing_split:
                message = "labeled, but in no split, and the config's train or val path does not exist"
                self._builder.add_error(image, "", message)
            else:
                self._builder.add_warning(image, "labeled image that no split lists, skipped")
        unlabeled_directories = (os.path.dirname(image) for image in unlisted_images if image not in self.label_paths)
        for directory in dict.fromkeys(unlabeled_directories):
            self._builder.add_warning(directory, "directory of images that have neither labels nor a split, skipped")

    def _find_label_candidates(self, declared_names: Mapping[str, str]) -> dict[str, list[str]]:
        """Returns the label files that resolve to each image."""
        paths_by_directory = collections.defaultdict(list)
        for path in declared_names:
            paths_by_directory[os.path.dirname(path)].append(path)
        candidates = collections.defaultdict(list)
        for directory, paths in paths_by_directory.items():
            prefix, split = get_relative_path(directory, self.root), infer_split_from_path(directory, self.root)
            names = [f"{prefix}/{self._choose_image_name(path, declared_names[path])}" for path in paths]
            for path, images in zip(paths, self.image_index.resolve_names(names, directory, split), strict=True):
                if not images:
                    self.orphans.append(path)
                is_ambiguous = len(set(map(os.path.dirname, images))) > 1
                for image in images:
                    candidates[image].append(path)
                    if is_ambiguous:
                        message = f"matches {format_list(images, 3)}; pass their directory as --images"
                        self._errors_by_image[image] = message
        return candidates

    def _assign_label_file(self, image: str, candidates: list[str]) -> None:
        scores = [_score_label_file(image, path) for path in candidates] if len(candidates) > 1 else [()]
        best_score = max(scores)
        best_paths = [path for path, score in zip(candidates, scores, strict=True) if score == best_score]
        self.label_paths[image] = best_paths[0]
        if len(best_paths) > 1:
            self._errors_by_image[image] = f"{image} has several label files ({format_list(best_paths, 3)}); keep one"
        for path in (path for path in candidates if path not in best_paths):
            if self._infer_label_split(path) in (None, self._infer_label_split(best_paths[0])):
                self._builder.add_warning(path, "second label file of an image, ignored")
            else:
                self.orphans.append(path)

    def _choose_image_name(self, label_path: str, declared_name: str) -> str:
        """Prefers the stem of `label_path`, because renaming files leaves the `declared_name` inside them stale."""
        name, stem = get_file_name(declared_name), get_stem(label_path)
        is_consistent = name and (get_stem(name) == stem or not self.image_index.has_stem(stem))
        return name if is_consistent and self.image_index.has_name(name) else stem

    def _infer_label_split(self, label_path: str) -> str | None:
        return infer_split_from_path(os.path.dirname(label_path), self.root)


def _get_copy_key(image: str) -> tuple[str, int]:
    return get_stem(image), os.path.getsize(image)


def _score_label_file(image: str, label_path: str) -> tuple[bool, ...]:
    """Scores highest the label file with the image's stem and directories, with `labels` instead of `images`."""
    image_directories = split_path(os.path.dirname(image).lower())
    label_directories = split_path(os.path.dirname(label_path).lower())
    is_parallel = len(image_directories) == len(label_directories) and all(
        label_name in (image_name, "labels", "annotations")
        for image_name, label_name in zip(image_directories, label_directories, strict=True)
    )
    has_same_stem = get_stem(image).lower() == get_stem(label_path).lower()
    return has_same_stem, is_parallel, is_parallel and image_directories != label_directories
