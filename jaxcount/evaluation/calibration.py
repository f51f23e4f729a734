"""Fits each class's count factor, soft threshold and conformal interval on held-out images."""

from collections.abc import Sequence

import numpy as np

from jaxcount.data.splitting import MIN_CALIBRATION_IMAGES
from jaxcount.inference import blocks
from jaxcount.runs.manifest import COVERAGE, Calibration

MIN_SMALL_SAMPLE_RATIO = 1.25
"""A small sample consists mostly of training images. A larger bias on them is underfitting, which other images share.
A smaller one does not predict the bias on other images."""
CANDIDATE_THRESHOLDS = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)
MIN_STANDARD_ERRORS = 2.0
"""The gain over plain summing that a threshold needs. On crowded scenes a smaller gain is noise."""


def fit_conformal_interval(predicted: np.ndarray, true: np.ndarray) -> Calibration:
    """Fits a 90% conformal interval to (images,) counts that were used neither in training nor to select a checkpoint.

    Returns:
        A calibration with a `radius` or, if there are too few images, with `why_no_interval`.
    """
    image_count = len(true)
    if image_count < MIN_CALIBRATION_IMAGES:
        reason = (
            f"a 90% interval needs {MIN_CALIBRATION_IMAGES} held-out images to calibrate on, "
            f"and this run had {image_count}"
        )
        return Calibration(images=image_count, why_no_interval=reason)

    residuals = np.abs(predicted - true) / Calibration.compute_error_scale(predicted)
    # The residual of rank 0.9 (n + 1), interpolated: rounding the rank up would give 15 images a 94% interval.
    # Large residuals are sparse, so the interpolation is between reciprocals, or one outlier would set the width.
    radius = float(-1 / np.quantile(-1 / residuals.clip(min=1e-9), COVERAGE, method="weibull"))
    return Calibration(radius=radius, images=image_count, why_no_interval=None)


def fit_count_factor(predicted: np.ndarray, true: np.ndarray, image_count: int | None = None) -> float:
    """Returns the ratio of the totals of (images,) true and predicted counts, shrunk toward 1 by its sampling noise.

    With too few images for an interval, only a ratio beyond `MIN_SMALL_SAMPLE_RATIO` or its reciprocal is corrected.

    Args:
        image_count: The size of the whole set, where `true` is a leave-one-out subset of it.
    """
    if predicted.sum() <= 0 or true.sum() <= 0:
        return 1.0
    ratio = true.sum() / predicted.sum()
    if (image_count or len(true)) < MIN_CALIBRATION_IMAGES and max(ratio, 1 / ratio) < MIN_SMALL_SAMPLE_RATIO:
        return 1.0
    # One image has no sample variance, so its count is taken to be Poisson.
    count_variance = np.var(true - ratio * predicted, ddof=1) if len(true) > 1 else true.sum()
    variance = count_variance / (len(true) * predicted.mean() ** 2)
    shift = ratio - 1
    return float(1 + shift * max(0, 1 - variance / shift**2)) if shift else 1.0


def calibrate_classes(
    block_counts: Sequence[np.ndarray],
    true: np.ndarray,
    true_totals: np.ndarray,
    fit_factor: bool,
    fit_threshold: bool,
    train_image_count: int = 0,
) -> tuple[Calibration, tuple[Calibration, ...]]:
    """Fits each class's threshold and count factor, and intervals that account for the selection of both.

    Args:
        block_counts: Each image's uncalibrated counts, of shape (classes, block rows, block columns).
        true: The true counts, of shape (images, classes).
        true_totals: The true totals, of shape (images,).
        train_image_count: How many of the last images are training images, which no interval is fitted to.

    Returns:
        The calibration of the total, and that of each class if there are several.
    """
    holdout_size, class_count = len(true) - train_image_count, true.shape[1]
    thresholds = (
        CANDIDATE_THRESHOLDS if fit_threshold and holdout_size >= MIN_CALIBRATION_IMAGES else CANDIDATE_THRESHOLDS[:1]
    )
    totals = [
        (counts * blocks.compute_block_mask(counts, [threshold])).sum((1, 2), np.float64)
        for counts in block_counts
        for threshold in thresholds
    ]
    by_class = np.reshape(totals, (len(true), len(thresholds), class_count)).transpose(2, 0, 1)

    calibrations, leave_one_out = [], np.empty((holdout_size, class_count))
    for class_index, (predicted, counts) in enumerate(zip(by_class, true.T, strict=True)):
        # Each residual uses the threshold and factor fitted to the other images, or the interval would be too narrow.
        for image_index in range(holdout_size):
            mask = np.arange(len(true)) != image_index
            best_index, factor = _select_threshold(predicted[mask], counts[mask], fit_factor, len(true))
            leave_one_out[image_index, class_index] = predicted[image_index, best_index] * factor
        best_index, factor = _select_threshold(predicted, counts, fit_factor, len(true))
        calibration = fit_conformal_interval(leave_one_out[:, class_index], counts[:holdout_size])
        calibrations.append(calibration.model_copy(update={"factor": factor, "threshold": thresholds[best_index]}))
    if class_count == 1:
        return calibrations[0], ()
    return fit_conformal_interval(leave_one_out.sum(1), true_totals[:holdout_size]), tuple(calibrations)


def _select_threshold(predicted: np.ndarray, true: np.ndarray, fit_factor: bool, image_count: int) -> tuple[int, float]:
    """Returns the index and count factor of the best column of the (images, thresholds) totals `predicted`.

    The best has the lowest RMSE among column 0 and the columns with a significantly lower error than it.
    """
    factors = [fit_count_factor(column, true, image_count) if fit_factor else 1.0 for column in predicted.T]
    if len(true) < 2:
        return 0, factors[0]
    errors = np.abs(predicted * factors - true[:, None])
    # The test is on absolute errors, since one outlier would dominate the variance of squared ones.
    gains = errors[:, :1] - errors
    is_eligible = gains.mean(0) >= MIN_STANDARD_ERRORS * gains.std(0, ddof=1) / np.sqrt(len(true))
    # A threshold that suppresses every count of a rare class is never an improvement.
    is_eligible[1:] &= predicted[:, 1:].sum(0) > 0
    best_index = int(np.where(is_eligible, np.square(errors).mean(0), np.inf).argmin())
    return best_index, float(factors[best_index])
