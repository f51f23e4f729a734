"""Selects the scale of an image that has the training images' aspect ratio but another size.

It is either their view at another resolution, which must be resized, or a mosaic or crop, which must not be.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxcount.data import ImageSource
from jaxcount.errors import JaxcountError
from jaxcount.inference.flags import get_flag, measure_color_range
from jaxcount.runs.manifest import PreprocessingConfig, RunManifest, scale_size

MIN_AMBIGUOUS_RATIO = 1.1
"""Resizing by less than this factor changes a count too little to need a decision."""
DECISIVE_DISTANCE_RATIO = 0.85
"""An interpretation is selected if its feature distance is below this fraction of the other's."""
MAX_COUNT_RATIO = 1.25
"""Where the features do not decide, the choice is immaterial if the two counts, each plus 1, are within this ratio."""
MAX_TILE_COUNT = 3
"""An image is resized if this many of its tiles are flagged at scale 1. A mosaic may have a few flagged cells."""


def is_scale_ambiguous(view: PreprocessingConfig, size: tuple[int, int]) -> bool:
    return abs(math.log(view.get_resize_scale(size))) > math.log(MIN_AMBIGUOUS_RATIO)


def describe_scale_options(view: PreprocessingConfig, size: tuple[int, int], option: str) -> str:
    """Returns the end of an error message about an ambiguous `size`. `option` precedes each value of the scale."""
    assert view.photo_size
    return (
        f"The image is {size[1]}x{size[0]} and the training images are {view.photo_size[1]}x{view.photo_size[0]}. "
        f"Pass {option}{view.get_resize_scale(size):.4g} if it shows the same view, "
        f"or {option}1 if its objects have the same size in pixels"
    )


def prefers_native_size(
    manifest: RunManifest,
    image: ImageSource,
    resized_features: np.ndarray,
    compute_mean_features: Callable[[np.ndarray], np.ndarray],
) -> bool | None:
    """Returns whether `image` is closer to the training images at scale 1 than when it is resized to their size.

    The result is None if the features do not decide.

    Args:
        resized_features: Mean features of the resized image.
        compute_mean_features: Maps (height, width, 3) pixels at the working resolution to their mean features.

    Raises:
        JaxcountError: The run has no detector.
    """
    if not (detector := manifest.familiar):
        raise build_scale_error(manifest.view, image)
    for tile in itertools.islice(_iterate_tiles(image, manifest), MAX_TILE_COUNT):
        if not get_flag(manifest, tile, native_features := compute_mean_features(tile)):
            break
    else:
        return False
    native, resized = detector.compute_distance(native_features), detector.compute_distance(resized_features)
    if resized > detector.limit:
        return True
    if resized < DECISIVE_DISTANCE_RATIO * native:
        return False
    # Enlarging blurs an image, which raises its distance whether or not it shows the training view.
    is_enlarged = manifest.view.get_resize_scale(image.size) > 1
    return True if native < DECISIVE_DISTANCE_RATIO * resized and not is_enlarged else None


def are_counts_close(first: float, second: float) -> bool:
    return max(first, second) + 1 <= MAX_COUNT_RATIO * (min(first, second) + 1)


def build_scale_error(view: PreprocessingConfig, image: ImageSource) -> JaxcountError:
    options = describe_scale_options(view, image.size, "--scale ")
    return JaxcountError(
        f"{image.name}: this run cannot infer the scale from its content. {options} (in Python, scale=)"
    )


def _iterate_tiles(image: ImageSource, manifest: RunManifest) -> Iterator[np.ndarray]:
    """Yields the cells that are not blank in a grid of training-size tiles over `image` at scale 1, center first.

    A blank or transparent cell, such as a hole in a mosaic, has no information about the scale.
    """
    view = manifest.view
    assert view.photo_size
    shrink, enlarge = min(1, view.scale), max(1, view.scale)  # Only the tile is enlarged, which bounds the memory.
    pixels, tile_size = image.read_pixels(scale_size(image.size, shrink)), np.array(scale_size(view.photo_size, shrink))
    grid_shape = np.rint(pixels.shape[:2] / tile_size).astype(int).clip(min=1)
    cells = sorted(np.argwhere(np.ones(grid_shape)), key=lambda cell: np.abs(cell - (grid_shape - 1) // 2).sum())
    tiles = [pixels[top:, left:][: tile_size[0], : tile_size[1]] for top, left in cells * tile_size[None]]

    def has_content(tile: np.ndarray) -> bool:
        top, left = (side // 8 for side in tile.shape[:2])  # Resampling and compression spread neighbors into a cell.
        return measure_color_range(tile[top : -top or None, left : -left or None]) >= manifest.blank_contrast

    for tile in map(ImageSource.from_any, filter(has_content, tiles)):
        yield tile.read_pixels(scale_size(tile.size, enlarge))
