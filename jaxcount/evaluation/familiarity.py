"""Fits the limits outside which an image is flagged, from a run's own images."""

from collections.abc import Sequence

import numpy as np

from jaxcount.inference.counter import RawPrediction
from jaxcount.runs.manifest import OutOfDistributionDetector, RunManifest

MIN_IMAGE_COUNT, MAX_AXIS_COUNT = 9, 64
RIDGE = 0.002
"""Variance added to every direction, as a fraction of the mean variance."""
DEVIATION_PRIOR = 0.3
"""Added to each channel's standard deviation before standardizing, as a fraction of their mean."""
LIMIT_QUANTILE, LIMIT_MARGIN = 0.9, 1.1
"""The distance limit is this quantile of the cross-validated distances, times this margin."""
MIN_RELATIVE_LIMIT = 0.016
"""Lower bound on the limit, as a fraction of the mean features' norm. One fixed camera's frames vary so little that
recompression or a small change of exposure would otherwise be flagged."""
QUALITY_MARGIN, SMALL_SAMPLE_QUALITY_MARGIN = 0.8, 0.5
"""Quality limits as a fraction of the lowest observed value: with at least `MIN_IMAGE_COUNT` images, and with fewer."""


def fit_flag_limits(manifest: RunManifest, predictions: Sequence[RawPrediction]) -> RunManifest:
    """Returns `manifest` with `familiar`, `min_contrast` and `min_sharpness` fitted to the non-blank `predictions`."""
    predictions = [raw for raw in predictions if raw.color_range >= manifest.blank_contrast]
    if not predictions:
        return manifest
    has_enough_images = len(predictions) >= MIN_IMAGE_COUNT
    margin = QUALITY_MARGIN if has_enough_images else SMALL_SAMPLE_QUALITY_MARGIN
    min_contrast, min_sharpness = (margin * np.min([raw.quality for raw in predictions], axis=0)).tolist()
    familiar = fit_detector(np.array([raw.mean_features for raw in predictions])) if has_enough_images else None
    return manifest.model_copy(
        update={"familiar": familiar, "min_contrast": min_contrast, "min_sharpness": min_sharpness}
    )


def fit_detector(features: np.ndarray) -> OutOfDistributionDetector:
    """Fits a Gaussian to (images, channels) `features`, with a limit from their leave-one-out distances."""
    distances = [_fit_gaussian(np.delete(features, i, 0)).compute_distance(own) for i, own in enumerate(features)]
    limit = LIMIT_MARGIN * np.quantile(distances, LIMIT_QUANTILE)
    return _fit_gaussian(features, float(max(limit, MIN_RELATIVE_LIMIT * np.linalg.norm(features.mean(0)))))


def _fit_gaussian(features: np.ndarray, limit: float = 0) -> OutOfDistributionDetector:
    center, deviations = features.mean(0, np.float64), features.std(0, np.float64) + 1e-12
    gains = (1 + DEVIATION_PRIOR) / (deviations / deviations.mean() + DEVIATION_PRIOR)
    _, singular_values, directions = np.linalg.svd((features - center) * gains, full_matrices=False)
    variances = np.square(singular_values)
    lengths = np.sqrt(variances / (variances + RIDGE * variances.sum() / len(center) + 1e-30))
    axes = (lengths[:, None] * directions)[:MAX_AXIS_COUNT].round(7)
    return OutOfDistributionDetector(centre=center.tolist(), gains=gains.tolist(), axes=axes.tolist(), limit=limit)
