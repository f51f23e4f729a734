"""Images of more than 8 bits per sample, which Pillow truncates to the high byte or cannot open.

The container does not give the range: a 16-bit file can have 8- to 16-bit values, with or without an offset. The
range is estimated from the full-resolution samples, one strip at a time, and mapped to 0..255.
"""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

STANDARD_MAXIMA = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
STRIP_SAMPLES = 2**21
BLOCK_SIDE = 8
MIN_FILLED_FRACTION = 0.3
"""Of a standard range. Above 1/4, which is what an offset signal fills of the next wider range."""
OVERSHOOT = 0.05
"""The fraction of a standard range by which resampled or noisy values may exceed it."""
MAX_NOISE_LEVELS = 12
"""The largest standard deviation, in output levels, to which a stretch may amplify the noise."""
_NODATA_VALUES = (-9999, -(2**15), -(2**31), 2**16 - 1, 2**31 - 1, 2**32 - 1)


class _Statistics(NamedTuple):
    low: float
    high: float
    """The extremes after a 3x3 median filter, which removes hot and dead pixels and lines."""
    noise: float
    """The standard deviation within the smoothest blocks."""
    is_noise_only: bool


class HighDepthImage(Image.Image):
    """An 8-bit image whose size, mode and orientation come from a header, and whose pixels are decoded by `load`."""

    def __init__(self, size: tuple[int, int], mode: str, orientation: int, read: Callable[[], Image.Image]) -> None:
        super().__init__()
        self._size, self._mode = size, mode
        self._read: Callable[[], Image.Image] | None = read
        self.getexif()[ExifTags.Base.Orientation] = orientation

    def load(self) -> Any:
        if self._read is not None:
            image, self._read = self._read(), None
            self.im, self._mode, self.readonly = image.im, image.mode, image.readonly
        return super().load()


def convert_samples(samples: np.ndarray, alpha: np.ndarray | None = None) -> Image.Image:
    """Returns an 8-bit image of (height, width, 1 to 4) samples. The second of 2 or the fourth of 4 is alpha."""
    if samples.shape[2] in (2, 4):
        samples, alpha = samples[..., :-1], samples[..., -1]
    pixels = _convert_to_8_bit(samples, alpha)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if alpha is not None:
        image.putalpha(Image.fromarray(alpha > 0))
    return image


def open_png(file: Path | bytes, header: Image.Image, orientation: int) -> HighDepthImage:
    import imagecodecs

    def read_png() -> Image.Image:
        data = file.read_bytes() if isinstance(file, Path) else file
        return convert_samples(np.atleast_3d(imagecodecs.png_decode(data)))

    return HighDepthImage(header.size, "RGBA" if header.has_transparency_data else "RGB", orientation, read_png)


def open_tiff(file: Path | bytes) -> HighDepthImage:
    """Raises ValueError for a stack, and for bands that are neither gray nor RGB."""
    import tifffile

    def open_file() -> tifffile.TiffFile:
        return tifffile.TiffFile(file if isinstance(file, Path) else io.BytesIO(file))

    with open_file() as tiff:
        page = tiff.pages.first
        if page.imagedepth > 1 or any(other.shape == page.shape for other in tiff.pages[1:2]):
            raise ValueError("it is a stack of pages; save the one to count, or a projection, as its own file")
        bands, orientation = _select_bands(page), int(page.tags.valueof("Orientation", 1))

    def read_tiff() -> Image.Image:
        with open_file() as tiff:
            planes = tiff.pages.first.asarray(squeeze=False)[:, 0]  # (planar bands, height, width, interleaved bands)
        samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        image = convert_samples(samples if len(bands) == samples.shape[2] else samples[..., bands])
        return ImageOps.invert(image) if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE else image

    mode = ("L", "LA", "RGB", "RGBA")[len(bands) - 1]
    return HighDepthImage((page.imagewidth, page.imagelength), mode, orientation, read_tiff)


def _select_bands(page: Any) -> list[int]:
    """Returns the indices of the gray or RGB bands, then that of the alpha band if there is one."""
    import tifffile

    photometric, band_count = tifffile.PHOTOMETRIC(page.photometric), page.samplesperpixel
    extra_bands = enumerate(page.extrasamples, band_count - len(page.extrasamples))
    alpha = [index for index, band_type in extra_bands if band_type != tifffile.EXTRASAMPLE.UNSPECIFIED][:1]
    if photometric == tifffile.PHOTOMETRIC.RGB:
        return [0, 1, 2, *([3] if band_count == 4 and not page.extrasamples else alpha)]
    is_gray = photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
    if is_gray and band_count - len(alpha) in (1, 3):
        return [index for index in range(band_count) if index not in alpha] + alpha
    raise ValueError(f"it has {band_count} {photometric.name} bands; save it with 1 gray band or 3 RGB bands")


def _convert_to_8_bit(samples: np.ndarray, alpha: np.ndarray | None = None) -> np.ndarray:
    """Returns uint8 pixels of the shape of `samples`, with one linear map for all channels. NaN becomes 0.

    Args:
        samples: Integers or floats of shape (height, width, channels).
        alpha: Of shape (height, width). Pixels where it is 0 do not affect the range.
    """
    black, white = _estimate_range(samples, alpha)
    pixels = np.empty(samples.shape, np.uint8)
    for rows in _iterate_strips(samples):
        with np.errstate(over="ignore"):
            scaled = (samples[rows].astype(np.float64) - black) * (255 / (white - black))
        pixels[rows] = np.rint(np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled), out=scaled)
    return pixels


