"""Detects images whose counts are unreliable: blank, underexposed, blurred, or unlike the training images."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from jaxcount.runs.manifest import RunManifest

type Flag = Literal["blank", "low contrast", "blurred", "unfamiliar scene", "ambiguous scale"]

SAMPLED_LINE_COUNT = 48
SHARPNESS_LAG = 4
MAX_COLOR_RANGE = 24
"""The color range, in levels of 255, at which the measurement stops."""
DENOISE_BLOCK_SIZE = 4
"""Side of the blocks whose mean removes sensor noise."""
STRIP_HEIGHT = 64


class ImageQuality(NamedTuple):
    """Statistics of an image at the network's working resolution.

    Attributes:
        contrast: Standard deviation of the mean of the color channels, in levels of 255.
        sharpness: RMS second difference divided by the RMS difference at `SHARPNESS_LAG` pixels, along the axis
            where that is lower. It is independent of contrast, and motion blur along either axis lowers it.
    """

    contrast: float
    sharpness: float


def get_flag(manifest: RunManifest, pixels: np.ndarray, mean_features: np.ndarray) -> Flag | None:
    """Returns the first of the run's limits that an image violates, given its pixels and mean features."""
    quality = measure_quality(pixels)
    if quality.contrast < manifest.min_contrast:
        return "low contrast"
    if quality.sharpness < manifest.min_sharpness:
        return "blurred"
    if manifest.familiar and manifest.familiar.compute_distance(mean_features) > manifest.familiar.limit:
        return "unfamiliar scene"
    return None


def measure_quality(pixels: np.ndarray) -> ImageQuality:
    """Measures a (height, width, 3) uint8 image on evenly spaced rows and columns."""
    rows, columns = (
        lines[:: max(1, len(lines) // SAMPLED_LINE_COUNT)] @ np.full(3, 1 / 3, np.float32)
        for lines in (pixels, pixels.swapaxes(0, 1))
    )
    return ImageQuality(float(rows.std()), min(map(_compute_sharpness, (rows, columns))))


def _compute_sharpness(lines: np.ndarray) -> float:
    coarse = np.linalg.norm(lines[:, SHARPNESS_LAG:] - lines[:, :-SHARPNESS_LAG])
    return float(np.linalg.norm(np.diff(lines, 2)) / coarse) if coarse else 0.0


def measure_color_range(pixels: np.ndarray) -> int:
    """Returns the largest range of a channel of (height, width, 3) uint8 `pixels` after denoising, up to a limit."""
    low, high = np.full(3, 255), np.zeros(3, int)
    # In strips, because nearly every image reaches the limit in its first.
    for top in range(0, len(pixels), STRIP_HEIGHT):
        strip = Image.fromarray(pixels[top : top + STRIP_HEIGHT]).reduce(DENOISE_BLOCK_SIZE)
        minima, maxima = np.transpose(strip.getextrema())
        low, high = np.minimum(low, minima), np.maximum(high, maxima)
        if (high - low).max() >= MAX_COLOR_RANGE:
            return MAX_COLOR_RANGE
    return int((high - low).max())
