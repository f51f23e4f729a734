"""Samplers of augmented crops and video windows, which run on the device.

Geometric augmentation transforms the image, density and points alike. Photometric augmentation changes only the image.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxcount import ops
from jaxcount.data.sample import STRIDE
from jaxcount.input_pipeline.packing import PADDING_COORDINATE, PackedDataset, RaggedArray

LUMA_WEIGHTS = (0.299, 0.587, 0.114)

Sampler = Callable[[Any, Array, Array], Any]
"""Maps (data, index, key) to one example."""
STILL_FRACTION = 0.1
"""The fraction of windows that repeat one frame if the stride varies, so that the network also counts still images."""


class Example(NamedTuple):
    image: Array
    """(height, width, 3) in 0..1, or (frames, height, width, 3) for a video window."""
    density: Array
    """(rows, columns, classes)"""
    points: Array | None = None
    """(classes, max points, 2) rows and columns."""
    weighted_flow: Array | None = None
    """(rows, columns, 2): the density times the vertical and horizontal velocity, in crop pixels per frame."""


class CropRegion(NamedTuple):
    image_index: Array
    origin: Array
    scale: Array
    """Image pixels per crop pixel."""
    is_flipped: Array


@dataclass(frozen=True)
class CropSampler:
    """Samples a crop of `shape`. The other fields are the training settings of the same names."""

    shape: tuple[int, int]
    flip: bool = False
    zoom: float = 1
    brightness: float = 0
    contrast: float = 0
    color: float = 0
    focus: float = 0
    """The fraction of crops that contain a random object, from any image."""

    def __call__(self, dataset: PackedDataset, index: Array, key: Array) -> Example:
        """Outside its image a crop is black and has zero density, like the padding in prediction."""
        region = self.sample_region(dataset, index, key)
        points, flow = None, None
        if dataset.points is not None:
            points = jax.vmap(self._transform_points, (0, None))(dataset.points[region.image_index], region)
        if dataset.weighted_flows is not None:
            flow_scale = jnp.array([[[1, jnp.where(region.is_flipped, -1, 1)]]]) / region.scale
            flow = self._crop_maps(dataset.weighted_flows, 2, region) * flow_scale
        image = self._jitter_colors(*self._crop_pixels(dataset.pixels, region), jax.random.fold_in(key, 2))
        return Example(image, self._crop_maps(dataset.densities, dataset.class_count, region), points, flow)

    def sample_region(self, dataset: PackedDataset, index: Array, key: Array) -> CropRegion:
        """Returns the region that `__call__` crops for the same arguments."""
        region_key, focus_key = jax.random.split(key)
        uniform = jax.random.uniform(region_key, (6,), minval=-1)
        (zoom_exponent, zoom_sign, flip_sign, focus_value), position = uniform[:4], uniform[4:]
        # Resampling blurs, and a network trained only on blurred crops would overcount on sharp images.
        is_zoomed = (self.zoom > 1) & (zoom_sign > 0)
        scale = jnp.where(is_zoomed, self.zoom**zoom_exponent, 1)
        extent = scale * jnp.array(self.shape)
        focus_point, is_focused = jax.random.choice(focus_key, dataset.focus_points), jnp.abs(focus_value) < self.focus
        index = jnp.where(is_focused, focus_point[0], index)
        max_origin = jnp.maximum(dataset.pixels.shapes[index] - extent, 0)
        # Sampling a wider range and clipping it covers the borders about as often as the center.
        uniform_origin = (position * (max_origin + extent / 2) + max_origin) / 2
        origin = jnp.where(is_focused, focus_point[1:] - (position + 1) / 2 * extent, uniform_origin)
        origin = origin.clip(0, max_origin)
        origin = jnp.where(is_zoomed, origin, origin // STRIDE * STRIDE)
        return CropRegion(index, origin, scale, self.flip & (flip_sign > 0))

    def is_identity(self, dataset: PackedDataset) -> bool:
        """Returns whether every crop is a whole image without augmentation."""
        has_augmentation = self.flip or self.zoom > 1 or self.brightness or self.contrast or self.color
        return not has_augmentation and bool((dataset.pixels.shapes <= self.shape).all())

    def _crop_pixels(self, pixels: RaggedArray, region: CropRegion) -> tuple[Array, Array]:
        """Returns bilinearly resampled packed pixels, and the mask of those inside the image."""
        index, origin, scale, is_flipped = region
        height, width = pixels.shapes[index]
        rows, columns = (origin[i] + (jnp.arange(side) + 0.5) * scale - 0.5 for i, side in enumerate(self.shape))
        columns = jnp.where(is_flipped, columns[::-1], columns)
        is_inside = (rows < height - 0.5)[:, None] & (columns < width - 0.5)[None]
        top, left = jnp.floor(rows).astype(jnp.int32), jnp.floor(columns).astype(jnp.int32)
        first_column, length = jnp.maximum(left.min(), 0), math.ceil(self.shape[1] * self.zoom) + 2

        def gather_columns(block: Array, columns: Array) -> Array:
            return block.at[:, columns.clip(0, width - 1) - first_column].get(mode="promise_in_bounds")

        block = pixels.slice_rows(index, top, first_column, length)
        if self.zoom == 1:
            return gather_columns(block, left), is_inside
        block = _interpolate_pixels(
            block, pixels.slice_rows(index, top + 1, first_column, length), (rows - top)[:, None]
        )
        block = _interpolate_pixels(
            gather_columns(block, left), gather_columns(block, left + 1), (columns - left)[None]
        )
        return block, is_inside

    def _jitter_colors(self, pixels: Array, is_inside: Array, key: Array) -> Array:
        def unpack_pixels(pixels: Array) -> Array:
            return (pixels[..., None] >> jnp.array([[[0, 8, 16]]], jnp.uint32) & 255) / 255

        uniform = jax.random.uniform(key, (7,), minval=-1)
        (brightness, contrast, tone, gray_value), tint = uniform[:4], uniform[None, None, 4:]
        brightness, contrast = 1 + self.brightness * brightness, 1 + self.contrast * contrast
        if self.color:
            is_gray = jnp.abs(gray_value) < self.color / 2
            level = ((pixels & 255) + (pixels >> 8 & 255) + (pixels >> 16 & 255)) // 3
            pixels = lax.optimization_barrier(jnp.where(is_gray, level * 0x010101, pixels))
            brightness *= jnp.where(is_gray, 1, 1 + self.color / 3 * tint)
        mean = jnp.nan_to_num(unpack_pixels(pixels[::8, ::8]).mean(where=is_inside[::8, ::8, None]))
        image = ((unpack_pixels(pixels) * contrast + mean * (1 - contrast)) * brightness).clip(0, 1)
        if self.color:
            # A parabola approximates a gamma curve without a power per pixel.
            image += min(1, 2.5 * self.color) * tone * image * (1 - image)
        return jnp.where(is_inside[..., None], image, 0)

    def _crop_maps(self, maps: RaggedArray, maps_per_image: int, region: CropRegion) -> Array:
        """Resamples an image's maps by area overlap, which conserves their sum, to (rows, columns, maps_per_image)."""

        def crop_map(index: Array) -> Array:
            cells, matrices = [], []
            for axis, side in enumerate(self.shape):
                start, length = region.origin[axis] / STRIDE, side // STRIDE
                edges = start.astype(jnp.int32) + jnp.arange(math.ceil(length * self.zoom) + 2)
                is_inside = edges[:-1] < maps.shapes[index, axis]
                cells.append(edges[:-1])
                matrices.append(
                    ops.compute_overlap_matrix(start + jnp.arange(length + 1) * region.scale, edges) * is_inside[None]
                )
            return matrices[0] @ maps.slice_rows(index, cells[0], cells[1][0], len(cells[1])) @ matrices[1].T

        cropped = jax.vmap(crop_map, out_axes=-1)(region.image_index * maps_per_image + jnp.arange(maps_per_image))
        return jnp.where(region.is_flipped, cropped[:, ::-1], cropped)

    def _transform_points(self, points: Array, region: CropRegion) -> Array:
        points = (points - region.origin[None]) / region.scale
        is_inside = ((points >= 0) & (points < jnp.array([self.shape]))).all(1, keepdims=True)
        points = jnp.where(region.is_flipped, points.at[:, 1].set(self.shape[1] - points[:, 1]), points)
        return jnp.where(is_inside, points, PADDING_COORDINATE)


