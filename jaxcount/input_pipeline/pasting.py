"""Copy-paste augmentation, which shows objects at positions where no training image has any.

With a fixed camera a network otherwise learns a position prior, and misses objects that appear elsewhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from scipy import ndimage

from jaxcount import ops
from jaxcount.data.sample import STRIDE, Sample, get_density_shape
from jaxcount.input_pipeline.geometry import TrainGeometry
from jaxcount.input_pipeline.packing import PADDING_COORDINATE, PackedDataset
from jaxcount.input_pipeline.sampling import CropSampler, Example
from jaxcount.input_pipeline.targets import find_local_maxima, render_sample_density

PASTE_WINDOW = (5, 3)
"""In cells. The neighborhood of each point is pasted, so a large object is pasted in part, as if occluded."""
MAX_INSPECTED_IMAGES = 24
MIN_VIEW_CORRELATION = 0.7
"""Images whose correlation with their median background is higher show one fixed view."""
MAX_OVERSIZED_FRACTION = 0.6
"""Above this fraction of oversized objects, pasting would teach the network that any fragment is an object."""
MASK_RADIUS_SIGMAS = 2.15
"""The distance from a point, in standard deviations of its blurred density, at which the paste mask falls to 0.5."""
MIN_FOREGROUND_LEVELS, FOREGROUND_NOISE_RATIO = 6, 4
"""A foreground cell differs from the background by this many levels of 255, and this multiple of the median cell."""


@dataclass(frozen=True)
class PasteSampler:
    """Pastes the objects of a second, focused crop onto a `fraction` of the crops of `sampler`."""

    sampler: CropSampler
    fraction: float

    def __call__(self, dataset: PackedDataset, index: Array, key: Array) -> Example:
        key, source_key, choice_key = jax.random.split(key, 3)
        base, source = self.sampler(dataset, index, key), replace(self.sampler, focus=1)(dataset, index, source_key)
        is_pasted = jax.random.bernoulli(choice_key, self.fraction)
        mask = _compute_paste_mask(is_pasted * source.density.sum(-1, keepdims=True))
        opacity = ops.upsample(mask[None], STRIDE)[0]
        points = None
        if base.points is not None and source.points is not None:
            rows, columns = jnp.moveaxis(base.points.astype(int).clip(min=0), -1, 0)
            visible = jnp.where(opacity[rows, columns] > 0.5, PADDING_COORDINATE, base.points)
            points = jnp.concatenate([visible, jnp.where(is_pasted, source.points, PADDING_COORDINATE)], axis=1)
        density, flow = jax.tree.map(
            lambda base_map, source_map: base_map * (1 - mask) + is_pasted * source_map,
            *((example.density, example.weighted_flow) for example in (base, source)),
        )
        return Example(base.image + opacity * (source.image - base.image), density, points, flow)


def resolve_paste_fraction(setting: float | str, samples: Sequence[Sample], geometry: TrainGeometry) -> float:
    """Resolves "auto" to 1 if `samples` show one view and their objects are not oversized, and else to 0."""
    if setting != "auto":
        return float(setting)
    return float(is_fixed_view(samples) and estimate_oversized_fraction(samples, geometry) <= MAX_OVERSIZED_FRACTION)


def estimate_oversized_fraction(samples: Sequence[Sample], geometry: TrainGeometry) -> float:
    """Returns the fraction of the objects in images of one view that pasting would cut on two opposite sides.

    Such an object differs from the median background along a whole diameter of the area pasted around its point.
    An object that is cut on one side only, such as a person labeled at the head, keeps its labeled end.
    """
    selected, size = _select_evenly(samples), geometry.get_working_size(samples[0].image)
    # Offset by 1, so that the ratios below are finite.
    images = np.array([sample.image.read_pixels(get_density_shape(size)) for sample in selected], np.float32) + 1
    background, diameters = np.median(images, axis=0), _compute_diameter_offsets(geometry.kernel_width)
    is_oversized: list[bool] = []
    for sample, image in zip(selected, images, strict=True):
        gain = np.median(background / image, axis=(0, 1))  # Compensates for exposure and white balance.
        difference = np.abs(image * gain - background).max(-1)
        is_foreground = difference > max(MIN_FOREGROUND_LEVELS, FOREGROUND_NOISE_RATIO * np.median(difference))
        # Closing fills the gaps where an object's texture matches the background.
        is_foreground = ndimage.grey_closing(is_foreground, 3)
        peaks = find_local_maxima(render_sample_density(sample, size, geometry.kernel_width))
        values = ndimage.map_coordinates(is_foreground, peaks.T[:, :, None, None] + diameters[:, None], order=0)
        is_oversized.extend(values.all(-1).any(-1))
    return float(np.mean(is_oversized)) if is_oversized else 0.0


def _compute_diameter_offsets(kernel_width: float) -> np.ndarray:
    """Returns row and column offsets, in cells, along diameters of the pasted area: (2, angles, positions)."""
    radii = MASK_RADIUS_SIGMAS * np.sqrt((kernel_width / STRIDE) ** 2 + np.square(PASTE_WINDOW) / 12)
    angles = np.linspace(0, np.pi, 12, endpoint=False)
    return (radii[:, None] * np.array([np.sin(angles), np.cos(angles)]))[..., None] * np.linspace(-1, 1, 13)


def is_fixed_view(samples: Sequence[Sample]) -> bool:
    """Returns whether the high-pass thumbnails of three quarters of the images correlate with their median."""
    if len(samples) <= 2:
        return False
    details = np.array([sample.image.detail_vector for sample in _select_evenly(samples)])
    background = np.median(details, axis=0)
    return bool(np.quantile(details @ background / (np.linalg.norm(background) + 1e-6), 0.25) > MIN_VIEW_CORRELATION)


def _select_evenly(samples: Sequence[Sample]) -> list[Sample]:
    return [samples[index] for index in np.unique(np.linspace(0, len(samples) - 1, MAX_INSPECTED_IMAGES).astype(int))]


def _compute_paste_mask(density: Array) -> Array:
    """Returns a mask that is 1 on the objects and falls to 0 around them."""
    nearby = lax.reduce_window(density, 0.0, lax.add, (*PASTE_WINDOW, 1), (1, 1, 1), "SAME")
    # Relative to the maximum, so that it suits any kernel width.
    return (8 * nearby / nearby.max().clip(0.01, 1) - 0.3).clip(0, 1)