def _estimate_range(samples: np.ndarray, alpha: np.ndarray | None) -> tuple[float, float]:
    """Returns the sample values that map to 0 and 255."""
    step = max(1, round((samples.size / 2**18) ** 0.5))
    subset = samples[::step, ::step] if alpha is None else samples[::step, ::step][alpha[::step, ::step] > 0]
    subset = subset[_is_measurement(subset)].astype(np.float64)
    statistics = _compute_statistics(samples, alpha, subset)
    low, high, noise, is_noise_only = statistics
    values = np.append(subset[(subset != 0) & (low <= subset) & (subset <= high)], (low, high))
    is_integral = _are_multiples(values, 1)

    # Exact copies of an 8-bit image.
    if low >= 0 and high <= 1 and samples.dtype.kind == "f" and _are_multiples(values, 1 / 255):
        return 0, 1
    if low >= 0 and 255 < high < 2**16 and _are_multiples(values, 257):
        return 0, 2**16 - 1

    maxima = STANDARD_MAXIMA[1:] if samples.dtype.kind != "f" else STANDARD_MAXIMA
    maximum = next((each for each in maxima if -OVERSHOOT * each <= low and high <= (1 + OVERSHOOT) * each), None)
    if is_noise_only and (maximum is None or noise < maximum / 8):
        black = 0 if maximum else low
        return black, black + (max(maximum or 0, 255 * noise, high - black) or 1)
    if maximum == 255 and is_integral:
        return 0, 255
    if maximum and high > maximum / 2 and high - low >= MIN_FILLED_FRACTION * maximum:
        return 0, maximum
    return low, low + max(high - low, 255 * noise / MAX_NOISE_LEVELS, 255 * is_integral)


def _compute_statistics(samples: np.ndarray, alpha: np.ndarray | None, subset: np.ndarray) -> _Statistics:
    """Replaces samples that are not measurements by the median of `subset`, so that they extend no range."""
    nonzero = subset[subset != 0]
    # Zeros far below all other values are the fill around a rotated or stitched image.
    is_zero_fill = 2 * len(nonzero) > len(subset) and nonzero.min() > 4 * np.ptp(nonzero) > 0
    center = float(np.quantile(subset, 0.5, method="lower")) if len(subset) else 0.0
    low, high, means, deviations = 0.0, 0.0, [], []
    for rows in _iterate_strips(samples):
        is_valid = _is_measurement(samples[rows])
        if alpha is not None:
            is_valid &= alpha[rows, :, None] > 0
        if is_zero_fill:
            is_valid &= samples[rows] != 0
        # Centered first, since float32 cannot resolve a signal on a 32-bit offset.
        strip = np.where(is_valid, samples[rows] - np.float64(center), 0).astype(np.float32)
        if min(strip.shape[:2]) >= 3:  # Without the border, where replication would keep a hot line.
            filtered = cv2.medianBlur(strip, 3)[1:-1, 1:-1]
        elif rows.start == 0:
            filtered = strip
        low, high = min(low, float(filtered.min())), max(high, float(filtered.max()))
        if min(strip.shape[:2]) >= BLOCK_SIDE:
            clipped = strip.clip(2 * filtered.min() - filtered.max(), 2 * filtered.max() - filtered.min())
            block_means = _average_blocks(clipped)
            variances = _average_blocks(np.square(clipped, dtype=np.float64)) - np.square(block_means, dtype=np.float64)
            is_complete = _average_blocks(is_valid.astype(np.float32)) > 0.9
            means.append(np.where(is_complete, block_means, np.nan).reshape(-1, strip.shape[2]))
            deviations.append(np.sqrt(variances[is_complete].clip(min=0)))
    deviation = np.concatenate([np.empty(0), *deviations])
    if not len(deviation):
        return _Statistics(center + low, center + high, 0, low == high)
    noise, typical_deviation = np.quantile(deviation, (0.1, 0.5))
    all_means = np.concatenate(means)
    mean_range = np.nanmax(np.fmax.reduce(all_means) - np.fmin.reduce(all_means))
    # Over n blocks of white noise, the means span about 2 * sqrt(2 * ln(n)) / BLOCK_SIDE standard deviations.
    is_noise_only = low == high or mean_range <= 3 * typical_deviation
    return _Statistics(center + low, center + high, float(noise), bool(is_noise_only))


def _average_blocks(strip: np.ndarray) -> np.ndarray:
    row_count, column_count = strip.shape[0] // BLOCK_SIDE, strip.shape[1] // BLOCK_SIDE
    whole_blocks = strip[: row_count * BLOCK_SIDE, : column_count * BLOCK_SIDE]
    return cv2.resize(whole_blocks, (column_count, row_count), interpolation=cv2.INTER_AREA)


def _is_measurement(samples: np.ndarray) -> np.ndarray:
    """False for NaN, infinities, saturated samples and the usual no-data values."""
    is_valid = np.abs(samples) < np.float32(1e30) if samples.dtype.kind == "f" else np.ones(samples.shape, bool)
    with np.errstate(over="ignore"):
        for value in _NODATA_VALUES:
            is_valid &= samples != value
    return is_valid


def _are_multiples(values: np.ndarray, step: float) -> bool:
    return bool(np.isclose(values / step, np.rint(values / step), rtol=1e-6, atol=0).mean() > 0.99)


def _iterate_strips(samples: np.ndarray) -> Iterator[slice]:
    row_count = BLOCK_SIDE * max(1, STRIP_SAMPLES // (BLOCK_SIDE * samples[0].size))
    return (slice(top, top + row_count) for top in range(0, len(samples), row_count))
