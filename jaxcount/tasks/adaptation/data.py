"""The classes, folds and control images of an adaptation."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcount.config import UNNAMED
from jaxcount.data import Dataset, ImageSource, Sample, clips, duplicates, sources
from jaxcount.data.classes import (
    find_unclassified_sample,
    format_class_names,
    get_class_key,
    list_class_names,
    select_classes,
)
from jaxcount.errors import JaxcountError
from jaxcount.runs.manifest import RunManifest
from jaxcount.tasks.adaptation.cross_validation import assign_folds, group_copies
from jaxcount.tasks.class_selection import MAX_CLASSES

log = logging.getLogger(__name__)

MAX_TRAINING_CONTROLS, MAX_HELD_OUT_CONTROLS = 48, 16
MAX_NEW_IMAGES = 500
MAX_SCORED_IMAGES = 50
"""Bounds the prediction time of cross-validation."""


class AdaptationData(NamedTuple):
    classes: tuple[str, ...]
    """The source run's classes, followed by any new ones."""
    labeled_classes: tuple[str, ...]
    """The subset of `classes` that the new images are labeled for."""
    samples: list[Sample]
    groups: np.ndarray
    """A group index for each sample, which copies of one image share."""
    folds: np.ndarray
    """A fold index for each sample."""
    scored_indices: np.ndarray
    """The indices of the samples that cross-validation scores, from every fold."""
    training_controls: list[ImageSource]
    held_out_controls: list[ImageSource]

    @property
    def fold_count(self) -> int:
        return int(self.folds.max()) + 1


def build_adaptation_data(
    run: RunManifest, datasets: Sequence[Dataset], control_paths: Sequence[str], new_class: str | None, seed: int
) -> AdaptationData:
    samples = [
        sample
        for dataset in datasets
        for sample in (*dataset.get_labeled_split("train"), *dataset.validation)
        if sample.is_labeled
    ]
    if len(samples) > MAX_NEW_IMAGES:
        raise JaxcountError(
            f"{datasets[0].name}: adapt takes 2 to {MAX_NEW_IMAGES} labeled images. With more, use train --init RUN"
        )
    if not (groups := group_copies(samples)).any():
        raise JaxcountError(f"{datasets[0].name}: adapt needs 2 or more labeled images that are not copies of another")
    folds = assign_folds(samples, groups, seed)
    # Round-robin over the folds, in random order within each.
    shuffled = np.random.default_rng(seed).permutation(len(samples))
    ranks = np.tril(folds[shuffled, None] == folds[shuffled]).sum(1)
    scored_indices = np.sort(shuffled[np.argsort(ranks, kind="stable")[:MAX_SCORED_IMAGES]])

    if new_class:
        samples = [_assign_class(sample, new_class) for sample in samples]
    elif run.selective:
        samples = [select_classes(sample, run.classes) for sample in samples]
    classes, labeled_classes = _resolve_classes(run, samples, new_class)

    training_controls, held_out_controls = _split_controls(control_paths, samples, seed)
    return AdaptationData(
        classes, labeled_classes, samples, groups, folds, scored_indices, training_controls, held_out_controls
    )


def _split_controls(
    paths: Sequence[str], samples: Sequence[Sample], seed: int
) -> tuple[list[ImageSource], list[ImageSource]]:
    """Returns random training and held-out images of `paths`, without duplicates or any of the new `samples`."""
    excluded = {duplicates.compute_image_digest(sample.image) for sample in samples}
    images = [image for path in paths for image in sources.read_training_images(path)]
    indices = np.random.default_rng(seed).permutation(len(images))[
        : 2 * (MAX_TRAINING_CONTROLS + MAX_HELD_OUT_CONTROLS)
    ]
    by_hash = {duplicates.compute_image_digest(images[index]): images[index] for index in indices}
    controls = [image for image_hash, image in by_hash.items() if image_hash not in excluded]
    if len(controls) < 2:
        raise JaxcountError(f"{paths[0]}: adapt needs two or more control images that are not among the new ones")
    if clips.is_video_dataset(Dataset("", list(map(Sample, images)))):  # Its last frames are held out, as in training.
        controls.sort(key=clips.parse_frame_position, reverse=True)
    held_out_count = min(MAX_HELD_OUT_CONTROLS, max(1, len(controls) // 4))
    return controls[held_out_count:][:MAX_TRAINING_CONTROLS], controls[:held_out_count]


def _assign_class(sample: Sample, name: str) -> Sample:
    """Assigns the class `name` to the points without a class, and drops the points of other classes."""
    if sample.points is None:
        raise JaxcountError(f"{sample.image.name}: has only a density map, and a new class needs points")
    names = tuple(label or name for label in sample.classes or [""] * len(sample.points))
    return select_classes(dataclasses.replace(sample, classes=names), [name])


def _resolve_classes(
    run: RunManifest, samples: Sequence[Sample], new_class: str | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the adapted run's classes, and those that `samples` are labeled for."""
    if new_class and get_class_key(new_class) in map(get_class_key, run.classes):
        raise JaxcountError(f"the run already counts {new_class!r}; omit --new-class to adapt it to a new camera")
    if not any(sample.count for sample in samples):
        raise JaxcountError(f"the new images have no labeled {repr(new_class) if new_class else 'objects'}")
    unnamed = find_unclassified_sample(samples)
    if not new_class and len(run.classes) == 1 and (run.classes == UNNAMED or unnamed):
        return run.classes, run.classes
    if unnamed:
        raise JaxcountError(
            f"{unnamed.image.name}: has objects of no class, but the run counts {format_class_names(run.classes)}. "
            "Give each object a class, or name a new one with --new-class"
        )
    classes = (*run.classes, *list_class_names(samples, excluded=run.classes))
    if len(classes) > MAX_CLASSES:
        raise JaxcountError(f"that would make {len(classes)} classes, more than the limit of {MAX_CLASSES}")
    if new := classes[len(run.classes) :]:
        log.info("The run learns %s beside %s.", format_class_names(new), format_class_names(run.classes))
    present = set(map(get_class_key, list_class_names(samples)))
    return classes, tuple(name for name in classes if get_class_key(name) in present)
