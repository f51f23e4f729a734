"""Error metrics for predicted counts and density maps."""

from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from jaxcount import ops
from jaxcount.data.sample import STRIDE, Sample, get_density_shape

GAME_LEVELS = 3


class CountErrors(TypedDict):
    """Errors over `n` images. `bias` is the mean of predicted minus true counts, and `score` is the contest's."""

    n: int
    mae: float
    rmse: float
    bias: float
    score: float


def compute_count_errors(predicted: ArrayLike, true: ArrayLike) -> CountErrors:
    """Returns the errors of `predicted` against `true` counts, both of shape (images,)."""
    errors = np.asarray(predicted) - np.asarray(true)
    return {
        "n": len(errors),
        "mae": float(np.abs(errors).mean()),
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "bias": float(errors.mean()),
        "score": compute_contest_score(predicted, true),
    }


def compute_contest_score(predicted: ArrayLike, true: ArrayLike) -> float:
    """Returns exp(-mean relative error) of (images,) counts. A non-finite ratio counts as an error of 1."""
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = np.abs(1 - np.asarray(predicted) / np.asarray(true))
    return float(np.exp(-np.where(np.isfinite(errors), errors, 1).mean()))


def compute_game(density: np.ndarray, sample: Sample) -> list[float]:
    """Computes the grid average mean absolute error (GAME) of Guerrero-Gómez-Olmedo et al. (2015).

    Args:
        density: The predicted map of `sample`, of shape (height / STRIDE, width / STRIDE), rounded up.

    Returns:
        The absolute count errors summed over a 2x2, a 4x4 and an 8x8 grid.
    """
    side, size = 2**GAME_LEVELS, sample.image.size
    grid_edges, map_edges = (
        [ops.compute_cell_edges(side, 1)] * 2,
        [ops.compute_cell_edges(length, STRIDE) for length in size],
    )
    if sample.points is not None:
        true = np.histogramdd((sample.points[:, ::-1] / size).clip(0, 1), grid_edges)[0]
    else:
        assert sample.density is not None
        true = ops.resize_density(sample.density, get_density_edges(sample.density, size), grid_edges)
    errors = ops.resize_density(density, map_edges, grid_edges) - true
    return [float(np.abs(errors.reshape((2**n, side >> n) * 2).sum((1, 3))).sum()) for n in range(1, GAME_LEVELS + 1)]


def get_density_edges(density: np.ndarray, size: tuple[int, int]) -> list[np.ndarray]:
    """Returns the row and column cell edges of the ground-truth `density` of an image of `size`.

    A map at `STRIDE` may have partial last cells; any other map has uniform cells.
    """
    if density.shape == get_density_shape(size):
        return [ops.compute_cell_edges(side, STRIDE) for side in size]
    return [ops.compute_cell_edges(side, 1) for side in density.shape]
