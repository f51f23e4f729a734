import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from jaxcount import JaxcountError
from jaxcount.data import ImageSource, Sample, decoding
from jaxcount.data.inputs import collect_inputs
from jaxcount.input_pipeline import targets

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / f"phone.{suffix}", exif=exif)
    source = ImageSource.from_any(tmp_path / f"phone.{suffix}")
    assert source.size == (6, 10)
    np.testing.assert_array_equal(source.read_pixels(), PIXELS)


def test_every_array_dtype_gives_the_same_pixels(tmp_path):
    for array in (PIXELS / 255, PIXELS.astype(np.int64), PIXELS.astype(np.uint16) * 257):
        np.testing.assert_array_equal(ImageSource.from_any(array).read_pixels(), PIXELS)
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(ImageSource.from_any(tmp_path / "deep.png").read_pixels(), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (PIXELS * 1j, "integers or floats"),
        (np.dstack([PIXELS, 0 * PIXELS[..., 0]]), r"pass array\[..., :3\]"),
        (PIXELS.T, "must have the shape"),
    ],
)
def test_ambiguous_arrays_are_rejected(array, cause):
    with pytest.raises(JaxcountError, match=cause):
        ImageSource.from_any(array)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_jpeg_downscales_like_its_upright_pixels(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).resize((203, 117)).save(tmp_path / "phone.jpg", exif=exif, quality=95, subsampling=0)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "phone.jpg"))
    source = ImageSource.from_any(tmp_path / "phone.jpg")
    np.testing.assert_array_equal(source.read_pixels(), upright)
    for factor in (2, 5):
        size = (upright.height // factor, upright.width // factor)
        assert (
            np.abs(source.read_pixels(size) - ImageSource.from_any(upright).read_pixels(size).astype(int)).mean() < 1.5
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.JPG"), ("LA", "a.png"), ("RGBA", "a.PNG"), ("P", "a.png"), ("CMYK", "a.jpg"), ("RGB", "a.HEIC")],
)
def test_every_mode_gives_rgb(tmp_path, mode, name):
    color = (102, 102, 102) if mode[0] == "L" else (204, 102, 51)
    image = Image.new("RGB", (64, 48), color).convert(mode)
    if name.endswith("HEIC"):
        pillow_heif.from_pillow(image).save(tmp_path / name, quality=95)
    else:
        image.save(tmp_path / name, **({"transparency": bytes([255, 128])} if mode == "P" else {}))
    (source,) = collect_inputs([str(tmp_path)])
    np.testing.assert_allclose(source.read_pixels((24, 32)), np.full((24, 32, 3), color), atol=3)
    np.testing.assert_array_equal(source.read_pixels(mode="RGBX")[..., :3], source.read_pixels())


def test_strip_conversion_is_exact(monkeypatch):
    monkeypatch.setattr(decoding, "STRIP_PIXELS", 40)
    np.testing.assert_array_equal(ImageSource.from_any(Image.fromarray(PIXELS)).read_pixels(), PIXELS)


@pytest.mark.filterwarnings("error")
def test_pixel_limit_is_checked_from_the_header(tmp_path):
    def create_header(width, height):
        Image.new("RGB", (1, 1)).save(tmp_path / "a.bmp")
        file = (tmp_path / "a.bmp").read_bytes()
        return ImageSource("mosaic", file[:18] + struct.pack("<ii", width, height) + file[26:])

    limit = Image.MAX_IMAGE_PIXELS
    assert create_header(12_500, 8_000).size == (8_000, 12_500)
    for height in (17_850, 90_000):
        with pytest.raises(JaxcountError, match="mosaic: exceeds the limit of 178 megapixels"):
            create_header(10_000, height).read_pixels((8, 8))
    assert limit == Image.MAX_IMAGE_PIXELS


def test_input_search_skips_unrelated_files_and_defers_errors(tmp_path):
    for name in ("a/x.jpg", "b/x.jpg", "b/.DS_Store", "b/._x.jpg", "b/Thumbs.db", "__MACOSX/y.jpg", "c.png/z.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not an image")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    images = collect_inputs([str(tmp_path), f"{tmp_path}/b/*", f"{tmp_path}/missing.jpg"])
    assert [source.name for source in images] == [
        f"{tmp_path}/{name}" for name in ("a/x.jpg", "b/x.jpg", "missing.jpg")
    ]
    for source in images:
        with pytest.raises(JaxcountError, match=source.name):
            source.read_pixels()
    with pytest.raises(JaxcountError, match="contains no images"):
        collect_inputs([f"{tmp_path}/c.png"])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_ignored_and_transparent_pixels_are_black_and_invalid(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.full((8, 8, 4), 200, np.uint8)
    stored[:3, :2, 3] = 0
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    ignored = np.zeros((4, 4), bool)
    ignored[1, :3] = True
    valid = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))[..., 3] > 0
    valid &= ~ignored.repeat(2, 0).repeat(2, 1)
    source = ImageSource("a.png", tmp_path / "a.png", ignored=lambda: ignored)
    np.testing.assert_array_equal(source.read_pixels(), np.dstack([200 * valid] * 3))
    np.testing.assert_allclose(source.get_valid_fraction((2, 4)), valid.reshape(2, 4, 4, 2).mean((1, 3)))
    np.testing.assert_allclose(source.get_valid_fraction((16, 2)), valid.reshape(8, 2, 4).mean(2).repeat(2, 0))


