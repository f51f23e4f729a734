"""Training images and targets, packed into flat arrays for the device."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxcount.config.training import MAX_ZOOM
from jaxcount.data import ImageSource, Sample, motion
from jaxcount.data.classes import count_by_class, split_by_class
from jaxcount.data.sample import STRIDE, get_density_shape
from jaxcount.input_pipeline.geometry import TrainGeometry
from jaxcount.input_pipeline.targets import get_valid_points, render_sample_density, render_weighted_flow
from jaxcount.runs.manifest import UNNAMED
from jaxcount.runtime import platform

FOCUS_POINT_COUNT = 2**16
PADDING_COORDINATE = -1e6
"""The row and column of the points that pad a list to a common length."""


class RaggedArray(NamedTuple):
    """2-D arrays of different shapes, flattened and concatenated, so that none is padded."""

    values: Any
    starts: Any
    shapes: Any

    @classmethod
    def allocate(cls, shapes: Sequence[tuple[int, int]], dtype: type, length: int) -> "RaggedArray":
        """Returns zeros on the host, in a buffer of `length` values."""
        areas = np.prod(shapes, axis=1)
        starts = (areas.cumsum() - areas).astype(np.int32)
        return cls(platform.allocate_aligned_zeros(length, dtype), starts, np.array(shapes, np.int32))

    @classmethod
    def from_stack(cls, arrays: Array, padding: int) -> "RaggedArray":
        """Packs `arrays` of shape (count, height, width) on the device, followed by `padding` zeros."""
        count, height, width = arrays.shape
        starts, shapes = jnp.arange(count) * height * width, jnp.tile(jnp.array([[height, width]]), (count, 1))
        return cls(jnp.pad(arrays.ravel(), (0, padding)), starts, shapes)

    def get_array(self, index: int) -> np.ndarray:
        """Returns a writable view of array `index`, on the host."""
        return self.values[self.starts[index] :][: self.shapes[index].prod()].reshape(self.shapes[index])

    def slice_rows(self, index: Array, rows: Array, left: Array, length: int) -> Array:
        """Returns `length` values from column `left` of each of the `rows` of array `index`.

        Row indices are clamped. Values past the end of a row are undefined.
        """
        height, width = self.shapes[index]
        starts = self.starts[index] + rows.clip(0, height - 1) * width + left
        return jax.vmap(lambda start: lax.dynamic_slice(self.values, (start,), (length,)))(starts)


class PackedDataset(NamedTuple):
    """The images and targets that a sampler reads on the device."""

    pixels: RaggedArray
    """One uint32 per pixel, with red in the low byte, so that one gather reads all three channels."""
    densities: RaggedArray
    """The map of image i and class c has the index `i * class_count + c`."""
    points: Any
    """(images, classes, max points, 2) rows and columns, or None if no loss needs them."""
    focus_points: Any
    """(n, 3) image indices, rows and columns, distributed in proportion to the density."""
    frame_starts: Any = None
    """(images, frames) offsets in `pixels.values` of each image's video window. None for still images."""
    weighted_flows: RaggedArray | None = None
    """Two maps for each image, if a loss needs them: density times vertical and horizontal velocity."""

    @classmethod
    def from_arrays(cls, images: Array, densities: Array, crop_width: int) -> "PackedDataset":
        """Packs uint8 `images` (n, height, width, 3) and `densities` (n, rows, columns, classes), under `jit` too."""
        red, green, blue = jnp.moveaxis(images.astype(jnp.uint32), -1, 0)
        maps, padding = jnp.moveaxis(densities, -1, 1).reshape(-1, *densities.shape[1:3]), _get_padding(crop_width)
        pixels = RaggedArray.from_stack(red | green << 8 | blue << 16, padding)
        return cls(pixels, RaggedArray.from_stack(maps, padding), None, jnp.zeros((1, 3), jnp.int32))

    def select_frame(self, frame: Array) -> "PackedDataset":
        """Returns the dataset with each image replaced by the `frame` of its video window."""
        return self._replace(pixels=self.pixels._replace(starts=self.frame_starts[:, frame]))

    @property
    def image_count(self) -> int:
        return len(self.pixels.starts)

    @property
    def class_count(self) -> int:
        return len(self.densities.starts) // self.image_count


