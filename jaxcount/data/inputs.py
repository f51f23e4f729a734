"""Resolves the inputs of `predict` to images and videos."""

import contextlib
import glob
import logging
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from jaxcount.data import video
from jaxcount.data.annotations.dot_images import read_dot_images
from jaxcount.data.images import ImageSource, is_image_file, walk_files
from jaxcount.errors import JaxcountError

log = logging.getLogger(__name__)

UNSUPPORTED_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jp2", ".jxl", ".psd")


def collect_inputs(patterns: Iterable[str]) -> list[ImageSource]:
    """Returns the images and videos that match files, directories and glob patterns, without duplicates.

    A pattern without a match gives an image that raises when it is read, so that the other inputs are still counted.

    Raises:
        JaxcountError: If no pattern has a match.
    """
    images: dict[str, ImageSource] = {}
    for pattern in patterns:
        for path in (paths := _expand_pattern(pattern)):
            images.setdefault(os.path.realpath(path), _open_input(path))
        if not paths:
            images[pattern] = ImageSource(pattern, None)
    if images and all(image.source is None for image in images.values()):
        pattern = next(iter(images))
        cause = "contains no images" if Path(pattern).is_dir() else "no such file or directory"
        raise JaxcountError(f"{pattern}: {cause}")
    return list(images.values())


def _expand_pattern(pattern: str) -> list[Path]:
    exists = os.path.lexists(pattern)
    if exists and not Path(pattern).is_dir():
        return [Path(pattern)]
    matches = map(Path, [pattern] if exists else sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    paths = [path for match in matches for path in (walk_files(match) if match.is_dir() else [match])]
    images = list(filter(is_image_file, paths))
    # A camera may save each exposure as RAW and JPEG. Any other RAW file is an image that the total would miss.
    stems = {path.with_suffix("") for path in images}
    unsupported = [path for path in paths if _is_unsupported(path) and path.with_suffix("") not in stems]
    videos = [path for path in paths if video.is_video_file(path) and not video.is_output_video(path)]
    if not images:
        return videos + unsupported
    if videos:  # Phones store a short video beside many images.
        log.warning(
            "Skipped %d videos among the images, such as %r. Name them to count them.", len(videos), str(videos[0])
        )
    with contextlib.suppress(JaxcountError):  # A damaged file gets its own error row.
        if label_paths := {labels.file for labels in read_dot_images(images)}:
            log.info("Skipped %d dot images, which are labels.", len(label_paths))
            images = [path for path in images if path not in label_paths]
    return images + unsupported


def _is_unsupported(path: Path) -> bool:
    return path.suffix.lower() in UNSUPPORTED_SUFFIXES


def _open_input(path: Path) -> ImageSource:
    return (
        ImageSource(str(path), partial(_reject_format, path)) if _is_unsupported(path) else ImageSource.from_any(path)
    )


def _reject_format(path: Path) -> Path:
    """A RAW file may decode as its TIFF thumbnail, which would give a wrong count."""
    raise JaxcountError(f"{path}: {path.suffix} files are not supported; convert it to JPEG, PNG or TIFF")
