"""Attributes a run's additional error on another dataset to its count distribution or its object scale."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from jaxcount.data import ImageSource, Sample
from jaxcount.errors import JaxcountError
from jaxcount.evaluation.counts import CountResults, count_samples
from jaxcount.inference.counter import Counter
from jaxcount.runs.manifest import RunManifest

DEFAULT_SCALES = (0.5, 0.71, 1.0, 1.41, 2.0)
BINS_PER_OCTAVE = 2


class MatchedErrors(TypedDict):
    """Weighted errors on the `n` images in shared count bins. `source_mae` is the held-out images' in those bins."""

    n: int
    mae: float | None
    rmse: float | None
    bias: float | None
    source_mae: float | None


class ScaleError(TypedDict):
    scale: float
    mae: float


class ScaleSearch(TypedDict):
    """The MAE at each scale. `gap` is the MAE minus `source_mae`; `best_scale` removes the fraction `scale_share`."""

    errors: list[ScaleError]
    best_scale: float
    source_mae: float | None
    gap: float | None
    scale_share: float | None
    other_share: float | None


def compute_matched_errors(manifest: RunManifest, results: CountResults) -> MatchedErrors:
    """Returns the errors with the images weighted to the count distribution of the run's held-out images."""
    if not (source := manifest.metrics.get("held_out")):
        raise JaxcountError("the run has no held-out images whose count distribution could be matched")
    bins, source_bins = (
        np.floor(BINS_PER_OCTAVE * np.log2(np.add(true, 1))) for true in (results.true, source["true"])
    )
    weights = np.array([np.sum(source_bins == index) / np.sum(bins == index) for index in bins])
    if not weights.any():
        return {"n": 0, "mae": None, "rmse": None, "bias": None, "source_mae": None}
    errors = results.predicted - results.true
    mae, mse, bias = np.average([np.abs(errors), np.square(errors), errors], 1, weights).tolist()
    source_mae = float(np.abs(np.subtract(source["predicted"], source["true"]))[np.isin(source_bins, bins)].mean())
    return {"n": int(np.sum(weights > 0)), "mae": mae, "rmse": mse**0.5, "bias": bias, "source_mae": source_mae}


def search_scales(
    counter: Counter,
    samples: Sequence[Sample],
    scales: Sequence[float],
    baseline: CountResults,
    match: bool,
    context_frames: Sequence[ImageSource] = (),
) -> ScaleSearch:
    """Evaluates `samples` at each of `scales`.

    Args:
        baseline: The results for `samples` without the search. Their scale is also a candidate, if it is unique.
        match: Whether to weight the images to the count distribution of the run's held-out images.
        context_frames: Unlabeled frames that a temporal model may use in its windows.
    """
    manifest = counter.manifest

    def compute_mae(results: CountResults) -> float:
        return (compute_matched_errors(manifest, results)["mae"] if match else None) or results.compute_errors()["mae"]

    baseline_scales, baseline_mae = set(baseline.scales.round(3).tolist()), compute_mae(baseline)
    scales = sorted({*scales, *(baseline_scales if len(baseline_scales) == 1 else ())})
    errors = {
        scale: compute_mae(count_samples(counter, samples, scale, context_frames=context_frames)) for scale in scales
    }
    best_scale = min(errors, key=errors.__getitem__)
    validation_mae = manifest.metrics.get("validation", {}).get("mae")
    source_mae = (compute_matched_errors(manifest, baseline)["source_mae"] if match else None) or validation_mae
    gap = None if source_mae is None else baseline_mae - source_mae
    fraction = float(np.clip((baseline_mae - errors[best_scale]) / gap, 0, 1)) if gap and gap > 0 else None
    return {
        "errors": [{"scale": scale, "mae": mae} for scale, mae in errors.items()],
        "best_scale": best_scale,
        "source_mae": source_mae,
        "gap": gap,
        "scale_share": fraction,
        "other_share": None if fraction is None else 1 - fraction,
    }
