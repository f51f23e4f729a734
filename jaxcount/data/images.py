"""Lazily decoded images, and the search for image files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageFilter

from jaxcount.data import decoding
from jaxcount.errors import JaxcountError, wrap_read_errors

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif")
SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
OUTPUT_MARKER = ("Software", "jaxcount")
"""The first text chunk of every PNG that jaxcount writes. Such a file is never read as an input."""
DETAIL_SIZE = (24, 32)

type ImageLike = "str | os.PathLike[str] | Image.Image | ArrayLike | ImageSource"


@dataclass(frozen=True, eq=False)
class ImageSource:
    """An image that is decoded on demand to 8-bit RGB. "Upright" means that its EXIF orientation is applied."""

    name: str
    source: Path | bytes | Callable[[], Path | bytes] | Image.Image | np.ndarray | None
    """None for an image that is named but does not exist."""
    declared_size: tuple[int, int] | None = None
    """The height and width that a label file declares for an image that does not exist."""
    window: tuple["ImageSource", ...] = ()
    """For a video frame: the surrounding frames in temporal order, with this one at the center."""
    ignored: Callable[[], np.ndarray] | None = None
    """Returns a boolean mask of the upright image, at any resolution, that is true where nothing is counted."""

    @classmethod
    def from_any(cls, image: ImageLike, name: str = "the image") -> "ImageSource":
        """Wraps a path, a PIL image, or an array of shape (height, width) or (height, width, 1, 3 or 4).

        Args:
            name: Used in error messages and results if `image` is not a path.
        """
        if isinstance(image, ImageSource):
            return image
        if isinstance(image, str | os.PathLike):
            return cls(os.fspath(image), Path(image))
        if isinstance(image, Image.Image):
            with wrap_read_errors(name, "an image"):
                return cls(name, decoding.read_unloaded_file(image) or image)
        array = np.asarray(image)
        is_rgb8 = array.dtype == np.uint8 and array.shape[2:] == (3,) and 0 < array.size <= 3 * decoding.MAX_PIXELS
        return cls(name, array if is_rgb8 else decoding.convert_array(name, array))

    def get_window(self, frame_count: int) -> tuple["ImageSource", ...]:
        """Returns the central `frame_count` frames of `window`, or only this image if there are fewer."""
        offset = (len(self.window) - frame_count) // 2
        return self.window[offset:][:frame_count] if self.window and offset >= 0 else (self,)

    @cached_property
    def detail_vector(self) -> np.ndarray:
        """A flattened, high-pass filtered thumbnail of unit norm. The dot product of two is their correlation."""
        thumbnail = Image.fromarray(self.read_pixels(DETAIL_SIZE, "L"))
        vector = (np.asarray(thumbnail, np.float32) - np.asarray(thumbnail.filter(ImageFilter.BoxBlur(3)))).ravel()
        return vector / (np.linalg.norm(vector) + 1e-6)

    @cached_property
    def size(self) -> tuple[int, int]:
        """The upright height and width. Only the header is read."""
        if isinstance(self.source, np.ndarray):
            return self.source.shape[:2]
        if self.source is None and self.declared_size:
            return self.declared_size
        with self._open_image() as image:
            return decoding.get_upright_size(self.name, image)

    @property
    def size_if_readable(self) -> tuple[int, int] | None:
        """`size`, or None for an unreadable image, whose error is then reported where it is decoded."""
        try:
            return self.size
        except JaxcountError:
            return None

    @property
    def orientation(self) -> int:
        """The EXIF orientation, from 1 to 8."""
        with self._open_image() as image:
            return decoding.get_orientation(image)

    def read_pixels(self, size: tuple[int, int] | None = None, mode: str = "RGB") -> np.ndarray:
        """Decodes the upright image. Ignored and fully transparent pixels are black.

        Args:
            size: The height and width to resize to.
            mode: "RGB", "RGBX" or "L".

        Returns:
            A uint8 array of shape (height, width, channels), or (height, width) for "L".
        """
        full_size = self.size  # Raises above the pixel limit, before anything is decoded.
        if isinstance(self.source, np.ndarray) and size in (None, full_size) and mode == "RGB" and not self.ignored:
            return self.source
        with wrap_read_errors(self.name, "an image"):
            pixels, is_masked = decoding.decode_image(
                self.name, self.get_contents(), size or full_size, mode, self._load_ignored()
            )
        vars(self)["_is_unmasked"] = not is_masked
        return pixels

    def get_valid_fraction(self, size: tuple[int, int]) -> np.ndarray | None:
        """Returns the fraction of each cell that is neither ignored nor fully transparent.

        Args:
            size: Height and width of a grid of equal cells that covers the upright image.

        Returns:
            A float32 array of shape `size`, or None if every pixel is valid. Only an image with transparency
            data is decoded.
        """
        mask = self._read_mask()
        return None if mask is None else decoding.compute_valid_fraction(mask, size)

    def is_masked_at(self, points: np.ndarray) -> np.ndarray:
        """Returns whether the pixel nearest to each of (n, 2) x, y `points` is ignored or fully transparent."""
        if (mask := self._read_mask()) is None:
            return np.zeros(len(points), bool)
        columns, rows = points.clip(0, np.array(mask.shape[::-1]) - 1).astype(int).T
        return mask[rows, columns] == 255

    def get_contents(self) -> Path | bytes | Image.Image:
        """Returns the path, the encoded bytes or the PIL image, without decoding."""
        if self.source is None:
            raise JaxcountError(f"{self.name}: found no such image")
        if isinstance(self.source, np.ndarray):
            return Image.fromarray(self.source)
        return self.source() if callable(self.source) else self.source

    def _load_ignored(self) -> np.ndarray | None:
        return self.ignored() if self.ignored else None

    def _read_mask(self) -> np.ndarray | None:
        has_no_alpha = self.source is None or isinstance(self.source, np.ndarray)
        if vars(self).get("_is_unmasked") or (has_no_alpha and self.ignored is None):
            return None
        with self._open_image() as image:
            decoding.get_upright_size(self.name, image)  # Raises above the pixel limit.
            mask = decoding.read_upright_mask(image, self._load_ignored())
        vars(self)["_is_unmasked"] = mask is None  # An opaque alpha channel is then not decoded again.
        return mask

    @contextmanager
    def _open_image(self) -> Iterator[Image.Image]:
        with wrap_read_errors(self.name, "an image"):
            source = self.get_contents()
            if isinstance(source, Image.Image):
                yield source
            else:
                with decoding.open_any_depth(self.name, source) as image:
                    yield image


def list_directory(directory: Path) -> list[Path]:
    """Returns the sorted entries of `directory`, without hidden ones and system directories."""
    return sorted(path for path in directory.iterdir() if path.name[0] != "." and path.name not in SYSTEM_DIRECTORIES)


def walk_files(directory: Path, visited: set[str] | None = None) -> Iterator[Path]:
    """Yields the files of `list_directory` recursively. A symlinked directory is visited once."""
    visited = set() if visited is None else visited
    if (real_path := os.path.realpath(directory)) in visited:
        return
    visited.add(real_path)
    for path in list_directory(directory):
        yield from walk_files(path, visited) if path.is_dir() else [path]


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_output_image(path)


def is_output_image(path: Path) -> bool:
    """Returns whether `path` is a PNG that jaxcount wrote."""
    if path.suffix.lower() != ".png" or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return "\0".join(OUTPUT_MARKER).encode() in file.read(80)


def find_images(directory: Path) -> list[Path]:
    """Returns the image files in `directory` and its subdirectories."""
    return list(filter(is_image_file, walk_files(directory)))
