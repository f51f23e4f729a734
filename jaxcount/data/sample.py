"""`Sample` and `Dataset`, which every reader returns, and the names of the splits."""

import hashlib
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import ArrayLike

from jaxcount.data.images import ImageSource
from jaxcount.errors import JaxcountError

STRIDE = 4
"""Every public density map has one cell per 4x4 pixels, rounded up."""
MAX_POINTS = 1_000_000

SPLIT_NAMES = {
    "train": ("train", "training", "train_data", "training_set"),
    "validation": ("validation", "val", "valid", "val_data", "validation_set", "test_a", "a"),
    "test": ("test", "testing", "test_data", "test_set", "test_b", "b"),
}


def get_density_shape(size: tuple[int, int]) -> tuple[int, int]:
    """Returns the shape of the density map of an image whose height and width are `size`."""
    return math.ceil(size[0] / STRIDE), math.ceil(size[1] / STRIDE)


def get_canonical_split(name: str) -> str | None:
    """Returns "train", "validation" or "test" for any name in `SPLIT_NAMES`, and None for other names."""
    return next((split for split, names in SPLIT_NAMES.items() if name.lower() in names), None)


def parse_directory_split(name: str) -> str | None:
    """Returns the split of a directory name such as `train2017`, `Val Images` or `images_test`."""
    name = re.sub(r"[\s-]+", "_", name.lower())
    name = re.sub(r"^(images|photos|labels)_|_?(images|imgs|photos|labels|data|set|(19|20)\d\d)$", "", name)
    # "a" and "b" are the contest's splits on the command line, but are too generic as directory names.
    return get_canonical_split(name) if len(name) > 1 else None


def parse_path_split(path: Path, root: Path) -> str | None:
    """Returns the split of the directories between `root` and `path`, both exclusive.

    A held-out split takes precedence, so that `training/test/a.jpg` is not trained on.
    """
    directories = path.parts[len(root.parts) : -1] if path.is_relative_to(root) else ()
    splits = [split for split in map(parse_directory_split, directories) if split]
    return next((split for split in splits if split != "train"), "train" if splits else None)


def parse_file_split(path: Path) -> str | None:
    """Returns the split of a file name such as `instances_val2017.json` or `train_points.csv`."""
    words = re.findall(r"test_[ab]\b|[a-z]+", path.stem.lower())
    splits = {split for word in words if len(word) > 1 and (split := get_canonical_split(word))}
    return splits.pop() if len(splits) == 1 else None


def build_point_limit_error(name: str) -> JaxcountError:
    return JaxcountError(f"{name}: exceeds the limit of {MAX_POINTS:,} points per image; split the image into tiles")


def convert_points(name: str, points: ArrayLike) -> np.ndarray:
    """Returns (n, 2) float32 points. `points` may also be empty, or a flat sequence of x, y values."""
    array = np.asarray(points, np.float32)
    if array.size and array.shape[1:] != (2,) and (array.ndim != 1 or array.size % 2):
        raise JaxcountError(f"{name}: the points have the shape {array.shape}, not (n, 2)")
    return array.reshape(-1, 2)


class _LazyDensity:
    """A dataclass field that is set to an array or to a function that loads one, and always returns the array."""

    def __get__(self, sample: "Sample | None", owner: type) -> np.ndarray | None:
        value = vars(sample)["density"] if sample else None
        return _load_density(sample.image.name, value) if sample and callable(value) else value

    def __set__(self, sample: "Sample", value: np.ndarray | Callable[[], np.ndarray] | None) -> None:
        vars(sample)["density"] = (
            _validate_density(sample.image.name, value) if isinstance(value, np.ndarray) else value
        )


@lru_cache(maxsize=4)  # One entry per thread that builds targets.
def _load_density(name: str, load: Callable[[], np.ndarray]) -> np.ndarray:
    return _validate_density(name, load())