def test_an_opaque_image_has_no_valid_fraction():
    for image in (PIXELS, Image.fromarray(PIXELS), Image.fromarray(PIXELS).convert("RGBA")):
        assert ImageSource.from_any(image).get_valid_fraction((2, 2)) is None


def encode_image(image, file_format, **options):
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def build_transparent_sources():
    """Sources of 6x10 pixels at level 200, whose left four columns are fully transparent."""
    rgba = np.full((6, 10, 4), 200, np.uint8)
    rgba[:, :4] = (90, 90, 90, 0)
    image, samples = Image.fromarray(rgba), rgba.astype(np.uint16) * 257
    tifffile.imwrite(tiff_buffer := io.BytesIO(), samples, photometric="rgb", extrasamples=["unassalpha"])
    palette = image.convert("L").convert("P")
    return {
        "array": rgba,
        "float array": rgba / 255,
        "PIL RGBA": image,
        "PIL LA": image.convert("LA"),
        "PIL palette": Image.open(io.BytesIO(encode_image(palette, "GIF", transparency=90))),
        "LA PNG": encode_image(image.convert("LA"), "PNG"),
        "palette PNG": encode_image(palette, "PNG", transparency=90),
        "gray tRNS": encode_image(image.convert("L"), "PNG", transparency=90),
        "RGB tRNS": encode_image(image.convert("RGB"), "PNG", transparency=(90, 90, 90)),
        "16-bit tRNS": encode_image(Image.fromarray(samples[..., 0]), "PNG", transparency=90 * 257),
        "16-bit PNG": imagecodecs.png_encode(samples),
        "16-bit LA PNG": imagecodecs.png_encode(samples[..., 2:].copy()),
        "16-bit TIFF": tiff_buffer.getvalue(),
        "TIFF": encode_image(image, "TIFF"),
        "WebP": encode_image(image, "WEBP", lossless=True, exact=True),
        "AVIF": encode_image(image, "AVIF", quality=100, subsampling="4:4:4"),
    }


def test_transparent_pixels_are_masked_in_every_format():
    valid = np.broadcast_to(np.arange(10) >= 4, (6, 10))
    for name, contents in build_transparent_sources().items():
        source = ImageSource(name, contents) if isinstance(contents, bytes) else ImageSource.from_any(contents)
        np.testing.assert_array_equal(source.get_valid_fraction((6, 10)), valid, name)
        np.testing.assert_array_equal(source.read_pixels(), np.dstack([200 * valid] * 3), name)
        np.testing.assert_allclose(source.get_valid_fraction((1, 2)), [[0.2, 1]], 1e-6, err_msg=name)


def test_a_wholly_transparent_file_has_no_valid_pixel():
    image = Image.fromarray(PIXELS)
    image.putalpha(0)
    source = ImageSource("hidden.png", encode_image(image, "PNG"))
    assert source.read_pixels().max() == source.get_valid_fraction((2, 3)).max() == 0


def test_targets_exclude_labels_on_masked_pixels():
    source = ImageSource("a.png", np.zeros((18, 30, 3), np.uint8), ignored=lambda: np.array([[True, False, False]]))
    density = targets.render_sample_density(Sample(source, density=np.ones((18, 30), np.float32)), (18, 30), 2)
    assert (density[:, :2].sum(), density.sum()) == pytest.approx((0, 18 * 20))
    sample = Sample(source, np.array([[3.0, 9], [20, 9]]))
    assert targets.get_valid_points(sample, (18, 30)).tolist() == [[9, 20]]
    assert targets.render_sample_density(sample, (18, 30), 2).sum() == pytest.approx(1)
    flow = targets.render_weighted_flow(sample, np.array([[7.0, 7], [2, 3]]), (18, 30), 2)
    assert [component.sum() for component in flow] == pytest.approx([3, 2])


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_not_counted_by_its_first_frame(file_format):
    frames = [Image.fromarray(PIXELS), Image.fromarray(255 - PIXELS)]
    with pytest.raises(JaxcountError, match="clip: is an animation"):
        ImageSource("clip", encode_image(frames[0], file_format, save_all=True, append_images=frames[1:])).read_pixels()
