"""Writes the contest's `submission.npz`, and scores it as the contest does."""

import logging
import os
import re
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from jaxcount import files
from jaxcount.data import Dataset, Sample, clips
from jaxcount.data.sample import get_density_shape
from jaxcount.errors import JaxcountError, wrap_read_errors
from jaxcount.evaluation.metrics import CountErrors, compute_count_errors
from jaxcount.progress import track_progress

if TYPE_CHECKING:
    from jaxcount.inference.counter import Counter

log = logging.getLogger(__name__)

SPLITS = {"pred_a": "validation", "pred_b": "test"}
CONTEST_SHAPE = (100, 1, 180, 320)


class SubmissionScore(TypedDict):
    """The errors on test sets A and B."""

    pred_a: CountErrors
    pred_b: CountErrors


def write_submission(counter: "Counter", dataset: Dataset, path: Path, scale: float | None = None) -> None:
    """Writes the density map of every image of test sets A and B. Replaces only a file that is a submission.

    Args:
        scale: As in `Counter.count`.
    """
    if os.path.lexists(path) and not _is_submission(path):
        raise JaxcountError(f"{path}: already exists and is not a submission. Choose another path for --out")
    splits = {key: _collect_samples(dataset, key) for key in SPLITS}
    shapes = {key: _get_expected_shape(samples) for key, samples in splits.items()}
    arrays = {}
    for key, samples in splits.items():
        images = clips.attach_windows([sample.image for sample in samples], counter.manifest.model.frames)
        maps = track_progress(counter.densities(images, scale), len(samples), key)
        arrays[key] = np.stack(list(maps))[:, None]
        _validate_maps(f"{path} was not written: {key}", arrays[key], shapes[key])
    with files.write_atomically(path) as staging, staging.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    if other_shapes := {"x".join(map(str, shape)) for shape in shapes.values() if shape != CONTEST_SHAPE}:
        log.warning("The maps in %s are %s, not the contest's 100x1x180x320.", path, " and ".join(sorted(other_shapes)))


def score_submission(path: Path, dataset: Dataset) -> SubmissionScore:
    """Returns the count errors of each array in the submission, over the images that have labels."""
    with wrap_read_errors(path, "a submission"), np.load(path, allow_pickle=False) as file:
        if missing := [key for key in SPLITS if key not in file]:
            raise JaxcountError(f"{path}: has no {missing[0]}, so the contest would score it zero")
        arrays = {key: file[key] for key in SPLITS}
    results = {}
    for key, split in SPLITS.items():
        samples = _collect_samples(dataset, key)
        if not (indices := [index for index, sample in enumerate(samples) if sample.is_labeled]):
            raise JaxcountError(f"{dataset.name}: the {split} split has no labels")
        _validate_maps(f"{path} would score zero: {key}", arrays[key], _get_expected_shape(samples))
        counts = arrays[key].sum((1, 2, 3), np.float64)
        results[key] = compute_count_errors(counts[indices], [samples[index].count for index in indices])
    return {"pred_a": results["pred_a"], "pred_b": results["pred_b"]}


def _is_submission(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return set(archive.namelist()) == {f"{key}.npy" for key in SPLITS}
    except zipfile.BadZipFile:
        return False


def _collect_samples(dataset: Dataset, key: str) -> list[Sample]:
    """Returns every image of the array `key`, labeled or not: table rows in their order, files in natural order."""
    split, directory_name = SPLITS[key], key.replace("pred", "test")
    unlabeled = [Sample(image) for image, name in dataset.unlabeled_splits.items() if name == split]
    if not (samples := dataset.splits.get(split, []) + unlabeled):
        raise JaxcountError(f"{dataset.name}: has no images for {key}; expected a directory named {directory_name}")
    # `val/` and `test_a/` are one split, but only `test_a/` is submitted if both exist.
    samples = [sample for sample in samples if directory_name in Path(sample.image.name.lower()).parts] or samples
    if any(isinstance(sample.image.source, Path) for sample in samples):
        samples.sort(key=lambda sample: (_get_natural_sort_key(sample.image.name), sample.image.name))
    return samples


def _get_natural_sort_key(name: str) -> list[list[str | int]]:
    """Compares runs of digits as integers and ignores case, so that `2.jpg` precedes `10.jpg`."""
    return [
        [int(token) if token.isdecimal() else token for token in re.split(r"(\d+)", part)]
        for part in Path(name.casefold()).with_suffix("").parts
    ]


def _get_expected_shape(samples: list[Sample]) -> tuple[int, ...]:
    shape = get_density_shape(samples[0].image.size)
    if other := next((sample for sample in samples if get_density_shape(sample.image.size) != shape), None):
        raise JaxcountError(
            f"a submission needs images of one size, but {other.image.name} differs from {samples[0].image.name}"
        )
    return len(samples), 1, *shape


def _validate_maps(subject: str, maps: np.ndarray, shape: tuple[int, ...]) -> None:
    if maps.shape != shape:
        raise JaxcountError(f"{subject} has the shape {maps.shape}, not {shape}")
    if maps.dtype.kind not in "fiub":
        raise JaxcountError(f"{subject} holds {maps.dtype}, not real numbers")
    if not np.isfinite(maps).all():
        raise JaxcountError(f"{subject} holds values that are not finite")
    if (maps < 0).any():
        raise JaxcountError(f"{subject} holds negative values")
