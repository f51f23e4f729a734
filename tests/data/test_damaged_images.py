import io

import numpy as np
import pytest
from PIL import Image

from jaxcount import JaxcountError
from jaxcount.data import ImageSource

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)).resize((323, 237))
END_MARKER = b"\xff\xd9"


def encode_image(file_format="JPEG", image=IMAGE, **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def build_jpeg_variants():
    baseline, gray_band = encode_image(), IMAGE.copy()
    gray_band.paste((128, 128, 128), (0, 112, 323, 237))
    return {
        "baseline": baseline,
        "progressive": encode_image(progressive=True),
        "restart markers": encode_image(restart_marker_rows=1),
        "gray": encode_image(image=IMAGE.convert("L")),
        "CMYK": encode_image(image=IMAGE.convert("CMYK")),
        "gray band": encode_image(image=gray_band, optimize=True),
        "extraneous header bytes": baseline.replace(b"\xff\xdb", b"abc\xff\xdb", 1),
        "unknown JFIF version": baseline.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
        "zero spectral selection": baseline.replace(b"\x11\x00\x3f\x00", b"\x11\x00\x00\x00", 1),
    }


JPEGS = build_jpeg_variants()


@pytest.mark.parametrize("variant", JPEGS)
def test_a_complete_jpeg_decodes_as_in_pillow(variant):
    data = JPEGS[variant]
    expected = Image.open(io.BytesIO(data)).convert("RGB")
    for valid in (data, data + b"trailer" + bytes(600), data[:-2] + b"padding" * 9 + END_MARKER):
        np.testing.assert_array_equal(ImageSource("a.jpg", valid).read_pixels(), expected)
    if variant != "gray band":
        np.testing.assert_array_equal(ImageSource("a.jpg", data[:-2] + bytes(900) + END_MARKER).read_pixels(), expected)


@pytest.mark.parametrize("variant", JPEGS)
@pytest.mark.parametrize("fraction", [0.5, 0.9])
def test_an_incomplete_jpeg_is_an_error(variant, fraction):
    data = JPEGS[variant]
    head = data[: int(fraction * len(data))]
    zero_filled = head.ljust(len(data) + 9000, b"\0")
    for damaged in (head, head + END_MARKER, zero_filled, zero_filled + END_MARKER):
        for size in (None, (20, 30)):
            with pytest.raises(JaxcountError, match=r"a\.jpg: .*truncated"):
                ImageSource("a.jpg", damaged).read_pixels(size)
    with pytest.raises(JaxcountError, match="truncated"):
        ImageSource.from_any(Image.open(io.BytesIO(head + END_MARKER))).read_pixels()


def test_a_progressive_jpeg_that_ends_between_scans_is_an_error():
    data = b"\xff\xda".join(JPEGS["progressive"].split(b"\xff\xda")[:3]) + END_MARKER
    with pytest.raises(JaxcountError, match="scans are missing"):
        ImageSource("a.jpg", data).read_pixels()


def test_a_multi_picture_jpeg_decodes_to_its_first_image():
    data = encode_image("MPO", save_all=True, append_images=[IMAGE.rotate(180)])
    np.testing.assert_array_equal(
        ImageSource("a.jpg", data).read_pixels(), ImageSource("b.jpg", JPEGS["baseline"]).read_pixels()
    )


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP", "BMP"])
def test_other_truncated_formats_are_errors(file_format):
    data = encode_image(file_format)
    with pytest.raises(JaxcountError, match="half: cannot be read"):
        ImageSource("half", data[: len(data) // 2] + data[-12:]).read_pixels()


def test_a_png_with_a_zero_filled_tail_is_an_error():
    data = encode_image("PNG", IMAGE.resize((60, 40)), compress_level=0)
    with pytest.raises(JaxcountError, match="checksum"):
        ImageSource("a.png", data[:4000] + bytes(len(data) - 4012) + data[-12:]).read_pixels()
