"""Evaluates an ensemble on validation images during training, and calibrates it afterwards."""

import itertools
import logging
import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxcount.config.model import Weights
from jaxcount.config.training import TrainConfig
from jaxcount.data import Sample, classes
from jaxcount.evaluation import familiarity
from jaxcount.evaluation.calibration import MIN_CALIBRATION_IMAGES, calibrate_classes, fit_count_factor
from jaxcount.evaluation.metrics import compute_count_errors
from jaxcount.inference import blocks, flags
from jaxcount.inference.counter import Counter, RawPrediction, compute_working_size
from jaxcount.runs.manifest import RunManifest

log = logging.getLogger(__name__)

MAX_MONITORED_IMAGES, MAX_CONTRAST_IMAGES = 12, 500
REFERENCE_IMAGE_COUNT = 128
"""The number of images that the out-of-distribution detector is fitted on: validation images, then training ones."""
COLLAPSE_FRACTION = 0.01
"""A member has collapsed if all its counts are below this fraction of the mean true count, and below 0.5."""


@dataclass(frozen=True)
class Evaluator:
    config: TrainConfig
    manifest: RunManifest
    monitored_samples: list[Sample]
    """Evaluated during training."""
    calibration_samples: list[Sample]
    training_samples: list[Sample]

    @classmethod
    def from_splits(
        cls, config: TrainConfig, manifest: RunManifest, training: list[Sample], validation: list[Sample]
    ) -> Self:
        # Decoding the images also reports a damaged validation image before training starts.
        measured = validation + training[:: math.ceil(len(training) / MAX_CONTRAST_IMAGES)]
        manifest = manifest.model_copy(update={"blank_contrast": fit_blank_contrast(measured, manifest.view.scale)})
        if config.keep != "validation":
            return cls(config, manifest, validation[:MAX_MONITORED_IMAGES], validation, training)
        # Images that select the checkpoint would bias the calibration, so the two sets are disjoint.
        middle = len(validation) // 2
        return cls(config, manifest, validation[:middle], validation[middle:], training)

    @property
    def reference_samples(self) -> list[Sample]:
        """The calibration samples, padded with random training samples to `REFERENCE_IMAGE_COUNT`."""
        order = np.random.default_rng(0).permutation(len(self.training_samples))
        padding = order[: max(0, REFERENCE_IMAGE_COUNT - len(self.calibration_samples))]
        return self.calibration_samples + [self.training_samples[index] for index in padding]

    @property
    def factor_samples(self) -> list[Sample]:
        """The samples that fit the count factor. A short run's overcounting shows on its training images too."""
        return (
            self.reference_samples
            if len(self.calibration_samples) < MIN_CALIBRATION_IMAGES
            else self.calibration_samples
        )

    def limit_monitored_samples(self, max_count: int | None) -> Self:
        return replace(self, monitored_samples=self.monitored_samples[:max_count])

    def compute_metrics(self, weights: Weights) -> dict[str, Any]:
        """Returns the errors of the uncalibrated counts of the monitored samples."""
        if not self.monitored_samples:
            return {}
        predicted, true = self.count_samples(weights, self.monitored_samples)
        errors = predicted - true[:, None]
        member_metrics = {"member_rmse": np.sqrt(np.square(errors).mean(0)), "member_bias": errors.mean(0)}
        return _summarize_errors(predicted, true) | {name: values.tolist() for name, values in member_metrics.items()}

    def count_samples(self, weights: Weights, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the uncalibrated counts, of shape (images, members), and the true counts."""
        return self._sum_blocks(
            [prediction.block_counts for prediction in self._predict_raw(weights, samples)], samples
        )

    def calibrate_ensemble(
        self, weights: Weights, epochs: float, deadline: float = math.inf
    ) -> tuple[RunManifest, Weights, list[float]]:
        """Drops collapsed members, and calibrates the others on as many images as `deadline` allows.

        Returns:
            The finished or failed manifest, the remaining members, and their totals for the calibration samples.
        """
        samples = self.reference_samples
        indices = itertools.takewhile(
            lambda i: i < MIN_CALIBRATION_IMAGES or time.monotonic() < deadline, range(len(samples))
        )
        predictions = self._predict_raw(weights, (samples[index] for index in indices))
        manifest = familiarity.fit_flag_limits(self.manifest, predictions)

        samples = self.factor_samples[: len(predictions)]
        block_counts = [mask_blank_image(each, manifest) for each in predictions[: len(samples)]]
        is_collapsed = _find_collapsed(*self._sum_blocks(block_counts, samples)) & (epochs >= 1)
        if is_collapsed.any():  # The validation images may be few or empty, so the densest training images confirm it.
            densest = sorted(self.training_samples, key=lambda sample: -sample.count)[:4]
            is_collapsed &= _find_collapsed(*self.count_samples(weights, densest))
        if is_collapsed.all():
            return manifest.model_copy(update={"status": "failed"}), weights, [0.0] * len(self.calibration_samples)
        if is_collapsed.any():
            seeds = (self.config.seed + np.flatnonzero(is_collapsed)).tolist()
            log.warning("Seeds %s count zero everywhere, and are dropped from the ensemble.", seeds)
            block_counts = [members[~is_collapsed] for members in block_counts]
            weights = {name: members[~is_collapsed] for name, members in weights.items()}
        manifest = self._fit_calibration(manifest, block_counts, samples)
        return manifest, weights, manifest.metrics.get("held_out", {}).get("predicted", [])

    def _predict_raw(self, weights: Weights, samples: Iterable[Sample]) -> list[RawPrediction]:
        return list(Counter(self.manifest, weights).predict_raw(sample.image for sample in samples))

    def _sum_blocks(self, block_counts: list[np.ndarray], samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        predicted = [members.sum((1, 2, 3), np.float64) for members in block_counts]
        return np.reshape(predicted, (-1, self.config.seeds)), np.array([sample.count for sample in samples])

    def _fit_calibration(
        self, manifest: RunManifest, block_counts: list[np.ndarray], samples: list[Sample]
    ) -> RunManifest:
        """Returns the finished manifest. The calibration samples precede any training samples in `samples`."""
        config, held_out_count = self.config, min(len(samples), len(self.calibration_samples))
        true, totals = classes.count_by_class(samples, manifest.classes), np.array([sample.count for sample in samples])
        means = [members.mean(0) for members in block_counts]
        calibration, class_calibrations = calibrate_classes(
            means, true, totals, config.count_factor, config.threshold, len(samples) - held_out_count
        )
        update = {"status": "finished", "calibration": calibration, "class_calibrations": class_calibrations}
        manifest = manifest.model_copy(update=update)
        raw = np.array([members.sum((2, 3), np.float64) for members in block_counts])
        calibrated = np.array(
            [blocks.compute_calibrated_counts(members, manifest.calibrations) for members in block_counts]
        )
        # The further factor that each member would get as a run of its own.
        member_factors = [
            fit_count_factor(each, totals) if config.count_factor else 1.0 for each in calibrated.sum(2).T
        ]
        metrics: dict[str, Any] = {"member_factors": member_factors}
        if held_out_count:
            true, totals = true[:held_out_count], totals[:held_out_count]
            raw, calibrated = raw[:held_out_count], calibrated[:held_out_count]
            for key, counts in {"validation": calibrated, "validation_before_factor": raw}.items():
                metrics[key] = _summarize_errors(counts.sum(2), totals)
                if class_calibrations:
                    metrics[key]["classes"] = {
                        name: _summarize_errors(counts[..., index], true[:, index])
                        for index, name in enumerate(manifest.classes)
                    }
            metrics["held_out"] = {"true": totals.tolist(), "predicted": calibrated.sum(2).mean(1).tolist()}
        return manifest.model_copy(update={"metrics": metrics})


def fit_blank_contrast(samples: Sequence[Sample], scale: float) -> float:
    """Returns half the minimum contrast of the images that have objects, so that dim scenes are not blank."""

    def measure_contrast(sample: Sample) -> int:
        pixels = sample.image.read_pixels(compute_working_size(sample.image, scale))
        return flags.measure_color_range(pixels) if sample.count else flags.MAX_COLOR_RANGE

    with ThreadPoolExecutor(4) as pool:
        return min(pool.map(measure_contrast, samples)) / 2


def mask_blank_image(prediction: RawPrediction, manifest: RunManifest) -> np.ndarray:
    """Returns the (members, classes, rows, columns) block counts, which are zero if the image is blank."""
    return prediction.block_counts * (prediction.color_range >= manifest.blank_contrast)


def _summarize_errors(predicted: np.ndarray, true: np.ndarray) -> dict[str, Any]:
    return {
        **compute_count_errors(predicted.mean(1), true),
        "member_mae": np.abs(predicted - true[:, None]).mean(0).tolist(),
    }


def _find_collapsed(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    return predicted.max(0, initial=0) <= min(0.5, COLLAPSE_FRACTION * true.mean() if true.any() else 0.5)
