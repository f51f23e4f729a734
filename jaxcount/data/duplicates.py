"""Detects copies of an image, including renamed, resized and re-encoded ones."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxcount.data.images import ImageSource
from jaxcount.errors import JaxcountError, wrap_read_errors

THUMBNAIL_SIDE, COARSE_SIDE = 64, 4
TOLERANCE, COARSE_TOLERANCE = 12, 1.5
"""In 8-bit levels. The frames of a fixed camera differ by more wherever an object has moved."""
NEIGHBOR_COUNT = 8


def compute_thumbnails(images: Sequence[ImageSource]) -> list[np.ndarray | JaxcountError]:
    """Returns a 64x64 grayscale array for each image, or the error for an unreadable one."""

    def read_thumbnail(image: ImageSource) -> np.ndarray | JaxcountError:
        try:
            return image.read_pixels((THUMBNAIL_SIDE, THUMBNAIL_SIDE), "L")
        except JaxcountError as error:
            return error

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(read_thumbnail, images))


def compute_image_digest(image: ImageSource) -> bytes:
    """Returns a hash that is equal only for exact copies, so that it distinguishes the frames of a fixed camera."""
    with wrap_read_errors(image.name, "an image"):
        contents = image.get_contents()
        if isinstance(contents, Path):
            contents = contents.read_bytes()
        return hashlib.sha256(contents if isinstance(contents, bytes) else contents.tobytes()).digest()


def group_duplicates(arrays: Sequence[np.ndarray | JaxcountError]) -> list[list[int]]:
    """Returns the sorted indices of each group of two or more near-identical thumbnails in `arrays`."""
    from scipy.cluster.hierarchy import DisjointSet
    from scipy.spatial import KDTree

    readable = {index: array for index, array in enumerate(arrays) if isinstance(array, np.ndarray)}
    if len(readable) < 2:
        return []
    indices, components = list(readable), DisjointSet(readable)
    block_shape = (COARSE_SIDE, THUMBNAIL_SIDE // COARSE_SIDE) * 2
    coarse = np.array([array.reshape(block_shape).mean((1, 3)).ravel() for array in readable.values()])
    # A fixed neighbor count keeps the time linear, and larger groups are still merged transitively.
    _, nearest = KDTree(coarse).query(coarse, NEIGHBOR_COUNT, p=np.inf, distance_upper_bound=COARSE_TOLERANCE)
    for index, neighbors in zip(indices, nearest, strict=True):
        # Low-contrast scenes differ little even if their content differs.
        tolerance = min(TOLERANCE, np.ptp(readable[index]) / 8)
        for other in (indices[neighbor] for neighbor in neighbors if neighbor < len(indices)):
            if np.abs(readable[index].astype(np.int16) - readable[other]).max() <= tolerance:
                components.merge(index, other)
    return sorted(sorted(group) for group in components.subsets() if len(group) > 1)
