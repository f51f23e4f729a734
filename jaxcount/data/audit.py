"""The summary and the label checks of `jaxcount inspect`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxcount.data import duplicates
from jaxcount.data.annotations.coordinates import is_out_of_bounds
from jaxcount.data.sample import Dataset, Sample
from jaxcount.errors import JaxcountError

UNNAMED_CLASS = "(no class)"
COINCIDENT_DISTANCE = 0.5
"""In pixels. Two points within it are probably one double click."""
OUTLIER_FACTOR, MIN_SAMPLES_FOR_OUTLIERS = 5, 10
"""A count is an outlier above this multiple of the dataset's 90th percentile."""


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Returns the JSON-serializable summary of `dataset`. Decodes each image once, as a thumbnail."""
    samples = [sample for samples in dataset.splits.values() for sample in samples]
    images = [_describe_sample(split, sample) for split, members in dataset.splits.items() for sample in members]
    thumbnails = duplicates.compute_thumbnails([sample.image for sample in samples])
    problems = [
        (sample, str(error).removeprefix(f"{sample.image.name}: "))
        for sample, error in zip(samples, thumbnails, strict=True)
        if isinstance(error, JaxcountError) and sample.image.source is not None
    ]
    problems += _find_label_problems([sample for sample in samples if sample.is_labeled])
    class_counts = Counter(name or UNNAMED_CLASS for sample in samples for name in sample.classes or ())
    return {
        "format": dataset.format,
        "classes": dict(sorted(class_counts.items())),
        "cameras": dict(sorted(Counter(sample.camera for sample in samples if sample.camera).items())),
        "images": images,
        "unlabelled": [image.name for image in dataset.unlabeled],
        "suspicious": [{"name": sample.image.name, "problem": problem} for sample, problem in problems],
        "duplicates": [
            [{key: images[index][key] for key in ("name", "split")} for index in group]
            for group in duplicates.group_duplicates(thumbnails)
        ],
    }


def _describe_sample(split: str, sample: Sample) -> dict[str, Any]:
    height, width = sample.image.size_if_readable or (None, None)
    return {
        "name": sample.image.name,
        "split": split,
        "width": width,
        "height": height,
        "count": sample.count if sample.is_labeled else None,
        "classes": dict(Counter(name or UNNAMED_CLASS for name in sample.classes or ())),
        "camera": sample.camera,
    }


def _find_label_problems(samples: Sequence[Sample]) -> Iterator[tuple[Sample, str]]:
    from scipy.spatial import KDTree

    counts = [sample.count for sample in samples]
    percentile = np.quantile(counts, 0.9, method="lower") if len(counts) >= MIN_SAMPLES_FOR_OUTLIERS else np.inf
    for sample in samples:
        if sample.count > OUTLIER_FACTOR * (percentile + 1):
            yield sample, f"has {sample.count:.0f} objects, but 90% of the images have at most {percentile:.0f}"
        if sample.points is None or not len(sample.points):
            continue
        if (size := sample.image.size_if_readable) and (outside_count := is_out_of_bounds(sample.points, size).sum()):
            yield sample, f"points outside the image, which are counted: {outside_count}"
        unique_points = np.unique(sample.points, axis=0)
        distances, _ = KDTree(unique_points).query(unique_points, [2], distance_upper_bound=COINCIDENT_DISTANCE)
        if coincident_count := len(sample.points) - len(unique_points) + (np.isfinite(distances).sum() + 1) // 2:
            yield sample, f"points on the same position as another, which are counted: {coincident_count}"