def _interpolate_pixels(a: Array, b: Array, fraction: Array) -> Array:
    """Interpolates packed pixels. Masking alternate bytes leaves 16 bits per product, so one multiply does two."""
    weight, mask = jnp.round(fraction * 256).astype(jnp.uint32), jnp.uint32(0x00FF00FF)
    low, high = (
        ((a >> shift & mask) * (256 - weight) + (b >> shift & mask) * weight + 0x00800080) >> 8 & mask
        for shift in (0, 8)
    )
    return lax.optimization_barrier(low | high << 8)


@dataclass(frozen=True)
class FrameWindowSampler:
    """Samples all frames of a window with one key, so that they share the augmentation. Targets are the center's."""

    sampler: Sampler
    frame_count: int
    max_stride: int = 1
    reverse: bool = False

    def __call__(self, dataset: PackedDataset, index: Array, key: Array) -> Example:
        stride_value, still_value, reverse_value = jax.random.uniform(jax.random.fold_in(key, 4), (3,))
        is_still = (self.max_stride > 1) & (still_value < STILL_FRACTION)
        stride = jnp.where(is_still, 0, 1 + (stride_value * self.max_stride).astype(int))
        stride *= jnp.where(self.reverse & (reverse_value < 0.5), -1, 1)
        frames = dataset.frame_starts.shape[1] // 2 + stride * (jnp.arange(self.frame_count) - self.frame_count // 2)
        images = jax.vmap(lambda frame: self.sampler(dataset.select_frame(frame), index, key).image)(frames)
        center = self.sampler(dataset, index, key)
        return center._replace(
            image=images, weighted_flow=None if center.weighted_flow is None else stride * center.weighted_flow
        )
