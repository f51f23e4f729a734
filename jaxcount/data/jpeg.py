"""JPEG decoding that rejects incomplete data, which libjpeg fills with gray and Pillow does not report."""

import math
import re
from collections.abc import Iterator

import simplejpeg
from PIL import Image

_END_OF_IMAGE, _START_OF_SCAN = 0xD9, 0xDA
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAMES = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA)
_METADATA_SEGMENTS = (*range(0xE0, 0xF0), 0xFE)
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
"""The end of the image, or the start of a segment. Stuffed bytes and restart markers are entropy-coded data."""
_DATA_LOSS_WARNING = re.compile(r"premature end|bad \w+ code|instead of RST", re.IGNORECASE)
_MAX_TRAILING_ZEROS = 16
_ZERO_SECTOR = bytes(512)


def decode_jpeg(data: bytes, header: Image.Image, reduction: int) -> Image.Image | None:
    """Decodes `data`, with each side divided by `reduction` (1, 2, 4 or 8) and rounded up.

    Args:
        header: The same file, opened by Pillow.

    Returns:
        An "L" or "RGBX" image, or None for a complete file that Pillow must decode: one in CMYK, or one that
        causes a harmless libjpeg warning.

    Raises:
        ValueError: Part of the image data is missing or corrupt.
    """
    _check_scan_coverage(data)
    if header.mode in ("L", "RGB"):
        width, height = (math.ceil(side / reduction) for side in header.size)
        mode, colorspace = ("L", "GRAY") if header.mode == "L" else ("RGBX", "RGBX")
        try:
            pixels = simplejpeg.decode_jpeg(data, colorspace, min_height=height, min_width=width, min_factor=reduction)
        except ValueError:
            pass
        else:
            if pixels.shape[:2] == (height, width):
                return Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)
    _check_entropy_coded_data(data, "CMYK" if header.mode == "CMYK" else "GRAY")
    return None


def _iterate_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields the marker code, start offset and end offset of each segment of the first image.

    The last item is the end of the image, whether or not its marker is present.
    """
    offset = 0
    while (match := _MARKER.search(data, offset)) and (code := match[0][1]) != _END_OF_IMAGE:
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        yield code, match.start(), offset
    offset = match.start() if match else len(data)
    yield _END_OF_IMAGE, offset, offset


def _check_scan_coverage(data: bytes) -> None:
    """Requires a scan for every luma coefficient and every DC coefficient.

    libjpeg gives no warning for a multi-scan file that ends between two scans.
    """
    missing: set[tuple[int, int]] = set()
    is_progressive = False
    for code, start, end in _iterate_segments(data):
        body = data[start + 4 : end]
        if code in _SEQUENTIAL_FRAMES + _PROGRESSIVE_FRAMES:
            is_progressive = code in _PROGRESSIVE_FRAMES
            missing = {(component, 0) for component in body[6::3]} | {(body[6], index) for index in range(64)}
        elif code == _START_OF_SCAN and end <= len(data):
            indices = range(body[-3], body[-2] + 1) if is_progressive else range(64)
            missing -= {(component, index) for component in body[1:-3:2] for index in indices}
            if not missing:
                return
    if missing:
        raise ValueError("the JPEG data is truncated: scans are missing")


def _check_entropy_coded_data(data: bytes, colorspace: str) -> None:
    stream = _normalize_stream(data)
    warning = _find_first_warning(stream, colorspace)
    if "extraneous bytes" in warning:
        # Zero bytes are valid Huffman codes, so a zero-filled range decodes and only leaves bytes over, as padding
        # does. Unlike padding, it lies inside the data, or the decoder needs it.
        content = stream.rstrip(b"\0")
        if _ZERO_SECTOR in content:
            raise ValueError("part of the JPEG data is overwritten with zeros")
        warning = _find_first_warning(stream[: len(content) + _MAX_TRAILING_ZEROS], colorspace)
    if _DATA_LOSS_WARNING.search(warning):
        raise ValueError(f"the JPEG data is truncated or corrupt; libjpeg reports {warning!r}")


def _normalize_stream(data: bytes) -> bytes:
    """Returns the first image without its end marker, and without the causes of harmless warnings in its headers.

    libjpeg reports only its first warning, so a harmless one would hide a later one about missing data.
    """
    parts, scan_start, is_sequential = [b"\xff\xd8"], None, False
    for code, start, end in _iterate_segments(data):
        if scan_start is not None:
            parts.append(data[scan_start:start])
        segment, scan_start = data[start:end], end if code == _START_OF_SCAN else None
        is_sequential |= code in _SEQUENTIAL_FRAMES
        if code == _START_OF_SCAN and is_sequential:
            segment = segment[:-3] + b"\x00\x3f\x00"  # The only spectral selection that a sequential scan can have.
        if code not in _METADATA_SEGMENTS:
            parts.append(segment)
    return b"".join(parts)


def _find_first_warning(stream: bytes, colorspace: str) -> str:
    """Decodes `stream` and an end marker at 1/8 scale. Returns libjpeg's first message, or an empty string."""
    try:
        simplejpeg.decode_jpeg(stream + b"\xff\xd9", colorspace, min_height=1, min_width=1)
    except ValueError as error:
        return str(error)
    return ""
