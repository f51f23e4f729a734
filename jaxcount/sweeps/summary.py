"""Each variant's errors and its difference from the control, with confidence intervals over seeds and images."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict, cast

import numpy as np
from scipy import stats

from jaxcount.evaluation.counts import CountResults, GroupedErrors
from jaxcount.sweeps.scoring import EvaluationPlan, ModelCosts

CONFIDENCE_LEVEL = 0.95
MAX_ENSEMBLE_SUBSETS = 50


class VariantErrors(TypedDict, total=False):
    """A variant's errors on one evaluation set. All are of calibrated counts."""

    mae: float
    """The MAE of a single model, averaged over seeds. `mae_low` and `mae_high` are its confidence interval."""
    mae_low: float
    mae_high: float
    member_mae: list[float]
    mae_by_ensemble_size: list[float]
    ensemble: GroupedErrors
    difference: float
    """`mae` minus the control's. Absent for the control, or if the control failed."""
    difference_low: float
    difference_high: float
    verdict: str


class VariantSummary(VariantErrors, total=False):
    """A variant's errors on the first evaluation set, its `ModelCosts`, and its errors on every set.

    A failed variant has only `name`, `error`, and None for `mae`, `mae_low` and `mae_high`.
    """

    name: str
    parameters: int
    flops: float
    photo_seconds: float
    sets: dict[str, VariantErrors]
    runs: list[str]
    """The run directory of each fold."""
    error: str | None


class SweepSummary(TypedDict):
    """The content of `sweep.json`."""

    variants: list[VariantSummary]
    control: str
    scored_on: list[str]
    leaks: list[str]


class FoldResult(NamedTuple):
    """The results of one variant in one fold."""

    run: str
    results: dict[str, CountResults]
    costs: ModelCosts
    seed_count: int
    """Includes collapsed members, which `results` omits."""


class ConfidenceInterval(NamedTuple):
    mean: float
    low: float
    high: float


def summarize_sweep(
    plan: EvaluationPlan, results: Mapping[str, Sequence[FoldResult] | str], control: str
) -> SweepSummary:
    """Compares each variant with `control`.

    Args:
        results: Each variant's results per fold, or its error message if it failed.
    """
    set_names, control_folds = list(plan.folds[0].evaluation_sets), results[control]
    variants: list[VariantSummary] = []
    for name, folds in results.items():
        if isinstance(folds, str):
            failure = {"name": name, "mae": None, "mae_low": None, "mae_high": None, "error": folds}
            variants.append(cast("VariantSummary", failure))
            continue
        baseline = () if name == control or isinstance(control_folds, str) else control_folds
        sets = {set_name: _compute_variant_errors(plan, set_name, folds, baseline) for set_name in set_names}
        runs = [fold.run for fold in folds]
        variants.append(
            {"name": name, **sets[set_names[0]], **folds[0].costs, "sets": sets, "runs": runs, "error": None}
        )
    return {"variants": variants, "control": control, "scored_on": set_names, "leaks": plan.leaks}


def compute_confidence_interval(values: np.ndarray, groups: Sequence[str]) -> ConfidenceInterval:
    """Returns the interval of the mean of (seeds, images) `values`. The images of one group are one observation.

    The variances between seeds and between groups add, and the Welch-Satterthwaite equation gives the degrees of
    freedom of Student's t. A bootstrap would be too narrow with so few seeds.
    """
    mean, (seed_count, image_count) = float(values.mean()), values.shape
    seed_residuals = (values.mean(1) - mean) / seed_count
    group_residuals = np.bincount(np.unique(groups, return_inverse=True)[1], values.mean(0) - mean) / image_count
    components = [
        (np.square(residuals).sum() * len(residuals) / (len(residuals) - 1), len(residuals) - 1)
        for residuals in (seed_residuals, group_residuals)
        if len(residuals) > 1
    ]
    if not (total_variance := sum(variance for variance, _ in components)):
        return ConfidenceInterval(mean, mean, mean)
    degrees_of_freedom = 1 / sum((variance / total_variance) ** 2 / degrees for variance, degrees in components)
    margin = float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, degrees_of_freedom) * np.sqrt(total_variance))
    return ConfidenceInterval(mean, mean - margin, mean + margin)


def compare_errors(errors: np.ndarray, control: np.ndarray, groups: Sequence[str]) -> tuple[ConfidenceInterval, str]:
    """Returns the paired difference of two (seeds, images) arrays of absolute errors, and its verdict."""
    seed_count = min(len(errors), len(control))
    difference = compute_confidence_interval(errors[:seed_count] - control[:seed_count], groups)
    if difference.low <= 0 <= difference.high or len(set(groups)) < 2:
        return difference, "no clear difference"
    if seed_count < 2:
        return difference, "one seed cannot tell"
    return difference, "better" if difference.mean < 0 else "worse"


def compute_mae_by_ensemble_size(member_counts: np.ndarray, true: np.ndarray) -> list[float]:
    """Returns the mean MAE over ensembles of 1, 2, ... rows of the (seeds, images) `member_counts`."""
    seed_count = len(member_counts)

    def compute_mae(size: int) -> float:
        subsets: Iterable[Iterable[int]] = itertools.combinations(range(seed_count), size)
        if math.comb(seed_count, size) > MAX_ENSEMBLE_SUBSETS:
            rng = np.random.default_rng(0)
            subsets = (rng.choice(seed_count, size, replace=False) for _ in range(MAX_ENSEMBLE_SUBSETS))
        return float(np.mean([np.abs(member_counts[list(subset)].mean(0) - true).mean() for subset in subsets]))

    return [compute_mae(size) for size in range(1, seed_count + 1)]


def _compute_variant_errors(
    plan: EvaluationPlan, set_name: str, folds: Sequence[FoldResult], control_folds: Sequence[FoldResult]
) -> VariantErrors:
    groups = [group for fold in plan.folds for group in fold.evaluation_sets[set_name].groups]
    results = _concatenate_folds(folds, set_name)
    mae = compute_confidence_interval(results.member_errors, groups)
    errors: VariantErrors = {
        "mae": mae.mean,
        "mae_low": max(0.0, mae.low),
        "mae_high": mae.high,
        "member_mae": results.member_errors.mean(1).tolist(),
        "mae_by_ensemble_size": compute_mae_by_ensemble_size(results.members.T, results.true),
        "ensemble": results.compute_grouped_errors(),
    }
    if control_folds:
        control_errors = _concatenate_folds(control_folds, set_name).member_errors
        difference, verdict = compare_errors(results.member_errors, control_errors, groups)
        errors["difference"], errors["difference_low"], errors["difference_high"] = difference
        errors["verdict"] = verdict
    # A verdict on the remaining members alone would have survivorship bias.
    if collapsed_count := folds[0].seed_count - len(errors["member_mae"]):
        errors["verdict"] = f"{collapsed_count} of {folds[0].seed_count} seeds died"
    return errors


def _concatenate_folds(folds: Sequence[FoldResult], set_name: str) -> CountResults:
    """Truncates every fold to the smallest number of members in any of them."""
    results = [fold.results[set_name] for fold in folds]
    member_count = min(result.members.shape[1] for result in results)
    return CountResults.concatenate(result._replace(members=result.members[:, :member_count]) for result in results)
