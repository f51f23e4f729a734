"""Evaluates a run on labeled datasets."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NotRequired, get_args

import numpy as np

from jaxcount.data import DataSource, Sample, read_datasets
from jaxcount.data.classes import count_by_class, find_unclassified_sample, format_class_names, list_class_names
from jaxcount.data.sample import get_canonical_split
from jaxcount.errors import JaxcountError
from jaxcount.evaluation.counts import CountResults, GroupedErrors, count_samples, select_counted_classes
from jaxcount.evaluation.domain_shift import MatchedErrors, ScaleSearch, compute_matched_errors, search_scales
from jaxcount.evaluation.metrics import CountErrors, compute_count_errors
from jaxcount.inference.counter import Counter
from jaxcount.runs.manifest import UNNAMED, Calibration, RunManifest

log = logging.getLogger(__name__)

Breakdown = Literal["count", "camera", "clip", "folder"]


class ClassErrors(CountErrors):
    coverage: float | None


class DatasetErrors(GroupedErrors):
    """Errors of the calibrated ensemble's total count."""

    coverage: float | None
    """Fraction of the unflagged images whose interval contains the true count; None without intervals."""
    flagged: int
    scales_used: list[float]
    classes: NotRequired[dict[str, ClassErrors]]
    """Present if the run has several classes and every labeled object has one."""
    matched: NotRequired[MatchedErrors]
    scales: NotRequired[ScaleSearch]


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate_run`.

    Attributes:
        errors: The errors over all datasets. With several, it has neither "matched" nor "scales".
        sets: The errors of each dataset by name or, for a single dataset, by the name of the evaluated split.
    """

    errors: DatasetErrors
    sets: dict[str, DatasetErrors]

    def to_json(self) -> dict[str, Any]:
        """Returns the object that `jaxcount evaluate --json` prints."""
        return {**self.errors, "sets": self.sets} if len(self.sets) > 1 else {**self.errors}


def evaluate_run(
    counter: Counter,
    sources: DataSource | Sequence[DataSource],
    split: str | None = None,
    scale: float | None = None,
    by: Breakdown | None = None,
    match: bool = False,
    scales: Collection[float] = (),
) -> EvaluationResult:
    """Evaluates `counter` on one split of each dataset.

    Args:
        sources: One or more labeled datasets, each as in `jaxcount.data.read_dataset`.
        split: "train", "validation" (or "a") or "test" (or "b"). Default: the last of these that a dataset has.
        scale: As in `Counter.count`.
        by: The grouping of "by_group". With None or "count": by camera if all images name one, else by directory.
        match: Whether to add "matched", the errors weighted to the count distribution of the run's held-out images.
        scales: If not empty, adds "scales", the MAE at each of these values of `scale`.

    Raises:
        JaxcountError: If an argument is invalid, a dataset cannot be read, or its split has no labels.
    """
    if by is not None and by not in get_args(Breakdown):
        raise JaxcountError(f"by must be one of {', '.join(get_args(Breakdown))}, not {by!r}")
    if not isinstance(scales, Collection) or not all(isinstance(s, Real) and 0 < float(s) < math.inf for s in scales):
        raise JaxcountError(f"scales must be a sequence of positive numbers, not {scales!r}")
    if not (datasets := read_datasets(sources)):
        raise JaxcountError("there is no dataset to evaluate on")
    scales, inputs = [float(value) for value in scales], {}
    for dataset in datasets:  # Every split is checked before the first prediction.
        split_name = split or ("test" if dataset.test else "validation" if dataset.validation else "train")
        title = split_name if dataset.test or dataset.validation else "all images"
        inputs[dataset.name if len(datasets) > 1 else title] = dataset.get_labeled_split(split_name), dataset.unlabeled
        if scales and get_canonical_split(split_name) == "test":
            log.warning("A scale that is selected on the test split of %s underestimates its error.", dataset.name)

    sets, all_samples, all_results = {}, list[Sample](), []
    for name, (samples, context_frames) in inputs.items():
        results = count_samples(counter, samples, scale, None if by == "count" else by, context_frames)
        sets[name] = errors = _summarize_errors(counter, samples, results)
        if match:
            errors["matched"] = compute_matched_errors(counter.manifest, results)
        if scales:
            errors["scales"] = search_scales(counter, samples, scales, results, match, context_frames)
        all_samples += samples
        all_results.append(results)
    if len(sets) > 1:
        errors = _compute_dataset_errors(counter.manifest, all_samples, CountResults.concatenate(all_results))
    return EvaluationResult(errors, sets)


def evaluate_samples(counter: Counter, samples: Sequence[Sample], scale: float | None = None) -> DatasetErrors:
    """Returns the errors of `counter` on labeled `samples`. `scale` is as in `Counter.count`."""
    return _summarize_errors(counter, samples, count_samples(counter, samples, scale))


def _summarize_errors(counter: Counter, samples: Sequence[Sample], results: CountResults) -> DatasetErrors:
    """Returns the errors in `results`, and warns of properties of `samples` that bias or limit them."""
    manifest, samples = counter.manifest, select_counted_classes(counter.manifest, samples)
    if manifest.classes != UNNAMED and (unknown := list_class_names(samples, manifest.classes)):
        log.warning(
            "The run was not trained on %s, but those objects are in the true totals.", format_class_names(unknown)
        )
    seen_digests = manifest.seen_digests
    if seen_count := sum(sample.digest in seen_digests for sample in samples):
        log.warning(
            "%d of these %d images trained or calibrated the run, so the errors are optimistic.",
            *(seen_count, len(samples)),
        )
    if len(manifest.classes) > 1 and (unclassified := find_unclassified_sample(samples)):
        log.warning("%s has objects of no class, so only the total is scored.", unclassified.image.name)
    return _compute_dataset_errors(manifest, samples, results)


def _compute_dataset_errors(manifest: RunManifest, samples: Sequence[Sample], results: CountResults) -> DatasetErrors:
    errors: DatasetErrors = {
        **results.compute_grouped_errors(),
        "coverage": _compute_coverage(manifest.calibration, results.predicted, results.true, results.flagged),
        "flagged": int(results.flagged.sum()),
        "scales_used": np.unique(results.scales.round(4)).tolist(),
    }
    if len(manifest.classes) > 1 and not find_unclassified_sample(select_counted_classes(manifest, samples)):
        columns = (
            manifest.classes,
            manifest.calibrations,
            results.classes.T,
            count_by_class(samples, manifest.classes).T,
        )
        errors["classes"] = {
            name: {
                **compute_count_errors(predicted, true),
                "coverage": _compute_coverage(calibration, predicted, true, results.flagged),
            }
            for name, calibration, predicted, true in zip(*columns, strict=True)
        }
    return errors


def _compute_coverage(
    calibration: Calibration, predicted: np.ndarray, true: np.ndarray, flagged: np.ndarray
) -> float | None:
    """Returns the fraction of intervals that contain the true count. Flagged images have none."""
    if calibration.radius is None or flagged.all():
        return None
    low, high = np.array(list(map(calibration.compute_interval, predicted))).T
    return float(np.mean(((low <= true) & (true <= high))[~flagged]))
