"""Evaluation of an adaptation: the errors on new images, the drift on control images, and the intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxcount.config.model import Weights
from jaxcount.data import classes
from jaxcount.data.sample import STRIDE
from jaxcount.evaluation import familiarity
from jaxcount.evaluation.calibration import calibrate_classes
from jaxcount.inference import blocks
from jaxcount.inference.counter import Counter, RawPrediction, compute_working_size
from jaxcount.input_pipeline.targets import render_sample_density
from jaxcount.runs.manifest import Calibration, RunManifest
from jaxcount.tasks.adaptation.data import AdaptationData
from jaxcount.training.evaluator import fit_blank_contrast, mask_blank_image

GRID_SIZE = 3
"""The regional error is the sum of the absolute count errors in this many rows and columns of regions."""


@dataclass(frozen=True)
class MemberAdaptation:
    """One member's cross-validated MAE on the new images, and its change on held-out control images.

    Attributes:
        gain: `mae_before` minus `mae_after`.
        drift: The mean absolute change of a control image's count.
        drift_share: `drift` as a fraction of the control images' mean count.
    """

    seed: int
    mae_before: float
    mae_after: float
    gain: float
    drift: float
    drift_share: float


class FoldScores(NamedTuple):
    counts: np.ndarray
    regional_errors: np.ndarray


class AdaptationEvaluator:
    """Counts have the shape (images, members, classes), and cover the images of `data.scored_indices`.

    The adapted run keeps the source's preprocessing, thresholds and factors, on which the control counts depend.
    """

    def __init__(self, source: Counter, manifest: RunManifest, data: AdaptationData) -> None:
        before = source.manifest
        self._source_manifest, self._data, self._settings = before, data, manifest.training["recipe"]
        contrast = min(before.blank_contrast, fit_blank_contrast(data.samples, before.view.scale))
        self._manifest = manifest.model_copy(
            update={"status": "finished", "view": before.view, "blank_contrast": contrast}
        )
        self._samples = samples = [data.samples[index] for index in data.scored_indices]
        self._images = [sample.image for sample in samples]
        self._true_counts = classes.count_by_class(samples, data.classes)
        self._is_labeled = np.isin(data.classes, data.labeled_classes)

        predictions = list(source.predict_raw([*self._images, *data.held_out_controls]))
        counts = _count_classes(predictions, before.calibrations, before)
        counts = counts[:, np.arange(self._settings["seeds"]) % source.member_count]
        counts = np.pad(counts, ((0, 0), (0, 0), (0, len(data.classes) - len(before.classes))))
        self.source_counts, self._source_control_counts = np.split(counts, [len(samples)])
        self.source_regional_errors = np.array(
            [
                self._compute_regional_error(index, predictions[index], before.calibrations)
                for index in range(len(samples))
            ]
        )

    def compute_errors(self, counts: np.ndarray) -> np.ndarray:
        """Returns each image's absolute error of the ensemble mean, summed over the labeled classes."""
        return np.abs(counts.mean(1) - self._true_counts)[:, self._is_labeled].sum(1)

    def score_fold(self, weights: Weights, fold: int) -> FoldScores:
        """Scores the images of `fold` with `weights` that were trained on the other folds."""
        counter = Counter(self._manifest, weights)
        is_held_out = self._data.folds[self._data.scored_indices] == fold
        held_out, training = (
            counter.predict_raw(self._images[index] for index in np.flatnonzero(mask))
            for mask in (is_held_out, ~is_held_out)
        )
        calibrations = self._source_manifest.calibrations
        if len(calibrations) < len(self._data.classes):
            calibrations = self._fit_new_class_factors(list(training), self._true_counts[~is_held_out])
        predictions = list(held_out)
        regional_errors = [
            self._compute_regional_error(int(index), prediction, calibrations)
            for index, prediction in zip(np.flatnonzero(is_held_out), predictions, strict=True)
        ]
        return FoldScores(_count_classes(predictions, calibrations, self._manifest), np.array(regional_errors))

    def build_manifest(
        self, weights: Weights, held_out_counts: np.ndarray, strength: float
    ) -> tuple[RunManifest, np.ndarray]:
        """Returns the manifest of the final `weights`, and their counts of the images that they were trained on."""
        counter, image_count = Counter(self._manifest, weights), len(self._images)
        predictions = list(counter.predict_raw([*self._images, *self._data.held_out_controls]))
        calibrations = self._fit_new_class_factors(predictions[:image_count], self._true_counts)
        counts, control_counts = np.split(_count_classes(predictions, calibrations, self._manifest), [image_count])
        total, class_calibrations = self._calibrate_intervals(calibrations, held_out_counts.mean(1))
        metrics = {
            "new_photos": image_count,
            "control_photos": len(control_counts),
            "strength": strength,
            "seeds": self._summarize_members(held_out_counts, control_counts),
        }
        update = {
            "calibration": total,
            "class_calibrations": class_calibrations,
            "metrics": {"adaptation": metrics},
        }
        return familiarity.fit_flag_limits(self._manifest, predictions).model_copy(update=update), counts

    def _compute_regional_error(
        self, index: int, prediction: RawPrediction, calibrations: Sequence[Calibration]
    ) -> float:
        """Sums over the labeled classes of scored image `index`. A class that `prediction` lacks counts zero."""
        sample, predicted = self._samples[index], prediction.block_counts.mean(0)
        predicted = predicted * blocks.compute_block_mask(predicted, [each.threshold for each in calibrations])
        predicted = predicted * np.reshape([each.factor for each in calibrations], (-1, 1, 1))
        size = compute_working_size(sample.image, self._manifest.view.get_working_scale(sample.image.size))
        maps = np.array(
            [render_sample_density(part, size, 0) for part in classes.split_by_class(sample, self._data.classes)]
        )
        residuals = _sum_regions(blocks.sum_blocks(maps, STRIDE))
        residuals[: len(predicted)] -= _sum_regions(predicted)
        return float(np.abs(residuals[self._is_labeled]).sum())

    def _fit_new_class_factors(
        self, predictions: Sequence[RawPrediction], true_counts: np.ndarray
    ) -> tuple[Calibration, ...]:
        """Returns the source's calibrations, then one for each new class, fitted on training images."""
        existing = self._source_manifest.calibrations
        means = [mask_blank_image(prediction, self._manifest).mean(0) for prediction in predictions]
        total, by_class = calibrate_classes(means, true_counts, true_counts.sum(1), True, False, len(predictions))
        return (*existing, *(by_class or (total,))[len(existing) :])

    def _summarize_members(self, held_out_counts: np.ndarray, control_counts: np.ndarray) -> list[dict[str, float]]:
        before, after = (
            np.abs(counts - self._true_counts[:, None])[..., self._is_labeled].sum(2).mean(0)
            for counts in (self.source_counts, held_out_counts)
        )
        drift = np.abs(control_counts - self._source_control_counts).sum(2).mean(0)
        columns = {
            "mae_before": before,
            "mae_after": after,
            "gain": before - after,
            "drift": drift,
            "drift_share": drift / self._source_control_counts.sum(2).mean(0).clip(min=1),
        }
        return [
            {"seed": self._settings["seed"] + member}
            | {name: float(values[member]) for name, values in columns.items()}
            for member in range(len(drift))
        ]

    def _calibrate_intervals(
        self, calibrations: Sequence[Calibration], predicted: np.ndarray
    ) -> tuple[Calibration, tuple[Calibration, ...]]:
        """Returns the total's calibration and, if there are several classes, each one's."""
        true, source, is_labeled = self._true_counts, self._source_manifest, self._is_labeled
        # `predicted` is already corrected and out of sample, so no factor or threshold is fitted.
        total, by_class = calibrate_classes(list(predicted[..., None, None]), true, true.sum(1), False, False)
        merged = tuple(
            _merge_intervals(old, new, is_labeled[index], is_old=index < len(source.classes))
            for index, (old, new) in enumerate(zip(calibrations, by_class or (total,), strict=True))
        )
        if not by_class:
            return merged[0], ()
        return _merge_intervals(Calibration(radius=source.calibration.radius), total, is_labeled.all(), True), merged


