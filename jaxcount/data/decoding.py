"""Decodes image files to upright 8-bit pixels, with as few copies as Pillow allows."""

import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageFile, UnidentifiedImageError

from jaxcount.data.jpeg import decode_jpeg
from jaxcount.errors import JaxcountError

MAX_PIXELS = 178_000_000
"""Slightly below the size that Pillow rejects, so that its global limit needs no change."""
REDUCTION_FACTORS = (8, 4, 2)
"""A JPEG decoder averages such blocks at no cost. Other formats get the same filter, for equal counts."""
STRIP_PIXELS = 2**22

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSE_TRANSPOSITIONS = _TRANSPOSITIONS | {6: _TRANSPOSITIONS[8], 8: _TRANSPOSITIONS[6]}
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_warnings_lock = threading.Lock()


def open_image(name: str, file: Path | bytes) -> Image.Image:
    """Opens an image and reads only its header. Rejects PostScript, stacks and animations."""
    if _read_bytes(file, 12)[4:8] == b"ftyp":
        _register_heif_opener()
    try:
        with _suppress_size_warning():
            image = Image.open(file if isinstance(file, Path) else io.BytesIO(file))
    except Image.DecompressionBombError:
        raise _build_size_limit_error(name) from None
    if image.format == "EPS":
        image.close()
        raise JaxcountError(f"{name}: is a PostScript program, not an image")
    if image.format == "TIFF" and _is_stack(image):
        image.close()
        raise JaxcountError(f"{name}: is a stack of pages; save the one to count, or a projection, as its own file")
    if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
        image.close()
        raise JaxcountError(f"{name}: is an animation; save the frame to count as its own file, or convert it to MP4")
    return image


def open_any_depth(name: str, file: Path | bytes) -> Image.Image:
    """Like `open_image`, but a PNG or TIFF of more than 8 bits per sample loads with its range mapped to 0..255."""
    try:
        image = open_image(name, file)
    except UnidentifiedImageError:
        if not _read_bytes(file, 4).startswith(_TIFF_SIGNATURES):
            raise
    else:
        is_16_bit_png = image.format == "PNG" and _read_bytes(file, 32)[_PNG_BIT_DEPTH_OFFSET] == 16
        bit_depths = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (1,))
        if not is_16_bit_png and (max(bit_depths) <= 8 or image.mode == "CMYK"):
            return image
        with image:
            if is_16_bit_png:
                from jaxcount.data.high_depth import open_png

                return open_png(file, image, get_orientation(image))
    from jaxcount.data.high_depth import open_tiff

    return open_tiff(file)


