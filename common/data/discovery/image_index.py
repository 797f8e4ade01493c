"""Resolves the image names in annotations, which were often written on another machine, to local files."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from common.data.discovery.paths import get_stem, infer_split_from_path, normalize_name, split_path
from common.images.decoding import is_image

_IMAGE_DIRECTORIES = {"images", "jpegimages", "image", "img", "imgs"}
_MASK_DIRECTORIES = {"segmentationclass", "segmentationobject"}  # Pascal VOC's masks have their images' names.
_LABEL_DIRECTORY = re.compile(r"labels?|annotations?|anns?|xmls?|txts?", re.IGNORECASE)


class _DirectoryScore(NamedTuple):
    """How likely a directory is to contain the images of a label directory. Larger is better, field by field."""

    is_split_compatible: bool
    common_prefix_length: int  # In path components, with the label directory.
    is_same_split: bool

    @property
    def proximity(self) -> tuple[bool, int]:
        return self.is_split_compatible, self.common_prefix_length


class _MatchScore(NamedTuple):
    """How well a file matches an image name. Larger is better, field by field."""

    has_same_suffix: bool
    matched_depth: int  # How many of the name's directories the file's directory ends in.
    directory: _DirectoryScore
    is_literal_path: bool  # The name, taken relative to the label directory, leads to the file's directory.
    is_in_image_directory: bool
    has_same_case: bool

    @property
    def name_score(self) -> tuple[bool, int]:
        return self.has_same_suffix, self.matched_depth


class _Candidates:
    """Images with one stem. Subsets are indexed on first use, so a lookup does not scan every directory."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        self._indices: dict[Hashable, dict[Hashable, _Candidates]] = {}

    def select_by_key(
        self, index_name: Hashable, get_key: Callable[[str], Hashable], key: Hashable
    ) -> "_Candidates | None":
        """Returns the paths for which `get_key` returns `key`. `index_name` identifies `get_key`."""
        if index_name not in self._indices:
            groups = collections.defaultdict(list)
            for path in self.paths:
                groups[get_key(path)].append(path)
            self._indices[index_name] = {value: _Candidates(paths) for value, paths in groups.items()}
        return self._indices[index_name].get(key)

    def select_by_name(self, file_name: str) -> "_Candidates | None":
        """Returns the paths with this normalized file name."""
        if len(self.paths) == 1:  # The usual case needs no index.
            return self if _normalize_file_name(self.paths[0]) == normalize_name(file_name) else None
        return self.select_by_key("name", _normalize_file_name, normalize_name(file_name))

    def select_longest_match(self, components: list[str], get_components: Callable[[str], list[str]]) -> "_Candidates":
        """Returns the paths whose components have the longest prefix in common with `components`."""
        best = self
        for depth, component in enumerate(components):
            if len(best.paths) == 1:
                break
            get_key = functools.partial(_get_component, get_components, depth)
            if not (subset := best.select_by_key((get_components, depth), get_key, component)):
                break
            best = subset
        return best


