"""Chooses the working resolution, crop size and kernel width from the spacing of the objects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from jaxcount.config.training import TrainConfig
from jaxcount.data import ImageSource, Sample
from jaxcount.inference.counter import MAX_WORKING_PIXELS, compute_working_size
from jaxcount.inference.tiling import round_up
from jaxcount.input_pipeline.targets import find_local_maxima
from jaxcount.runs.manifest import PreprocessingConfig

TARGET_SPACING = 16
"""The nearest-neighbor distance, in pixels, that a stride-8 map resolves well."""


class TrainGeometry(NamedTuple):
    """The resolved spatial settings. The field names are keys in `run.json`."""

    resolution: float
    crop: tuple[int, int]
    kernel_width: float
    photo_size: tuple[int, int] | None = None
    """In adaptation: the size of the source run's images, to which others of that aspect ratio are resized."""

    def get_working_size(self, image: ImageSource) -> tuple[int, int]:
        """Returns the height and width at which the network receives `image`."""
        return compute_working_size(
            image, PreprocessingConfig(scale=self.resolution, photo_size=self.photo_size).get_working_scale(image.size)
        )


def resolve_geometry(
    config: TrainConfig, samples: Sequence[Sample], multiple: int, preprocessing: PreprocessingConfig | None = None
) -> TrainGeometry:
    """Resolves the "auto" values of `resolution`, `crop` and `kernel_width`.

    Args:
        multiple: The crop's sides are rounded up to a multiple of it.
        preprocessing: That of a trained run whose resolution must be kept.
    """
    sizes = np.array([sample.image.size for sample in samples])
    spacing = _compute_median_spacing(samples)

    resolution = preprocessing.get_working_scale(samples[0].image.size) if preprocessing else config.resolution
    if resolution == "auto":
        # Wide spacing may mean large objects or only few objects, so the square root corrects half of it.
        resolution = float(np.clip(math.sqrt(TARGET_SPACING / spacing), 1 / 3, 2))
        max_resolution = 0.99 * math.sqrt(MAX_WORKING_PIXELS / sizes.prod(1).max())
        resolution = 1 if 0.85 < resolution < 1.15 else round(min(resolution, max_resolution), 2)
    sizes, spacing = np.rint(sizes * resolution).clip(min=1), spacing * resolution

    if config.crop == "whole":
        crop = sizes.max(0)
    elif config.crop == "auto":
        crop = np.minimum(np.median(sizes, axis=0), np.clip(round(spacing / 2) * 32, 192, 256))
    else:
        crop = np.minimum(sizes.max(0), config.crop)
    height, width = (round_up(int(side), multiple) for side in crop)

    kernel_width = round(float(np.clip(spacing / 4, 2, 8)), 1) if config.kernel_width == "auto" else config.kernel_width
    if preprocessing:
        return TrainGeometry(preprocessing.scale, (height, width), kernel_width, preprocessing.photo_size)
    return TrainGeometry(resolution, (height, width), kernel_width)


def _compute_median_spacing(samples: Sequence[Sample]) -> float:
    """Returns the median nearest-neighbor distance of the objects, in pixels of the original images."""
    distances = np.concatenate(list(map(_compute_neighbor_distances, samples[:: max(1, len(samples) // 100)])))
    return max(1.0, float(np.median(distances))) if len(distances) else TARGET_SPACING


def _compute_neighbor_distances(sample: Sample) -> np.ndarray:
    positions = sample.points
    if positions is None and (density := sample.density) is not None:
        positions = find_local_maxima(density) * np.divide(sample.image.size, density.shape)
    if positions is None or len(positions) < 2:
        return np.empty(0)
    # Close objects merge into one peak of a map, so the peaks are further apart than the objects.
    merge_correction = math.sqrt(len(positions) / max(sample.count, 1))
    return KDTree(positions).query(positions, k=2)[0][:, 1] * merge_correction