class BufferSizes(NamedTuple):
    """The buffer lengths that samples need when packed: per sample, or in total."""

    pixels: Any
    cells: Any
    points: Any

    @classmethod
    def from_samples(
        cls, samples: Sequence[Sample], geometry: TrainGeometry, with_points: bool, classes: Sequence[str]
    ) -> "BufferSizes":
        """Excludes each sample's context frames, which may be other samples."""
        sizes = [geometry.get_working_size(sample.image) for sample in samples]
        point_counts = count_by_class(samples, classes).max(1).clip(min=1) if with_points else np.zeros(len(samples))
        return cls(
            np.prod(sizes, 1), len(classes) * np.prod(list(map(get_density_shape, sizes)), 1), point_counts.astype(int)
        )

    def compute_total(self) -> "BufferSizes":
        return BufferSizes(int(self.pixels.sum()), int(self.cells.sum()), int(self.points.max()))


def pack_samples(
    samples: Sequence[Sample],
    geometry: TrainGeometry,
    with_points: bool,
    classes: Sequence[str] = UNNAMED,
    buffer_sizes: BufferSizes | None = None,
    with_motion: bool = False,
) -> PackedDataset:
    """Decodes and resizes `samples`, and renders their targets, on the host.

    Args:
        buffer_sizes: Datasets with equal sizes and sample counts have equal shapes, and share a compiled step.
        with_motion: Whether to render the targets of the flow loss.
    """
    sizes, context = [geometry.get_working_size(sample.image) for sample in samples], list_context_frames(samples)
    if buffer_sizes is None:
        total = BufferSizes.from_samples(samples, geometry, with_points, classes).compute_total()
        buffer_sizes = total._replace(
            pixels=total.pixels + sum(math.prod(geometry.get_working_size(each)) for each in context)
        )
    padding, images = _get_padding(geometry.crop[1]), [sample.image.get_window(1)[0] for sample in samples] + context
    pixels = RaggedArray.allocate(
        list(map(geometry.get_working_size, images)), np.uint32, buffer_sizes.pixels + padding
    )

    def allocate_maps(maps_per_image: int) -> RaggedArray:
        shapes = [get_density_shape(size) for size in sizes for _ in range(maps_per_image)]
        return RaggedArray.allocate(shapes, np.float32, maps_per_image * buffer_sizes.cells // len(classes) + padding)

    densities, flows = allocate_maps(len(classes)), allocate_maps(2) if with_motion else None
    points = np.full((len(samples), len(classes), buffer_sizes.points, 2), PADDING_COORDINATE, np.float32)

    def write_image(index: int) -> None:
        pixels.get_array(index)[:] = (
            images[index].read_pixels(geometry.get_working_size(images[index]), "RGBX").view("<u4")[..., 0]
        )
        if index >= len(samples):
            return
        sample, size = samples[index], sizes[index]
        if flows:
            maps = render_weighted_flow(sample, motion.compute_point_velocities(sample), size, geometry.kernel_width)
            flows.get_array(2 * index)[:], flows.get_array(2 * index + 1)[:] = maps
        for channel, class_sample in enumerate(split_by_class(sample, classes)):
            densities.get_array(index * len(classes) + channel)[:] = render_sample_density(
                class_sample, size, geometry.kernel_width
            )
            if with_points:
                positions = get_valid_points(class_sample, size)
                points[index, channel, : len(positions)] = positions

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_image, range(len(images))))
    starts = dict(zip(images, pixels.starts, strict=True))
    frame_starts = np.array([[starts[frame] for frame in sample.image.window] for sample in samples], np.int32)
    return PackedDataset(
        RaggedArray(pixels.values, pixels.starts[: len(samples)], pixels.shapes[: len(samples)]),
        densities,
        points if with_points else None,
        _compute_focus_points(densities, len(classes)),
        frame_starts if frame_starts.size else None,
        flows,
    )


def list_context_frames(samples: Sequence[Sample]) -> list[ImageSource]:
    """Returns the frames of the samples' video windows that are not themselves among `samples`."""
    centers = {sample.image.get_window(1)[0] for sample in samples}
    return list(dict.fromkeys(frame for sample in samples for frame in sample.image.window if frame not in centers))


def _get_padding(crop_width: int) -> int:
    """Returns the longest slice that a crop reads from a row."""
    return MAX_ZOOM * crop_width + 2


def _compute_focus_points(densities: RaggedArray, class_count: int) -> np.ndarray:
    cumulative = densities.values.cumsum(dtype=np.float64)
    cells = np.searchsorted(cumulative, cumulative[-1] * (np.arange(FOCUS_POINT_COUNT) + 0.5) / FOCUS_POINT_COUNT)
    maps = np.searchsorted(densities.starts, cells, side="right") - 1
    rows, columns = np.divmod(cells - densities.starts[maps], densities.shapes[maps, 1])
    return np.stack([maps // class_count, STRIDE * rows, STRIDE * columns], axis=1).astype(np.int32)
