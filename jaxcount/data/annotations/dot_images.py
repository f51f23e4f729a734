"""Label images with one pixel or small blob per object, such as `001dots.png` for `001cell.png`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ImageOps

from jaxcount.data import decoding
from jaxcount.data.annotations.base import ImageLabels
from jaxcount.data.sample import MAX_POINTS, build_point_limit_error
from jaxcount.errors import wrap_read_errors

JPEG_NOISE_LEVELS = 16
MAX_MARKERS_PER_BLOB = 3


class _Blobs(NamedTuple):
    image_size: tuple[int, int]
    centers: np.ndarray
    areas: np.ndarray


def read_dot_images(paths: Sequence[Path]) -> list[ImageLabels]:
    """Returns an entry for each of the image files in `paths` that is a dot image."""
    candidates = dict.fromkeys(
        path for path in paths if "dots" in path.stem.lower() or path.parent.name.lower() == "dots"
    )
    if not candidates:
        return []
    stems: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        for key in () if path in candidates else _iterate_keys(path.stem.lower()):
            stems[key].add(path.stem)
    image_names = {path: _match_stems(path.stem, stems) for path in candidates}
    if not any(image_names.values()):
        return []  # They are ordinary images with "dots" in their names.
    file_blobs = {path: blobs for path in candidates if (blobs := _find_blobs(path))}
    marker_area = _estimate_marker_area(np.concatenate([[], *(blobs.areas for blobs in file_blobs.values())]))
    entries = []
    for path, blobs in file_blobs.items():
        labels = ImageLabels(path, image_names[path] or [re.sub("(?i)dots", "", path.stem)], blobs.image_size)
        counts = np.rint(blobs.areas / marker_area).astype(int) if marker_area else np.ones(len(blobs.areas), int)
        labels.add_points(blobs.centers.repeat(np.where(counts > MAX_MARKERS_PER_BLOB, 1, counts.clip(1)), 0))
        entries.append(labels)
    return entries


def _iterate_keys(stem: str) -> Iterator[str]:
    """Yields the key of `stem`, then the keys that result from replacing each word with "dots"."""
    yield _tokenize_stem(stem)
    for word in re.finditer(r"[^\W\d_]+", stem):
        yield _tokenize_stem(f"{stem[: word.start()]}dots{stem[word.end() :]}")


def _tokenize_stem(stem: str) -> str:
    return " ".join(re.findall(r"\d+|[^\W\d_]+", stem))


def _match_stems(stem: str, stems: dict[str, set[str]]) -> list[str]:
    """Returns the shortest match first: `001cell` before `001overlay`."""
    matches = stems.get(_tokenize_stem(stem.lower().replace("dots", " "))) or stems.get(_tokenize_stem(stem.lower()))
    return sorted(matches or (), key=lambda name: (len(name), name))


def _find_blobs(path: Path) -> _Blobs | None:
    """Returns None for an image without a uniform background."""
    from scipy import ndimage

    with wrap_read_errors(path, "a dot image"), decoding.open_image(str(path), path) as image:
        size, is_lossy = decoding.get_upright_size(str(path), image), image.format == "JPEG"
        # Raw values, since a value of 1 in 16 bits would be rounded to 0 in 8 bits.
        values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))
    values = values.view(np.uint8) if values.dtype == bool else values
    step = max(1, min(size) // 64)
    background = np.quantile(values[::step, ::step], 0.5, (0, 1), method="lower")
    contrast = (np.maximum(values, background) - np.minimum(values, background)).max(2)
    noise = JPEG_NOISE_LEVELS if is_lossy else 0
    if (contrast > noise).mean() > 0.5:
        return None
    is_foreground = contrast > (max(noise, contrast.max() // 2) if is_lossy else 0)
    components, blob_count = ndimage.label(is_foreground, np.ones((3, 3)))
    if blob_count > MAX_POINTS:
        raise build_point_limit_error(str(path))
    rows, columns = np.nonzero(is_foreground)
    blob_indices = components[rows, columns] - 1
    areas = np.bincount(blob_indices, minlength=blob_count)
    centers = [np.bincount(blob_indices, indices + 0.5, blob_count) / areas for indices in (columns, rows)]
    return _Blobs(size, np.column_stack(centers), areas)


def _estimate_marker_area(areas: np.ndarray) -> float | None:
    """Returns the area of one marker if most blobs have it. It distinguishes touching markers from a large one."""
    if not len(areas):
        return None
    values, counts = np.unique(areas, return_counts=True)
    mode = values[counts.argmax()]
    return mode if counts.max() >= len(areas) * (0.5 if mode == 1 else 0.9) else None
