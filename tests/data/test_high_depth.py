import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxcount import JaxcountError
from jaxcount.data import ImageSource, high_depth

RNG = np.random.default_rng(0)
SCENE = np.asarray(Image.fromarray(RNG.integers(2, size=(6, 8, 3), dtype=np.uint8) * 255).resize((128, 96)))


def encode_tiff(samples, **options):
    tifffile.imwrite(buffer := io.BytesIO(), samples, **{"photometric": "rgb" if samples.ndim == 3 else None} | options)
    return ImageSource("a.tif", buffer.getvalue())


def rescale_scene(maximum, offset=0, dtype=np.uint16):
    samples = SCENE * (maximum / 255) + offset
    return (samples if np.dtype(dtype).kind == "f" else np.rint(samples)).astype(dtype)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("maximum", "offset", "dtype"),
    [
        *((2**bits - 1, 0, np.uint16) for bits in (8, 10, 11, 12, 14, 15, 16)),
        *((255, 1000, np.uint16), (4095, 1000, np.uint16), (4095, 32768, np.uint16)),
        *((4095, -2048, np.int16), (65535, -32768, np.int16), (255, 0, np.int32)),
        *((4095, 2**31, np.uint32), (2**32 - 1, 0, np.uint32)),
        *((1, 0, np.float16), (1, 0, np.float32), (255, 0, np.float32), (4095, 0, np.float64)),
        *((2, -1, np.float32), (1e-6, 0, np.float32)),
    ],
)
def test_every_range_decodes_to_the_8_bit_scene(maximum, offset, dtype):
    samples = rescale_scene(maximum, offset, dtype)
    for source, expected in ((samples, SCENE), (samples[..., 0].copy(), SCENE[..., [0, 0, 0]])):
        images = [ImageSource.from_any(source), encode_tiff(source, compression="lzw")]
        if dtype is np.uint16:
            png = imagecodecs.png_encode(source)
            images += [ImageSource("a.png", png), ImageSource.from_any(Image.open(io.BytesIO(png)))]
        for image in images:
            np.testing.assert_allclose(image.read_pixels(), expected, atol=1)
            np.testing.assert_allclose(
                image.read_pixels((24, 32)), ImageSource.from_any(expected).read_pixels((24, 32)), atol=1
            )


@pytest.mark.parametrize("pixels", [SCENE, SCENE // 12, SCENE // 4 + 100, np.full_like(SCENE, 77)])
def test_an_exact_copy_decodes_to_the_same_bytes(pixels):
    for samples in (pixels.astype(np.uint16) * 257, pixels.astype(np.int32), pixels / np.float32(255)):
        np.testing.assert_array_equal(encode_tiff(samples).read_pixels(), pixels)


def test_tiff_layouts_decode_alike():
    samples = rescale_scene(4095)
    for image in (
        encode_tiff(np.moveaxis(samples, 2, 0), photometric="rgb", planarconfig="separate"),
        encode_tiff(samples, photometric="minisblack", planarconfig="contig"),
        encode_tiff(samples, byteorder=">", tile=(32, 32), bigtiff=True),
        encode_tiff(np.rot90(samples), extratags=[(274, "H", 1, 6)]),
        encode_tiff(np.dstack([samples, 0 * samples[..., 0]]), photometric="rgb", extrasamples=["unspecified"]),
    ):
        assert image.size == SCENE.shape[:2]
        np.testing.assert_array_equal(image.read_pixels(), SCENE)
    inverted = encode_tiff(4095 - samples[..., 0], photometric="miniswhite")
    np.testing.assert_array_equal(inverted.read_pixels(mode="L"), SCENE[..., 0])


def test_a_stack_and_a_multispectral_tiff_are_errors():
    with pytest.raises(JaxcountError, match=r"a\.tif: .*stack of pages"):
        encode_tiff(np.zeros((2, 8, 8)), photometric="minisblack").read_pixels()
    with pytest.raises(JaxcountError, match=r"a\.tif: .*5 MINISBLACK bands"):
        encode_tiff(np.zeros((8, 8, 5), np.uint16), photometric="minisblack", planarconfig="contig").read_pixels()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("outlier", "dtype", "region"),
    [
        (60000, np.uint16, np.s_[40:42, 50:52]),
        (60000, np.uint16, np.s_[17]),
        (1e20, np.float32, np.s_[0, 0]),
        *((value, np.float32, np.s_[:, :20]) for value in (np.nan, np.inf, -9999, -3.4e38, 0)),
    ],
)
def test_outliers_do_not_change_the_range(monkeypatch, outlier, dtype, region):
    monkeypatch.setattr(high_depth, "STRIP_SAMPLES", 16 * SCENE[0].size)
    samples, expected = rescale_scene(4095, 32768, dtype), SCENE.copy()
    samples[region], expected[region] = outlier, 255 * (outlier > 0)
    np.testing.assert_array_equal(ImageSource.from_any(samples).read_pixels(), expected)


def test_transparent_pixels_do_not_change_the_range():
    samples = np.dstack([rescale_scene(4095), np.full(SCENE.shape[:2], 4095, np.uint16)])
    samples[:, :20] = (50000, 50000, 50000, 0)
    np.testing.assert_array_equal(ImageSource.from_any(samples).read_pixels()[:, 20:], SCENE[:, 20:])


@pytest.mark.parametrize(("mean", "deviation"), [(0, 8), (100, 10), (1000, 3), (600, 50), (33000, 200)])
def test_noise_is_not_stretched_but_a_small_object_in_it_is(mean, deviation):
    samples = np.random.default_rng(1).normal(mean, deviation, (400, 400)).clip(min=0).astype(np.uint16)
    samples[7, 7] = 60000
    assert ImageSource.from_any(samples).read_pixels()[10:].std() < 1.5
    samples[200:205, 200:205] += 40 * deviation
    pixels = ImageSource.from_any(samples).read_pixels()
    assert pixels[200:205, 200:205].mean() - np.median(pixels) > 100
