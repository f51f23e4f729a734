"""Named polygons, and the fraction of each density cell that they cover."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxcount.arguments import build_argument_error
from jaxcount.data import ImageSource
from jaxcount.data.sample import STRIDE, get_density_shape
from jaxcount.errors import JaxcountError, wrap_read_errors
from jaxcount.text import decode_text

STRIP_ROWS = 64 * STRIDE
CIRCLE_VERTICES = 360
SIZE_KEYS = ("imageHeight", "imageWidth")
MAX_OVERSHOOT = 0.1
"""The fraction of an image's side by which a polygon that was drawn on it may extend past the border."""

Outlines = Mapping[str, ArrayLike] | Sequence[tuple[str, ArrayLike]]


class RegionMask(NamedTuple):
    """A bounding box in a density map, and the fraction of each of its cells that is inside some polygons."""

    rows: slice
    columns: slice
    fractions: np.ndarray

    def crop(self, maps: np.ndarray) -> np.ndarray:
        return maps[:, self.rows, self.columns] * self.fractions

    def apply(self, maps: np.ndarray) -> np.ndarray:
        masked = np.zeros_like(maps)
        masked[:, self.rows, self.columns] = self.crop(maps)
        return masked


class Regions:
    """Named areas within which objects are counted.

    Args:
        outlines: Names with lists of (x, y) vertices, in pixels of the upright image. Several may share a name.
        size: Height and width of the image that they were drawn on. They are rescaled to other resolutions.
        source: What error messages call them.
    """

    def __init__(self, outlines: Outlines, size: tuple[int, int] | None = None, source: str = "the regions") -> None:
        self.size, self.source = size, source
        self.polygons: dict[str, list[np.ndarray]] = {}
        if isinstance(outlines, str) or not isinstance(outlines, Iterable):
            raise build_argument_error("outlines", "a mapping from names to vertices", outlines)
        for name, vertices in outlines.items() if isinstance(outlines, Mapping) else outlines:
            self.polygons.setdefault(name, []).append(self._parse_polygon(name, vertices))
        if not self.polygons:
            raise JaxcountError(f"{source}: holds no region")
        if all(polygon.max() <= 1 for polygons in self.polygons.values() for polygon in polygons):
            raise JaxcountError(f"{source}: every x and y is at most 1; they must be pixels, not fractions")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Regions":
        """Reads a LabelMe file, or a JSON object from names to vertices with optional `imageWidth`, `imageHeight`."""
        with wrap_read_errors(path, "regions in JSON"):
            # An object is read as its pairs, so that a name that is given twice loses neither outline.
            pairs = json.loads(decode_text(Path(path).read_bytes()), object_pairs_hook=tuple)
            if not isinstance(pairs, tuple):
                raise ValueError('expected a LabelMe file, or {"name": [[x, y], ...]}')
            fields = dict(pairs)
            # A region's value is a list, so a region may have the name of any of these keys.
            size_pairs = [(key, value) for key, value in pairs if key in SIZE_KEYS and not isinstance(value, list)]
            if "shapes" in fields and not isinstance(fields.get("imagePath", []), list):
                outlines = [(str(shape["label"]), _parse_shape(shape)) for shape in map(dict, fields["shapes"])]
            else:
                outlines = [pair for pair in pairs if pair not in size_pairs]
            return cls(outlines, _parse_size(dict(size_pairs)), str(path))

    def resolve_size(self, image_sizes: Iterable[tuple[int, int]], training_size: tuple[int, int] | None) -> "Regions":
        """Returns these regions with the `size` of the image that they were drawn on.

        If no size was stated, it is the only one of `image_sizes` and `training_size` that contains every polygon.

        Raises:
            JaxcountError: No size was stated, and none or several of those sizes contain the polygons.
        """
        if self.size or not (candidates := set(image_sizes)):
            return self
        candidates |= {training_size} if training_size else set()
        right, bottom = np.concatenate([polygon for group in self.polygons.values() for polygon in group]).max(0)
        matches = [size for size in candidates if max(bottom / size[0], right / size[1]) <= 1 + MAX_OVERSHOOT]
        if len(matches) == 1:
            return _copy_with_size(self, matches[0])
        sizes = sorted(matches or candidates)
        labels = [
            f"{size[1]}x{size[0]}" + (" (the run's training size)" if size == training_size else "") for size in sizes
        ]
        listing = " or ".join(labels[:3]) + (" or another size" if len(labels) > 3 else "")
        cause = f"they fit {listing}" if matches else f"they extend to x={right:g}, y={bottom:g}, outside {listing}"
        raise JaxcountError(
            f"{self.source}: the size of the image that the polygons were drawn on is unknown: {cause}. State it with "
            '"imageWidth": W, "imageHeight": H in the JSON object, or with Regions(..., size=(H, W)) in Python'
        )

    def get_polygons(self, image: ImageSource) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each polygon, with its name, in the pixels of `image`."""
        scale = self._get_scale(image.size)
        return ((name, polygon * scale) for name, polygons in self.polygons.items() for polygon in polygons)

    def compute_masks(self, image: ImageSource) -> tuple[RegionMask, dict[str, RegionMask]]:
        """Returns the mask of the union of the regions, and the mask of each by name."""
        (height, width), (x_scale, y_scale) = image.size, self._get_scale(image.size)
        if self.size and abs(x_scale / y_scale - 1) > 0.02:
            raise JaxcountError(
                f"{image.name}: is {width}x{height}, a different aspect ratio from the {self.size[1]}x{self.size[0]} "
                f"image of {self.source}"
            )
        union, masks = _compute_masks(self, image.size)
        for name, mask in masks.items():
            if not mask.fractions.any():
                raise JaxcountError(f"{image.name}: the region {name!r} covers none of its {width}x{height} pixels")
        return union, masks

    def _get_scale(self, size: tuple[int, int]) -> np.ndarray:
        return np.divide(size, self.size or size)[::-1]

    def _parse_polygon(self, name: str, vertices: ArrayLike) -> np.ndarray:
        try:
            polygon = np.array(vertices, np.float64)
        except (TypeError, ValueError):
            polygon = np.empty(0)
        if polygon.shape[1:] != (2,) or len(polygon) < 3 or not np.isfinite(polygon).all():
            raise JaxcountError(f"{self.source}: the region {name!r} needs three or more vertices, each [x, y]")
        return polygon


def _parse_size(fields: dict[str, Any]) -> tuple[int, int] | None:
    height, width = map(fields.get, SIZE_KEYS)
    if not height and not width:
        return None
    if not height or not width or min(int(height), int(width)) < 1:
        raise ValueError(f"imageWidth and imageHeight must both be positive, not {width} and {height}")
    return int(height), int(width)


@lru_cache(maxsize=1)
def _copy_with_size(regions: Regions, size: tuple[int, int]) -> Regions:
    """Cached, so that repeated calls give the same key to the cache of `_compute_masks`."""
    outlines = [(name, polygon) for name, polygons in regions.polygons.items() for polygon in polygons]
    return Regions(outlines, size, regions.source)


def _parse_shape(shape: dict[str, Any]) -> ArrayLike:
    points = np.array(shape["points"], np.float64)
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            return points
        case "rectangle":
            (left, top), (right, bottom) = points.min(0), points.max(0)
            return [(left, top), (right, top), (right, bottom), (left, bottom)]
        case "circle":
            angles = np.linspace(0, 2 * np.pi, CIRCLE_VERTICES, endpoint=False)
            return points[0] + np.linalg.norm(points[1] - points[0]) * np.stack([np.cos(angles), np.sin(angles)], 1)
        case kind:
            raise ValueError(f"{shape['label']!r} is a {kind}, not a polygon, rectangle or circle")


@lru_cache(maxsize=1)
def _compute_masks(regions: Regions, size: tuple[int, int]) -> tuple[RegionMask, dict[str, RegionMask]]:
    """Cached, because the images of a camera have one size."""
    scale = regions._get_scale(size)
    named = {name: [polygon * scale for polygon in polygons] for name, polygons in regions.polygons.items()}
    union = [polygon for polygons in named.values() for polygon in polygons]
    return _rasterize_polygons(union, size), {
        name: _rasterize_polygons(polygons, size) for name, polygons in named.items()
    }


def _rasterize_polygons(polygons: Sequence[np.ndarray], size: tuple[int, int]) -> RegionMask:
    """Rasterizes only the bounding box, in strips, so that a mosaic needs little memory."""
    vertices = np.concatenate(polygons)[:, ::-1] / STRIDE
    (top, left), (bottom, right) = (
        ends.clip(0, get_density_shape(size)).astype(int)
        for ends in (np.floor(vertices.min(0)), np.ceil(vertices.max(0)))
    )
    ys = np.arange(top * STRIDE, min(bottom * STRIDE, size[0])) + 0.5
    xs = np.arange(left * STRIDE, min(right * STRIDE, size[1])) + 0.5
    fractions = np.zeros((bottom - top, right - left), np.float32)
    for start in range(0, len(ys) if fractions.size else 0, STRIP_ROWS):
        strip = ys[start : start + STRIP_ROWS]
        inside = np.zeros((len(strip), len(xs)), bool)
        for polygon in polygons:
            _fill_polygon(inside, polygon, strip, xs)
        fractions[start // STRIDE : (start + STRIP_ROWS) // STRIDE] = _average_cells(_average_cells(inside).T).T
    return RegionMask(slice(top, bottom), slice(left, right), fractions)


def _fill_polygon(inside: np.ndarray, polygon: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> None:
    """Sets the pixel centers that have an odd number of edges to their left.

    Pillow would fill the border's pixels too, and so count them twice between regions that meet.
    """
    ends = np.stack([polygon, np.roll(polygon, 1, 0)])
    # Each edge runs downwards, so that two polygons which share it round it alike.
    (x0, y0), (x1, y1) = np.where(ends[0, :, 1:] < ends[1, :, 1:], ends, ends[::-1]).transpose(0, 2, 1)
    rows, edges = np.nonzero((y0 <= ys[:, None]) & (ys[:, None] < y1))
    if len(rows):
        crossings = x0[edges] + (ys[rows] - y0[edges]) / (y1 - y0)[edges] * (x1 - x0)[edges]
        columns = np.searchsorted(xs, crossings)
        first, last = columns.min(), columns.max()
        parity = np.zeros((len(ys), last - first + 1), bool)
        np.logical_xor.at(parity, (rows, columns - first), True)
        inside[:, first:last] |= np.logical_xor.accumulate(parity, 1)[:, :-1]


def _average_cells(pixels: np.ndarray) -> np.ndarray:
    """Averages the first axis over cells. The last cell may be partial."""
    starts = np.arange(0, len(pixels), STRIDE)
    return np.add.reduceat(pixels, starts, dtype=np.float32) / np.diff(starts, append=len(pixels))[:, None]
