"""Block thresholds: a block of `PATCH_SIZE` pixels is zeroed unless its count exceeds its class's threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcount.config.model import PATCH_SIZE
from jaxcount.runs.manifest import Calibration

type AnyArray = Any
"""A NumPy or JAX array."""


def sum_blocks(maps: AnyArray, stride: int) -> AnyArray:
    """Sums the last two axes of `maps` over blocks. The blocks at the bottom and right may be partial."""
    side = PATCH_SIZE // stride
    if isinstance(maps, np.ndarray):
        for axis in (-1, -2):
            maps = np.add.reduceat(maps, range(0, maps.shape[axis], side), axis)
        return maps
    *batch_shape, rows, columns = maps.shape
    padding = [(0, 0)] * len(batch_shape) + [(0, -rows % side), (0, -columns % side)]
    padded = maps.__array_namespace__().pad(maps, padding)
    return padded.reshape(*batch_shape, -(-rows // side), side, -(-columns // side), side).sum((-3, -1))


def compute_block_mask(block_counts: AnyArray, thresholds: Sequence[float]) -> AnyArray:
    """Returns which of the (classes, rows, columns) `block_counts` exceed their class's threshold."""
    return block_counts > np.reshape(thresholds, (-1, 1, 1))


def compute_calibrated_counts(block_counts: np.ndarray, calibrations: Sequence[Calibration]) -> np.ndarray:
    """Maps (members, classes, rows, columns) `block_counts` to calibrated counts of shape (members, classes)."""
    masked = block_counts * compute_block_mask(
        block_counts.mean(0), [calibration.threshold for calibration in calibrations]
    )
    return masked.sum((2, 3), np.float64) * [calibration.factor for calibration in calibrations]


def apply_block_thresholds(maps: AnyArray, stride: int, thresholds: Sequence[float]) -> AnyArray:
    """Zeroes the blocks of (members, classes, rows, columns) `maps` whose mean over members is within `thresholds`."""
    if not any(thresholds):
        return maps
    mask = (
        compute_block_mask(sum_blocks(maps.mean(0), stride), thresholds)
        .repeat(PATCH_SIZE // stride, 1)
        .repeat(PATCH_SIZE // stride, 2)
    )
    return maps * mask[None, :, : maps.shape[2], : maps.shape[3]]
