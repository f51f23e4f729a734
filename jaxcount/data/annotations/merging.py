"""Combines all entries for one image into one sample, without counting an object twice."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcount.data.annotations.base import ImageLabels
from jaxcount.data.annotations.coordinates import check_density_size, mask_crowds, transform_points
from jaxcount.data.annotations.matching import normalize_path
from jaxcount.data.images import ImageSource
from jaxcount.data.sample import Sample
from jaxcount.errors import JaxcountError
from jaxcount.text import fold_name

DUPLICATE_DISTANCE = 1.0
"""In pixels. Two files that round the position of one object differently stay within it."""


class _PointSet(NamedTuple):
    file: Path
    points: np.ndarray
    classes: list[str]

    def select_class(self, name: str) -> np.ndarray:
        return self.points[[each == name for each in self.classes]]


class SampleBuilder:
    """Builds the samples of one dataset."""

    def __init__(self, entries: Sequence[ImageLabels], mergeable_files: Iterable[Path]) -> None:
        """`mergeable_files` may each have some of the classes of an image. Any other file must have all of them."""
        self._classes = _unify_spellings(name for labels in entries for name in labels.classes)
        self._cameras = _unify_spellings(labels.camera or "" for labels in entries)
        self._file_classes: dict[Path, set[str]] = {file: set() for file in mergeable_files}
        for labels in entries:
            if labels.file in self._file_classes:
                self._file_classes[labels.file].update(self._classes.get(name, "") for name in labels.classes)

    def build_sample(self, image: ImageSource, entries: Sequence[ImageLabels]) -> Sample:
        """`entries` must be all points or all density maps."""
        entries = _join_rows(image, entries)
        camera = next((self._cameras[labels.camera] for labels in entries if labels.camera), None)
        if entries[0].density:
            if len(entries) > 1:
                raise _build_conflict_error(image, entries[0].file, entries[1].file, "as two density maps")
            check_density_size(image, entries[0])
            return Sample(image, density=entries[0].density, camera=camera)
        point_sets = [
            _PointSet(each.file, transform_points(image, each), [self._classes.get(name, "") for name in each.classes])
            for each in entries
        ]
        for first, second in itertools.combinations(point_sets, 2):
            if cause := self._find_conflict(first, second):
                raise _build_conflict_error(image, first.file, second.file, cause)
        points, classes = _concatenate_classes(point_sets)
        return Sample(
            mask_crowds(image, entries), points, classes=tuple(classes) if self._classes else None, camera=camera
        )

    def _find_conflict(self, first: _PointSet, second: _PointSet) -> str | None:
        """Returns why two files are neither copies of each other nor labels of different classes, or None."""
        differing = {
            name
            for name in {*first.classes, *second.classes}
            if not _are_same_points(first.select_class(name), second.select_class(name))
        }
        if not differing:
            return None
        first_classes, second_classes = (self._file_classes.get(each.file) for each in (first, second))
        if not first_classes or not second_classes:
            return "with different points" if first.classes and second.classes else "once as empty"
        if "" in first_classes | second_classes:
            return "with different points that have no class"
        if shared := differing & first_classes & second_classes:
            return f"with different points of the class {min(shared)!r}"
        first_points, second_points = (
            each.points[[name in differing for name in each.classes]] for each in (first, second)
        )
        if 2 * _count_duplicates(first_points, second_points) > min(len(first_points), len(second_points)):
            return "with the same points under different classes"
        return None


def _join_rows(image: ImageSource, entries: Sequence[ImageLabels]) -> list[ImageLabels]:
    """Returns one entry per file. Rows of a table may spell one image name in several ways."""
    by_file: dict[Path, ImageLabels] = {}
    for other in entries:
        if (first := by_file.setdefault(other.file, other)) is other:
            continue
        directories = zip(*(normalize_path(labels.image_name)[-2::-1] for labels in (first, other)), strict=False)
        if not other.line_number or any(left != right for left, right in directories):
            raise JaxcountError(
                f"{other.location}: {first.image_name!r} and {other.image_name!r} both match only {image.name}"
            )
        for (x, y), name in zip(other.points, other.classes, strict=True):
            first.add_point(x, y, name)
        first.camera = first.camera or other.camera
    return list(by_file.values())


def _concatenate_classes(point_sets: Sequence[_PointSet]) -> tuple[np.ndarray, list[str]]:
    """Takes each class from the first file that has it."""
    points, classes = point_sets[0].points, list(point_sets[0].classes)
    for point_set in point_sets[1:]:
        known_classes = set(classes)
        indices = [index for index, name in enumerate(point_set.classes) if name not in known_classes]
        points = np.concatenate([points, point_set.points[indices]])
        classes += [point_set.classes[index] for index in indices]
    return points, classes


def _are_same_points(first: np.ndarray, second: np.ndarray) -> bool:
    return len(first) == len(second) == _count_duplicates(first, second) == _count_duplicates(second, first)


def _count_duplicates(points: np.ndarray, others: np.ndarray) -> int:
    """Counts the `points` within `DUPLICATE_DISTANCE` of one of `others`."""
    from scipy.spatial import KDTree

    return int(np.isfinite(KDTree(others).query(points, distance_upper_bound=DUPLICATE_DISTANCE)[0]).sum())


def _build_conflict_error(image: ImageSource, first: Path, second: Path, cause: str) -> JaxcountError:
    return JaxcountError(
        f"{image.name}: is labeled in both {first} and {second}, {cause}. Name one of them as the data, or move one"
    )


def _unify_spellings(names: Iterable[str]) -> Mapping[str, str]:
    """Maps each name to the most common of the names that differ from it only in case or Unicode normalization."""
    counts = Counter(filter(None, names))
    most_common = {fold_name(name): name for name, _ in reversed(counts.most_common())}
    return {name: most_common[fold_name(name)] for name in counts}