class ImageIndex:
    """The images among `files`, which are below `root`, indexed by stem.

    Attributes:
        images: Their paths, without segmentation masks and `ignored_copies`.
        ignored_copies: An ordered set of the images in label directories whose originals are in image directories.
    """

    def __init__(self, root: str, files: Sequence[str]) -> None:
        self.root = root
        images = [path for path in files if is_image(path) and _get_parent_name(path) not in _MASK_DIRECTORIES]
        self.ignored_copies = _find_copies_among_labels(images)
        self.images = [path for path in images if path not in self.ignored_copies]
        self._candidates_by_stem: dict[str, _Candidates] = collections.defaultdict(lambda: _Candidates([]))
        for path in self.images:
            self._candidates_by_stem[normalize_name(get_stem(path))].paths.append(path)
        self._get_directory_score = functools.cache(self._score_directory)
        self._get_split = functools.cache(functools.partial(infer_split_from_path, root=root))

    @functools.cached_property
    def images_by_ancestor(self) -> dict[str, list[str]]:
        """The images below each directory, at any depth."""
        images = collections.defaultdict(list)
        for path in self.images:
            directory = path
            while directory := directory.rpartition(os.sep)[0]:
                images[directory].append(path)
        return dict(images)

    def has_stem(self, stem: str) -> bool:
        return normalize_name(stem) in self._candidates_by_stem

    def has_name(self, file_name: str) -> bool:
        """Returns whether an image has the stem of `file_name`, whose image suffix is optional."""
        return self.has_stem(_strip_image_suffix(file_name))

    def resolve_names(self, names: Sequence[str], label_directory: str, split: str | None) -> list[list[str]]:
        """Returns the best-matching files for each name: none if it is missing, several if it is ambiguous.

        Another image with the same name must not replace a missing one. So a file is rejected if another name matches
        it better, or if its directory matches worse than the median of all matches.

        Args:
            names: Image names, paths or URLs, as the annotations spell them.
            label_directory: The directory of those annotations.
            split: Their split, if it is known.
        """
        matches = [self._find_best_match(name, label_directory, split) for name in names]
        locations = sorted((score.matched_depth, score.directory.proximity) for score, _ in matches if score)
        best_name_scores: dict[str, tuple[bool, int]] = {}
        for score, paths in matches:
            if score:
                best_name_scores[paths[0]] = max(best_name_scores.get(paths[0], score.name_score), score.name_score)
        resolved = []
        for name, (score, paths) in zip(names, matches, strict=True):
            if score is None:
                resolved.append(_find_unindexed_image(name, label_directory))
                continue
            median_depth, median_proximity = locations[len(locations) // 2]
            is_outlier = score.matched_depth < min(median_depth, len(split_path(name)) - 1) or (
                score.matched_depth == median_depth == 0 and score.directory.proximity < median_proximity
            )
            resolved.append([] if is_outlier or score.name_score < best_name_scores[paths[0]] else paths)
        return resolved

    def _find_best_match(
        self, name: str, label_directory: str, split: str | None
    ) -> tuple[_MatchScore | None, list[str]]:
        for spelling in (name, urllib.parse.unquote(name).rpartition("?d=")[2]):  # Label Studio writes URLs.
            *directories, file_name = split_path(spelling.strip()) or [""]
            # `a.webp` is that file, else the stem of `a.webp.jpg`, else `a` with another suffix.
            same_stem = self._candidates_by_stem.get(normalize_name(_strip_image_suffix(file_name)))
            candidates = (
                (same_stem and same_stem.select_by_name(file_name))
                or self._candidates_by_stem.get(normalize_name(file_name))
                or same_stem
            )
            if candidates:
                paths = self._filter_candidates(candidates, directories, label_directory, split)
                scores = [self._score_match(path, directories, file_name, label_directory, split) for path in paths]
                best_score = max(scores)
                return best_score, [path for path, score in zip(paths, scores, strict=True) if score == best_score]
        return None, []

    def _filter_candidates(
        self, candidates: _Candidates, directories: list[str], label_directory: str, split: str | None
    ) -> list[str]:
        """Returns the paths that are best by the leading fields of `_MatchScore`, without scoring each of them."""

        def is_split_compatible(path: str) -> bool:
            return self._get_split(os.path.dirname(path)) in (None, split)

        if len(candidates.paths) > 1:
            parents = [normalize_name(directory) for directory in reversed(directories)]
            candidates = candidates.select_longest_match(parents, _list_normalized_parents)
        if len(candidates.paths) > 1 and split:
            candidates = candidates.select_by_key(split, is_split_compatible, True) or candidates
        return candidates.select_longest_match(split_path(label_directory), _list_directories).paths

    def _score_match(
        self, path: str, directories: list[str], file_name: str, label_directory: str, split: str | None
    ) -> _MatchScore:
        """Scores the file at `path` for the image name that consists of `directories` and `file_name`."""
        image_directory, image_name = os.path.split(path)
        parents = [normalize_name(directory) for directory in reversed(directories)]
        return _MatchScore(
            has_same_suffix=normalize_name(image_name) == normalize_name(file_name),
            matched_depth=_count_common_prefix(_list_normalized_parents(path), parents) if parents else 0,
            directory=self._get_directory_score(image_directory, label_directory, split),
            is_literal_path=image_directory == os.path.join(label_directory, *directories),
            is_in_image_directory=_get_parent_name(path) in _IMAGE_DIRECTORIES,
            has_same_case=image_name.startswith(file_name),
        )

    def _score_directory(self, image_directory: str, label_directory: str, split: str | None) -> _DirectoryScore:
        image_split = self._get_split(image_directory)
        return _DirectoryScore(
            is_split_compatible=not (image_split and split and image_split != split),
            common_prefix_length=_count_common_prefix(split_path(image_directory), split_path(label_directory)),
            is_same_split=image_split == split,
        )


def _strip_image_suffix(file_name: str) -> str:
    return get_stem(file_name) if is_image(file_name) else file_name


def _normalize_file_name(path: str) -> str:
    return normalize_name(os.path.basename(path))


def _get_parent_name(path: str) -> str:
    return os.path.basename(os.path.dirname(path)).lower()


def _get_component(get_components: Callable[[str], list[str]], depth: int, path: str) -> str | None:
    components = get_components(path)
    return components[depth] if depth < len(components) else None


def _list_directories(path: str) -> list[str]:
    return split_path(path)[:-1]


def _list_normalized_parents(path: str) -> list[str]:
    """Returns the normalized directory names of `path`, innermost first."""
    return _list_directories(normalize_name(path))[::-1]


def _count_common_prefix(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))


def _find_copies_among_labels(images: Sequence[str]) -> dict[str, None]:
    """Returns, as an ordered set, each image such as `labels/val/a.jpg` for which `images/val/a.*` exists."""

    @functools.cache
    def mask_directory(directory: str, is_label: bool) -> list[tuple[str, ...]]:
        """Returns the components of `directory` once for each label (or image) component, with that one blank."""
        names = split_path(directory)
        is_match = _LABEL_DIRECTORY.fullmatch if is_label else lambda name: name.lower() in _IMAGE_DIRECTORIES
        return [(*names[:index], "", *names[index + 1 :]) for index, name in enumerate(names) if is_match(name)]

    def list_keys(path: str, is_label: bool) -> list[tuple[tuple[str, ...], str]]:
        return [(masked, get_stem(path)) for masked in mask_directory(os.path.dirname(path), is_label)]

    candidates = [path for path in images if list_keys(path, is_label=True)]
    original_keys = {key for path in images for key in list_keys(path, is_label=False)} if candidates else set()
    return dict.fromkeys(path for path in candidates if not original_keys.isdisjoint(list_keys(path, is_label=True)))


def _find_unindexed_image(name: str, label_directory: str) -> list[str]:
    """Returns at most one file for a `name` that has an unusual suffix, or leads out of the dataset's root."""
    parent = os.path.dirname(label_directory)
    directories = (label_directory, parent, os.path.join(parent, "images"))
    paths = (os.path.join(directory, name.replace("\\", "/")) for directory in directories)
    return [os.path.normpath(path) for path in paths if os.path.isfile(path)][:1]
