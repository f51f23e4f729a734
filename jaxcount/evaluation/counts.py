"""Per-image predicted and true counts, and their errors overall and by subset."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxcount.data import ImageSource, Sample, clips
from jaxcount.data.classes import select_classes
from jaxcount.data.splitting import GroupBy, get_group_name
from jaxcount.errors import JaxcountError
from jaxcount.evaluation.metrics import CountErrors, compute_count_errors, compute_game
from jaxcount.inference.counter import Counter
from jaxcount.progress import track_progress
from jaxcount.runs.manifest import RunManifest

COUNT_RANGES = 4


class GridErrors(CountErrors):
    """Count errors, and GAME on 2x2, 4x4 and 8x8 grids."""

    game1: float
    game2: float
    game3: float


class GroupedErrors(GridErrors):
    """Errors overall, per quartile of the true count, and per group (empty if there is only one)."""

    by_count: dict[str, GridErrors]
    by_group: dict[str, GridErrors]


class CountResults(NamedTuple):
    """Arrays with one row per image. The field names are keys in a sweep's `counts-*.json`."""

    true: np.ndarray
    classes: np.ndarray
    """The ensemble's counts, of shape (images, classes)."""
    members: np.ndarray
    """Each member's total, calibrated with its own count factor, of shape (images, members)."""
    game: np.ndarray
    groups: np.ndarray
    flagged: np.ndarray
    scales: np.ndarray

    @classmethod
    def concatenate(cls, results: Iterable["CountResults"]) -> "CountResults":
        return cls(*map(np.concatenate, zip(*results, strict=True)))

    @property
    def predicted(self) -> np.ndarray:
        return self.classes.sum(1)

    @property
    def member_errors(self) -> np.ndarray:
        """Absolute errors, of shape (members, images)."""
        return np.abs(self.members.T - self.true[None])

    def compute_errors(self, mask: np.ndarray | slice = slice(None)) -> GridErrors:
        """Returns the ensemble's errors on the images that `mask` selects."""
        game1, game2, game3 = self.game[mask].mean(0).tolist()
        return {
            **compute_count_errors(self.predicted[mask], self.true[mask]),
            "game1": game1,
            "game2": game2,
            "game3": game3,
        }

    def compute_grouped_errors(self) -> GroupedErrors:
        counts, names = self.true.round(), np.unique(self.groups).tolist()
        ranges = np.searchsorted(np.quantile(counts, np.linspace(0, 1, COUNT_RANGES + 1)[1:-1]), counts)
        masks = (ranges == index for index in np.unique(ranges))
        return {
            **self.compute_errors(),
            "by_count": {f"{counts[m].min():.0f} to {counts[m].max():.0f}": self.compute_errors(m) for m in masks},
            "by_group": {name: self.compute_errors(self.groups == name) for name in names if len(names) > 1},
        }


def count_samples(
    counter: Counter,
    samples: Sequence[Sample],
    scale: float | None = None,
    by: GroupBy | None = None,
    context_frames: Sequence[ImageSource] = (),
) -> CountResults:
    """Predicts the count of each labeled sample.

    Args:
        scale: As in `Counter.count`.
        by: How images are grouped. Default: by camera if every sample names one, and otherwise by directory.
        context_frames: Unlabeled frames that a temporal model may use in its windows.
    """
    manifest, samples = counter.manifest, select_counted_classes(counter.manifest, samples)
    by = by or ("camera" if all(sample.camera for sample in samples) else "folder")
    group_names = [get_group_name(sample, by) for sample in samples]
    images = clips.attach_windows([sample.image for sample in samples], manifest.model.frames, context_frames)
    predictions, rows = track_progress(counter.predict_all(images, scale), len(samples), "Counting"), []
    for sample, group_name, prediction in zip(samples, group_names, predictions, strict=True):
        if isinstance(prediction, JaxcountError):
            raise prediction
        members = np.multiply(prediction.members, manifest.metrics.get("member_factors", 1))
        class_counts, game = prediction.maps.sum((1, 2), np.float64), compute_game(prediction.maps.sum(0), sample)
        rows.append((sample.count, class_counts, members, game, group_name, bool(prediction.flag), prediction.scale))
    return CountResults(*map(np.array, zip(*rows, strict=True)))


def select_counted_classes(manifest: RunManifest, samples: Sequence[Sample]) -> Sequence[Sample]:
    """Drops the points of other classes if the run was trained on a selection of classes."""
    return [select_classes(sample, manifest.classes) for sample in samples] if manifest.selective else samples