def read_unloaded_file(image: Image.Image) -> bytes | None:
    """Returns the file of a still image that Pillow has opened but not decoded, so that it can be validated."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("JPEG", "PNG", "TIFF"):
        return None
    is_drafted = image.format == "JPEG" and image.decoderconfig
    if not image.tile or image.fp is None or image.fp.closed or is_drafted or getattr(image, "is_animated", False):
        return None
    image.fp.seek(0)
    return image.fp.read()


def _read_bytes(file: Path | bytes, length: int | None = None) -> bytes:
    if isinstance(file, bytes):
        return file[:length]
    with file.open("rb") as stream:
        return stream.read(length)


def _is_stack(image: Image.Image) -> bool:
    """A second page of another size is a preview, not part of a stack."""
    if not getattr(image, "is_animated", False):
        return False
    image.seek(1)
    second_size = image.size
    image.seek(0)
    return second_size == image.size


def get_orientation(image: Image.Image) -> int:
    # Pillow's TIFF reader applies the orientation itself. Its PNG reader's `getexif` would decode every pixel.
    return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def get_upright_size(name: str, image: Image.Image) -> tuple[int, int]:
    if image.width * image.height > MAX_PIXELS:
        raise _build_size_limit_error(name)
    return image.size if get_orientation(image) in TRANSPOSED_ORIENTATIONS else image.size[::-1]


def select_reduction_factor(size: Sequence[int], target_size: Sequence[int]) -> int:
    """Returns the side of the blocks that are averaged before `size` is resampled to `target_size`."""
    return next((n for n in REDUCTION_FACTORS if n * target_size[0] <= size[0] and n * target_size[1] <= size[1]), 1)


def decode_image(
    name: str, source: Path | bytes | Image.Image, size: tuple[int, int], mode: str, ignored: np.ndarray | None = None
) -> tuple[np.ndarray, bool]:
    """Decodes and resizes an image. Each step rebinds `image`, so that at most two copies are in memory.

    Returns:
        Upright pixels of `size`, black where they are fully transparent or `ignored` is true, and whether any is.
    """
    image = source if isinstance(source, Image.Image) else open_any_depth(name, source)
    orientation = get_orientation(image)
    target_size = size if orientation in TRANSPOSED_ORIENTATIONS else size[::-1]
    width, height = image.size
    reduction = select_reduction_factor((width, height), target_size)
    if not isinstance(source, Image.Image):
        image = _load_checked(name, image, source, reduction, target_size)
    image = _reduce_bit_depth(image)
    invalid_mask = _build_invalid_mask(image, orientation, ignored)
    if image.mode not in ("L", "RGB", "RGBX"):  # Grayscale needs a quarter of the memory, so it is converted last.
        image = (image.convert("RGBA") if image.mode in ("P", "PA") else image).convert("RGB")
    if invalid_mask is not None:
        image = image.copy() if image is source else image
        image.paste(0, mask=invalid_mask)
    if reduction > 1 and image.size == (width, height):
        image = image.reduce(reduction)
    if (width / reduction, height / reduction) != target_size:
        image = image.resize(target_size, Image.Resampling.BILINEAR, (0, 0, width / reduction, height / reduction))
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(_TRANSPOSITIONS[orientation])
    return _convert_to_array(image, mode), invalid_mask is not None


def _load_checked(
    name: str, image: Image.Image, file: Path | bytes, reduction: int, target_size: tuple[int, int]
) -> Image.Image:
    """Decodes `image`, a JPEG at 1/`reduction` of its size. Raises for damage that Pillow would not report."""
    with ExitStack() as cleanup:
        cleanup.callback(image.close)
        if image.format in ("JPEG", "MPO"):
            if (decoded := decode_jpeg(_read_bytes(file), image, reduction)) is not None:
                return decoded
            image.draft(None, target_size)
        elif image.format == "PNG":
            with open_image(name, file) as duplicate:
                duplicate.verify()  # `load` skips the checksums of the pixel data.
        elif image.format == "TIFF" and image.width * image.height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
            with _suppress_size_warning():
                image.load_prepare()  # type: ignore[attr-defined]
        image.load()
        cleanup.pop_all()
    return image


def read_upright_mask(image: Image.Image, ignored: np.ndarray | None) -> np.ndarray | None:
    """Returns a uint8 array that is 255 where `decode_image` masks a pixel, or None if it masks none."""
    orientation = get_orientation(image)
    mask = _build_invalid_mask(image, orientation, ignored)
    if mask is None:
        return None
    return _convert_to_array(
        mask.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else mask, "L"
    )


def compute_valid_fraction(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns the unmasked fraction of each cell of a grid of `size` over the result of `read_upright_mask`."""
    import cv2

    # One axis at a time, since INTER_AREA weights by area only if no axis is enlarged.
    strip_rows = max(1, STRIP_PIXELS // mask.shape[1])
    strips = (1 - mask[top : top + strip_rows] / np.float32(255) for top in range(0, len(mask), strip_rows))
    columns = np.concatenate([cv2.resize(each, (size[1], len(each)), interpolation=cv2.INTER_AREA) for each in strips])
    return cv2.resize(columns, size[::-1], interpolation=cv2.INTER_AREA).clip(0, 1)


def _build_invalid_mask(image: Image.Image, orientation: int, ignored: np.ndarray | None) -> Image.Image | None:
    """Returns an "L" image in the stored frame of `image`, 255 where it is masked, or None if no pixel is."""
    mask = _build_transparency_mask(image)
    if ignored is not None and ignored.any():
        ignored_mask = Image.fromarray(ignored.astype(bool, copy=False)).convert("L")
        if orientation in _TRANSPOSITIONS:
            ignored_mask = ignored_mask.transpose(_INVERSE_TRANSPOSITIONS[orientation])
        ignored_mask = ignored_mask.resize(image.size, Image.Resampling.BOX)
        mask = ignored_mask if mask is None else ImageChops.lighter(mask, ignored_mask)
    return mask


def _build_transparency_mask(image: Image.Image) -> Image.Image | None:
    if not image.has_transparency_data:
        return None
    image = _reduce_bit_depth(image)
    image.load()
    alpha = (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")
    if alpha.getextrema()[0] != 0:
        return None
    return alpha.point([255] + [0] * 255)


def convert_array(name: str, array: np.ndarray) -> Image.Image:
    """Returns an 8-bit image of a grayscale, RGB or RGBA array of any real dtype."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise JaxcountError(f"{name}: an image array must have the shape (height, width, 3), not {array.shape}")
    if array.dtype.kind not in "buif":
        raise JaxcountError(f"{name}: an image array must contain integers or floats, not {array.dtype}")
    if array.shape[2:] == (4,) and not array[..., 3].any() and (array != array[0, 0]).any():
        raise JaxcountError(
            f"{name}: channel 3 is 0 everywhere, so it is either padding or an alpha channel that hides the whole "
            "image; pass array[..., :3] to count the image"
        )
    if array.dtype in (np.uint8, bool):
        return Image.fromarray(array if array.dtype == np.uint8 else array * np.uint8(255))
    from jaxcount.data.high_depth import convert_samples

    return convert_samples(np.atleast_3d(array))


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return image
    from jaxcount.data.high_depth import convert_samples

    samples, transparent_value = np.asarray(image), image.info.get("transparency")
    return convert_samples(samples[..., None], None if transparent_value is None else samples != transparent_value)


def _convert_to_array(image: Image.Image, mode: str) -> np.ndarray:
    """Converts in strips, since Pillow makes two more copies of the data that it passes to NumPy."""
    row_count = max(1, STRIP_PIXELS // image.width)
    if image.height <= row_count and (image.mode, mode) == ("RGBX", "RGB"):  # Packing drops X without a converted copy.
        return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)
    if image.height <= row_count:
        return np.asarray(image if image.mode == mode else image.convert(mode))
    pixels = np.empty((image.height, image.width, Image.getmodebands(mode)), np.uint8)
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        pixels[top : top + row_count] = np.atleast_3d(_convert_to_array(strip, mode))
    return pixels[..., 0] if mode == "L" else pixels


def _build_size_limit_error(name: str) -> JaxcountError:
    return JaxcountError(f"{name}: exceeds the limit of {MAX_PIXELS // 10**6} megapixels; split it into tiles")


@contextmanager
def _suppress_size_warning() -> Iterator[None]:
    with _warnings_lock, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        yield


@cache
def _register_heif_opener() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()