def _validate_density(name: str, density: np.ndarray) -> np.ndarray:
    if not np.isfinite(density).all():
        raise JaxcountError(f"{name}: its density map has values that are not finite")
    if (density < -1e-6).any():
        raise JaxcountError(f"{name}: its density map has negative values")
    return density


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and its labels. Points take precedence over a density map."""

    image: ImageSource
    points: np.ndarray | None = None
    """(n, 2) positions as x, y, in pixels of the upright image. A point slightly outside the image is counted."""
    density: _LazyDensity = _LazyDensity()
    """A 2-D map of any resolution that covers the image and sums to the count. A file is loaded on access."""
    classes: tuple[str, ...] | None = None
    """The class name of each point, or None if the dataset has no classes."""
    camera: str | None = None

    def __post_init__(self) -> None:
        if self.points is not None and len(self.points) > MAX_POINTS:
            raise build_point_limit_error(self.image.name)
        if self.points is not None and not np.isfinite(self.points).all():
            raise JaxcountError(f"{self.image.name}: its points have values that are not finite")

    def with_image(self, image: ImageSource) -> "Sample":
        """Returns a copy with `image`. Unlike `dataclasses.replace`, it does not load the density map."""
        if image is self.image:
            return self
        return Sample(image, self.points, vars(self)["density"], self.classes, self.camera)

    def remove_masked_points(self) -> "Sample":
        """Returns the sample without its points on ignored or fully transparent pixels, which predict zero."""
        if self.points is not None and len(self.points):
            with suppress(JaxcountError):  # An unreadable image is reported where it is decoded.
                if (is_masked := self.image.is_masked_at(self.points)).any():
                    indices = np.flatnonzero(~is_masked)
                    classes = self.classes and tuple(self.classes[index] for index in indices)
                    return Sample(self.image, self.points[indices], vars(self)["density"], classes, self.camera)
        return self

    @property
    def is_labeled(self) -> bool:
        return self.points is not None or vars(self)["density"] is not None

    @cached_property
    def digest(self) -> str:
        """A hash of the file name, size and labels. It does not depend on the directory."""
        labels = b"".join(array.tobytes() for array in (self.points, self.density) if array is not None)
        if self.image.ignored:
            labels += np.packbits(self.image.ignored()).tobytes()
        return hashlib.sha256(f"{PurePath(self.image.name).name}{self.image.size}".encode() + labels).hexdigest()[:10]

    @cached_property
    def count(self) -> float:
        """The number of points, or the sum of the density map over the pixels that are not masked."""
        if self.points is not None:
            return float(len(self.points))
        if (density := self.density) is None:
            raise JaxcountError(f"{self.image.name} has no labels")
        with suppress(JaxcountError):
            if (valid_fraction := self.image.get_valid_fraction((density.shape[0], density.shape[1]))) is not None:
                density = density * valid_fraction
        return float(density.sum(dtype=np.float64))


@dataclass(frozen=True)
class Dataset:
    """Samples by split. The contest's set A is `validation`, and its set B is `test`."""

    name: str
    train: list[Sample] = field(default_factory=list)
    validation: list[Sample] = field(default_factory=list)
    test: list[Sample] = field(default_factory=list)
    is_sequential: bool = False
    """Whether the images are video frames, so that neighbors are near-duplicates."""
    format: str = ""
    unlabeled: list[ImageSource] = field(default_factory=list)
    """Images in the dataset's directory that have no labels. They are in no split."""
    unlabeled_splits: dict[ImageSource, str] = field(default_factory=dict)
    """The split that each unlabeled image would be in if it had labels."""

    @property
    def splits(self) -> dict[str, list[Sample]]:
        """The non-empty splits."""
        return {split: samples for split in SPLIT_NAMES if (samples := getattr(self, split))}

    def has_labels(self, split: str) -> bool:
        """Returns whether `split` has a labeled sample."""
        return any(sample.is_labeled for sample in self.splits.get(get_canonical_split(split) or "", ()))

    def get_split(self, name: str) -> list[Sample]:
        """Returns the split with any name in `SPLIT_NAMES`. Raises `JaxcountError` if it is empty."""
        samples = self.splits.get(get_canonical_split(name) or "")
        if not samples:
            raise JaxcountError(f"{self.name} has no {name} split; it has: {', '.join(self.splits)}")
        return samples

    def get_labeled_split(self, name: str) -> list[Sample]:
        """Returns the labeled samples of a split. Raises `JaxcountError` if there are none."""
        samples = [sample for sample in self.get_split(name) if sample.is_labeled]
        if not samples:
            raise JaxcountError(f"{self.name}: the {name} split has no labels")
        return samples
