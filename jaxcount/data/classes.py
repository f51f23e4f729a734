"""Case-insensitive matching of the class names in labels to the classes of a run."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jaxcount.data.sample import Sample
from jaxcount.text import fold_name

MAX_FORMATTED_CLASSES = 8


def get_class_key(name: str) -> str:
    """Returns the normalized form by which class names are compared."""
    return fold_name(name)


def list_class_names(samples: Iterable[Sample], excluded: Iterable[str] = ()) -> tuple[str, ...]:
    """Returns the class names in `samples` that are not excluded, sorted, each in its first spelling."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample.classes or ()):
        spellings.setdefault(get_class_key(name), name.strip())
    return tuple(spellings[name] for name in sorted(spellings.keys() - {"", *map(get_class_key, excluded)}))


def format_class_names(classes: Sequence[str]) -> str:
    """Formats the first `MAX_FORMATTED_CLASSES` names for a message."""
    return ", ".join(map(repr, classes[:MAX_FORMATTED_CLASSES])) + ", ..." * (len(classes) > MAX_FORMATTED_CLASSES)


def find_unclassified_sample(samples: Iterable[Sample]) -> Sample | None:
    """Returns the first sample that has an object without a class."""
    return next((s for s in samples if s.count and not (s.classes and all(map(get_class_key, set(s.classes))))), None)


def select_classes(sample: Sample, classes: Iterable[str]) -> Sample:
    """Returns `sample` with only the points of `classes`. A sample without class labels is returned unchanged."""
    if sample.points is None or sample.classes is None:
        return sample
    selected_keys = set(map(get_class_key, classes))
    indices = [index for index, name in enumerate(sample.classes) if get_class_key(name) in selected_keys]
    return dataclasses.replace(sample, points=sample.points[indices], classes=tuple(sample.classes[i] for i in indices))


def split_by_class(sample: Sample, classes: Sequence[str]) -> list[Sample]:
    """Returns one sample per output channel. A single channel gets every point."""
    return [sample] if len(classes) == 1 else [select_classes(sample, [name]) for name in classes]


def count_by_class(samples: Sequence[Sample], classes: Sequence[str]) -> np.ndarray:
    """Returns the true counts, of shape (images, classes)."""
    return np.reshape(
        [part.count for sample in samples for part in split_by_class(sample, classes)], (-1, len(classes))
    )
