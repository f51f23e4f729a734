"""The velocity of each labeled point, from dense optical flow."""

import contextlib
import hashlib
from pathlib import Path

import numpy as np
import platformdirs

from jaxcount import files
from jaxcount.data import duplicates
from jaxcount.data.sample import Sample

MAX_SIDE = 960
"""Larger frames are downscaled before the flow is computed."""
MIN_SIDE = 16
"""OpenCV rejects smaller frames."""
SEARCH_RADIUS, PATCH_RADIUS = 8, 4
"""In pixels: the region around a point that supplies candidate vectors, and the patch that scores them."""


def compute_point_velocities(sample: Sample) -> np.ndarray:
    """Returns (n, 2) velocities as x, y, in pixels per frame, and caches them on disk.

    Each is the mean of the backward and the forward difference.
    """
    image, points = sample.image, np.empty((0, 2)) if sample.points is None else sample.points
    window = image.get_window(3)
    if len(set(window)) == 1 or not len(points):
        return np.zeros(points.shape, np.float32)
    key = b"".join([Path(__file__).read_bytes(), *map(duplicates.compute_image_digest, window), points.tobytes()])
    cache_path = platformdirs.user_cache_path("jaxcount") / "flow" / f"{hashlib.sha256(key).hexdigest()}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(cache_path)

    height, width = (max(MIN_SIDE, round(side * min(1, MAX_SIDE / max(image.size)))) for side in image.size)
    scale, pixels = np.divide((height, width), image.size)[::-1], image.read_pixels((height, width), "L")
    displacements = [
        direction * _compute_displacements(pixels, frame.read_pixels((height, width), "L"), points * scale)
        for direction, frame in ((-1, window[0]), (1, window[2]))
        if frame is not window[1]
    ]
    velocities = (np.mean(displacements, 0) / scale).astype(np.float32)
    with contextlib.suppress(OSError), files.write_atomically(cache_path) as staging_path:
        np.save(staging_path, velocities)
    return velocities


def _compute_displacements(first: np.ndarray, second: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the displacement of each point from the grayscale frame `first` to `second`.

    Dense flow is smooth, so at a small object it follows the background or a larger neighbor. Each point therefore
    takes the nearby flow vector, or the zero vector, that minimizes the error of its own patch.
    """
    import cv2

    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    estimator.setFinestScale(0)
    flow, centers = estimator.calc(first, second, None), points[:, None] - 0.5  # type: ignore[call-overload]
    search_positions = centers + _build_grid(SEARCH_RADIUS, 5)
    vectors = np.stack([_sample_bilinear(flow[..., axis], search_positions) for axis in range(2)], -1)
    candidates = np.concatenate([np.zeros_like(vectors[:, :1]), vectors], 1)
    offsets = _build_grid(PATCH_RADIUS, 2 * PATCH_RADIUS + 1)
    positions, weights = centers + offsets, np.exp(-np.square(offsets).sum(-1) / PATCH_RADIUS**2)
    patches = _sample_bilinear(first, positions)
    errors = [
        np.abs(_sample_bilinear(second, positions + vector[:, None]) - patches) @ weights
        for vector in candidates.swapaxes(0, 1)
    ]
    return candidates[np.arange(len(points)), np.argmin(errors, 0)]


def _build_grid(radius: int, side_count: int) -> np.ndarray:
    return np.stack(np.meshgrid(*[np.linspace(-radius, radius, side_count)] * 2), -1).reshape(-1, 2)


def _sample_bilinear(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    return ndimage.map_coordinates(array, (positions[..., 1], positions[..., 0]), np.float32, order=1, mode="nearest")
