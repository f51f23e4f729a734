"""Renders labels as density maps that sum to the count."""

import numpy as np
from scipy import ndimage

from jaxcount import ops
from jaxcount.data import Sample
from jaxcount.data.sample import STRIDE, get_density_shape
from jaxcount.evaluation.metrics import get_density_edges


def render_positions(
    positions: np.ndarray, size: tuple[int, int], kernel_width: float, masses: np.ndarray | float = 1
) -> np.ndarray:
    """Splats each point bilinearly, then blurs. Reflection at the borders conserves the sum.

    Args:
        positions: (n, 2) rows and columns, in pixels of an image of `size`.
        kernel_width: The standard deviation of the Gaussian, in pixels.
        masses: What each point adds to the sum.

    Returns:
        A float32 map at stride 4.
    """
    density, cell_positions = np.zeros(get_density_shape(size)), positions / STRIDE - 0.5
    for corner in np.ndindex(2, 2):
        cells = np.floor(cell_positions) + corner
        rows, columns = cells.clip(0, np.subtract(density.shape, 1)).astype(int).T
        np.add.at(density, (rows, columns), masses * (1 - np.abs(cell_positions - cells)).prod(1))
    return ndimage.gaussian_filter(density, kernel_width / STRIDE, mode="reflect").astype(np.float32)


def render_sample_density(sample: Sample, size: tuple[int, int], kernel_width: float) -> np.ndarray:
    """Returns the stride-4 target of the image resized to `size`. Points take precedence over a stored map.

    Labels on ignored or fully transparent pixels are excluded, because the network receives black there.
    """
    if sample.points is not None or sample.density is None:
        return render_positions(get_valid_points(sample, size), size, kernel_width)
    source_edges = get_density_edges(sample.density, sample.image.size)
    edges = [ops.compute_cell_edges(side, STRIDE) for side in size]
    density = ops.resize_density(sample.density.clip(min=0), source_edges, edges)
    if (valid_fraction := sample.image.get_valid_fraction(size)) is None:
        return density
    valid_area = ops.resize_density(valid_fraction, [ops.compute_cell_edges(side, 1) for side in size], edges)
    cell_area = np.outer(*(np.diff(axis_edges) * side for axis_edges, side in zip(edges, size, strict=True)))
    return (density * valid_area / cell_area).astype(np.float32)


def render_weighted_flow(
    sample: Sample, velocities: np.ndarray, size: tuple[int, int], kernel_width: float
) -> list[np.ndarray]:
    """Returns two maps in which each point's mass is its vertical, and its horizontal, velocity.

    Args:
        velocities: (n, 2) as x, y, in pixels of the original image per frame.
    """
    positions, is_valid = _locate_points(sample, size)
    components = (velocities[is_valid, ::-1] * np.divide(size, sample.image.size)).T
    return [render_positions(positions[is_valid], size, kernel_width, component) for component in components]


def get_valid_points(sample: Sample, size: tuple[int, int]) -> np.ndarray:
    """Returns the (n, 2) rows and columns of the unmasked points, clamped to the image resized to `size`."""
    positions, is_valid = _locate_points(sample, size)
    return positions[is_valid]


def find_local_maxima(density: np.ndarray) -> np.ndarray:
    """Returns the (n, 2) indices of the 3x3 local maxima that exceed 1% of the global maximum."""
    return np.argwhere((density == ndimage.maximum_filter(density, 3)) & (density > 0.01 * density.max()))


def _locate_points(sample: Sample, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (row, column) of each point in an image of `size`, and whether its pixel is at least partly valid."""
    points = np.empty((0, 2)) if sample.points is None else sample.points[:, ::-1]
    positions = (points * np.divide(size, sample.image.size)).clip(0, np.subtract(size, 0.01))
    valid_fraction = sample.image.get_valid_fraction(size) if len(points) else None
    if valid_fraction is None:
        return positions, np.ones(len(positions), bool)
    return positions, valid_fraction[*positions.astype(int).T] > 0
