"""Cross-validation of an adaptation: the folds, the strength of the update, and the test of its gain."""

from collections.abc import Sequence

import numpy as np
from scipy import special
from scipy.cluster.hierarchy import DisjointSet

from jaxcount.data import Dataset, Sample, clips, duplicates
from jaxcount.data.splitting import get_original_name

FOLD_COUNT = 3
CONFIDENCE = 0.9
"""The one-sided level at which the cross-validated gain must exceed zero."""


def group_copies(samples: Sequence[Sample]) -> np.ndarray:
    """Returns a group index, from 0, for each sample. Copies and augmented variants of one image share a group."""
    sets, first_variants = DisjointSet(range(len(samples))), dict[str, int]()
    for index, sample in enumerate(samples):
        if original := get_original_name(sample):
            sets.merge(index, first_variants.setdefault(original, index))
    for first, *copies in duplicates.group_duplicates(
        duplicates.compute_thumbnails([sample.image for sample in samples])
    ):
        for index in copies:
            sets.merge(first, index)
    return np.unique([sets[index] for index in range(len(samples))], return_inverse=True)[1]


def assign_folds(samples: Sequence[Sample], groups: np.ndarray, seed: int) -> np.ndarray:
    """Returns a fold index, from 0, for each sample. A fold has whole `groups` and, in a video, contiguous frames."""
    first_indices = np.unique(groups, return_index=True)[1]
    if clips.is_video_dataset(Dataset("", list(samples))):
        positions = [clips.parse_frame_position(samples[int(index)].image) for index in first_indices]
        ranks = np.argsort(sorted(range(len(positions)), key=positions.__getitem__))
    else:
        ranks = np.random.default_rng(seed).permutation(len(first_indices))
    return (ranks * min(FOLD_COUNT, len(ranks)) // len(ranks))[groups]


def select_strengths(errors: np.ndarray, folds: np.ndarray, groups: np.ndarray) -> tuple[int, np.ndarray]:
    """Selects the column of `errors`, of shape (images, strengths), with the least mean, if it is significantly better
    than the last column (the full edit), and else the last column.

    Returns:
        The column for the final model, and for each image the column that the other folds select. An image's own
        error never selects the column that scores it, which would bias the estimate of the gain upwards.
    """

    def select_column(mask: np.ndarray) -> int:
        best_index = int(errors[mask].mean(0).argmin())
        is_better = is_gain_significant(errors[mask, -1] - errors[mask, best_index], groups[mask])
        return best_index if is_better else errors.shape[1] - 1

    return select_column(np.ones(len(folds), bool)), np.array([select_column(folds != fold) for fold in folds])


def is_gain_shown(total_gains: np.ndarray, regional_gains: np.ndarray, groups: np.ndarray) -> bool:
    """Requires a lower error of the totals, and a significant reduction in either that or the regional error.

    Opposite errors cancel in a total by chance, so ten totals can show only a very large gain.
    """
    return bool(total_gains.mean() > 0) and any(
        is_gain_significant(gains, groups) for gains in (total_gains, regional_gains)
    )


def is_gain_significant(gains: np.ndarray, groups: np.ndarray) -> bool:
    """Applies a one-sided t-test to the per-image reductions in error. Each of the `groups` is one observation."""
    means = np.array([gains[groups == group].mean() for group in np.unique(groups)])
    if len(means) < 2:
        return False
    standard_error = means.std(ddof=1) / np.sqrt(len(means))
    return bool(gains.mean() > 0 and means.mean() > special.stdtrit(len(means) - 1, CONFIDENCE) * standard_error)