def _sum_regions(block_counts: np.ndarray) -> np.ndarray:
    """Sums (classes, rows, columns) to (classes, `GRID_SIZE`, `GRID_SIZE`). A region has whole blocks, or none."""
    for axis in (1, 2):
        block_counts = np.stack([part.sum(axis) for part in np.array_split(block_counts, GRID_SIZE, axis)], axis)
    return block_counts


def _count_classes(
    predictions: Sequence[RawPrediction], calibrations: Sequence[Calibration], manifest: RunManifest
) -> np.ndarray:
    """Returns calibrated counts of shape (images, members, classes)."""
    return np.array(
        [
            blocks.compute_calibrated_counts(mask_blank_image(prediction, manifest), calibrations)
            for prediction in predictions
        ]
    )


def _merge_intervals(old: Calibration, new: Calibration, is_labeled: Any, is_old: bool) -> Calibration:
    """Returns the correction of `old` with an interval that covers both the old and the new images, or with none."""
    if not is_labeled:
        new = Calibration(why_no_interval="the images that it was adapted on do not label every class")
    elif new.radius is not None and is_old:
        unknown = Calibration(why_no_interval="the source run had none for its own images")
        new = unknown if old.radius is None else new.model_copy(update={"radius": max(old.radius, new.radius)})
    return new.model_copy(update={"factor": old.factor, "threshold": old.threshold})
