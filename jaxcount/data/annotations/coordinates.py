"""Transforms points and crowd regions to pixels of the upright image."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image, ImageDraw

from jaxcount.data.annotations.base import ImageLabels, RunLengthMask
from jaxcount.data.decoding import TRANSPOSED_ORIENTATIONS
from jaxcount.data.images import ImageSource
from jaxcount.errors import JaxcountError

BOUNDS_MARGIN = 0.1
"""A point that is outside its image by more than this fraction of a side is an error."""


def transform_points(image: ImageSource, labels: ImageLabels) -> np.ndarray:
    """Returns the (n, 2) float32 points of `labels`, scaled and rotated to match `image`."""
    points = np.array(labels.points, float).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise JaxcountError(f"{labels.location}: a position in {labels.image_name!r} is missing or not finite")
    if not len(points) or not (size := image.size_if_readable) or image.source is None:
        return (points * (labels.size or (1, 1))[::-1] if labels.is_normalized else points).astype(np.float32)
    declared_size = labels.size or size
    if labels.is_normalized:
        points *= declared_size[::-1]
    if has_same_aspect_ratio(declared_size, size):
        points *= np.divide(size, declared_size)[::-1]  # The image may have been resized after it was labeled.
    elif has_same_aspect_ratio(declared_size[::-1], size) and image.orientation in TRANSPOSED_ORIENTATIONS:
        # Points outside the stored frame refer to the upright frame, whatever size the tool declared.
        if not is_out_of_bounds(points, declared_size, 0.01).any():
            (y, x), orientation = (points / declared_size[::-1]).T, image.orientation
            normalized = [1 - x if orientation in (6, 7) else x, 1 - y if orientation in (7, 8) else y]
            points = np.column_stack(normalized) * size[::-1]
    else:
        raise _build_size_error(image, labels, "its labels are for")
    if not labels.allows_out_of_bounds and (is_outside := is_out_of_bounds(points, size, BOUNDS_MARGIN)).any():
        x, y = points[is_outside][0]
        raise JaxcountError(
            f"{labels.file}: the point at x={x:g}, y={y:g} is far outside {image.name} ({size[1]}x{size[0]})"
        )
    return points.astype(np.float32)


def check_density_size(image: ImageSource, labels: ImageLabels) -> None:
    size = image.size_if_readable if image.source is not None else None
    if size and labels.size and not has_same_aspect_ratio(labels.size, size):
        raise _build_size_error(image, labels, "its density map is")


def mask_crowds(image: ImageSource, entries: Sequence[ImageLabels]) -> ImageSource:
    """Returns `image` with the crowd regions of `entries` ignored."""
    entries = [labels for labels in entries if labels.crowd_polygons or labels.crowd_masks]
    if not entries or image.source is None or not image.size_if_readable:
        return image
    polygons = [polygon for labels in entries for polygon in _transform_polygons(image, labels)]
    masks = [(mask, _get_mask_orientation(image, labels, mask)) for labels in entries for mask in labels.crowd_masks]
    return replace(image, ignored=partial(_rasterize_regions, image.size, polygons, masks))


def is_out_of_bounds(points: np.ndarray, size: tuple[int, int], margin: float = 0) -> np.ndarray:
    """Returns a boolean per point. A nonzero `margin` is a fraction of each side, and at least 2 pixels."""
    sides = np.array(size[::-1])
    tolerance = np.maximum(margin * sides, 2) if margin else 0
    return ((points < -tolerance) | (points > sides + tolerance)).any(1)


def has_same_aspect_ratio(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Returns whether one scale factor maps the larger size to the smaller one, up to the rounding of a side."""
    small, large = sorted((first, second), key=sum)
    height_scale, width_scale = np.divide(small, large)
    return abs(height_scale - width_scale) <= 1 / large[0] + 1 / large[1]


def _build_size_error(image: ImageSource, labels: ImageLabels, subject: str) -> JaxcountError:
    declared, actual = ("{1}x{0}".format(*size) for size in (labels.size or image.size, image.size))
    return JaxcountError(
        f"{labels.file}: {image.name} is {actual}, but {subject} {declared}; it may have been rotated or cropped"
    )


def _transform_polygons(image: ImageSource, labels: ImageLabels) -> list[np.ndarray]:
    """Scales and rotates the vertices together with the points, so that both get the same transform."""
    points = np.concatenate([*labels.crowd_polygons, np.reshape(labels.points, (-1, 2))])
    transformed = transform_points(image, replace(labels, points=points.tolist(), allows_out_of_bounds=True))
    return np.split(transformed, np.cumsum([len(polygon) for polygon in labels.crowd_polygons], dtype=int))[:-1]


def _get_mask_orientation(image: ImageSource, labels: ImageLabels, mask: RunLengthMask) -> int:
    """Returns the EXIF orientation that makes `mask` upright."""
    if has_same_aspect_ratio(mask.size, image.size):
        return 1
    if has_same_aspect_ratio(mask.size[::-1], image.size) and image.orientation in TRANSPOSED_ORIENTATIONS:
        return image.orientation
    raise JaxcountError(
        f"{labels.file}: an iscrowd mask is {mask.size[1]}x{mask.size[0]}, "
        f"but {image.name} is {image.size[1]}x{image.size[0]}"
    )


def _rasterize_regions(
    size: tuple[int, int], polygons: Sequence[np.ndarray], masks: Sequence[tuple[RunLengthMask, int]]
) -> np.ndarray:
    canvas = Image.new("1", size[::-1])
    for polygon in polygons:
        # Pillow includes the last row and column, whereas a polygon that ends at x = 10 does not cover pixel 10.
        vertices = np.minimum(polygon.round(), np.maximum(polygon.max(0).round() - 1, polygon.min(0).round()))
        ImageDraw.Draw(canvas).polygon(vertices.ravel().tolist(), fill=1)
    for mask, orientation in masks:
        is_inside = np.arange(len(mask.run_lengths)) % 2 == 1
        pixels = np.repeat(is_inside, mask.run_lengths).reshape(mask.size, order="F")
        if orientation in TRANSPOSED_ORIENTATIONS:
            pixels = pixels.T[:: -1 if orientation in (7, 8) else 1, :: -1 if orientation in (6, 7) else 1]
        canvas.paste(1, mask=Image.fromarray(pixels).resize(canvas.size, Image.Resampling.NEAREST))
    return np.asarray(canvas)
