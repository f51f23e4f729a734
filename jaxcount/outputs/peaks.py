"""Converts a density map to one point per object."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from jaxcount.data.sample import STRIDE
from jaxcount.errors import JaxcountError

MAX_POINTS = 500_000
RADIUS_SIGMAS, MAX_RADIUS = 2.5, 64
"""An object's radius in standard deviations, and its upper bound in cells."""
LLOYD_ITERATIONS = 5


def find_peaks(density: np.ndarray) -> np.ndarray:
    """Returns (n, 2) x, y pixel positions, highest peak first, where n is the rounded sum of the (H/4, W/4) `density`.

    Local maxima are insufficient: adjacent objects share one, and a noisy blob has several.
    """
    if density.ndim != 2 or not np.isfinite(density).all():
        raise JaxcountError(f"peaks need one finite (H/4, W/4) density map, and this has the shape {density.shape}")
    point_count = max(0, round(float(density.sum(dtype=np.float64))))
    if point_count > MAX_POINTS:
        raise JaxcountError(f"{point_count:,} objects are past the limit of {MAX_POINTS:,} points per image and class")
    if not point_count:
        return np.empty((0, 2))
    padded = np.pad(density.clip(0).astype(np.float32), MAX_RADIUS)
    residual = padded.copy()
    points = np.fromiter(_extract_peaks(residual), (np.float64, 2), point_count)
    return (_refine_points(points, padded - residual)[:, ::-1] - MAX_RADIUS + 0.5) * STRIDE


def _extract_peaks(residual: np.ndarray) -> Iterator[np.ndarray]:
    """Yields centroids, highest peak first. Each subtracts up to 1 of the nearest density from `residual`."""
    offsets, distances = _get_disk_offsets()
    flat, steps = residual.ravel(), offsets @ (residual.shape[1], 1)
    while len(cells := np.flatnonzero(flat)):
        cells = cells[np.argsort(-flat[cells], kind="stable")]
        # A cell that earlier peaks have reduced by half is deferred to the next pass.
        thresholds = np.minimum(flat[cells] / 2, 0.5)
        for start in range(0, len(cells), 1024):
            batch = slice(start, start + 1024)
            is_active = flat[cells[batch]] > thresholds[batch]
            for cell, threshold in zip(
                cells[batch][is_active].tolist(), thresholds[batch][is_active].tolist(), strict=True
            ):
                while (height := float(flat[cell])) > threshold:
                    # The radius of a Gaussian with this height and a sum of 1.
                    radius = max(1.5, RADIUS_SIGMAS / math.sqrt(2 * math.pi * height))
                    neighbors = cell + steps[: distances.searchsorted(radius)]
                    mass = flat[neighbors]
                    assigned = np.minimum(mass, np.maximum(1 - (mass.cumsum() - mass), 0))
                    flat[neighbors] = mass - assigned
                    yield divmod(cell, residual.shape[1]) + assigned @ offsets[: len(neighbors)] / assigned.sum()


def _refine_points(points: np.ndarray, density: np.ndarray) -> np.ndarray:
    """Runs Lloyd's algorithm, which separates the points that share a blob."""
    from scipy.spatial import KDTree

    cells = np.argwhere(density)
    weights = density[density != 0].astype(np.float64) ** 2  # Squared, so that diffuse density has little weight.
    for _ in range(LLOYD_ITERATIONS):
        assignments = KDTree(points).query(cells)[1]
        total, *moments = (np.bincount(assignments, weights * factor, len(points)) for factor in (1, *cells.T))
        np.divide(np.stack(moments, 1), total[:, None], out=points, where=total[:, None] > 0)
    return points


@cache
def _get_disk_offsets() -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and column offsets within `MAX_RADIUS`, nearest first, and their lengths."""
    offsets = np.argwhere(np.ones((2 * MAX_RADIUS + 1,) * 2)) - MAX_RADIUS
    distances = np.hypot(*offsets.T)
    order = np.argsort(distances, kind="stable")[: (distances <= MAX_RADIUS).sum()]
    return offsets[order], distances[order]
