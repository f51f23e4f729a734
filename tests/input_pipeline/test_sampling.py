from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from jaxcount.config.options import RunOptions
from jaxcount.config.training import TrainConfig
from jaxcount.data import Dataset, ImageSource, Sample
from jaxcount.input_pipeline import geometry, packing
from jaxcount.input_pipeline.pasting import PasteSampler, is_fixed_view, resolve_paste_fraction
from jaxcount.input_pipeline.sampling import CropSampler
from jaxcount.input_pipeline.targets import render_sample_density
from jaxcount.tasks.supervised import build_supervised_task
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET

sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))


@given(sizes, sizes, st.lists(st.tuples(st.floats(-5, 65), st.floats(-5, 65)), max_size=6), st.floats(0, 20))
def test_targets_sum_to_the_count(size, resized, points, kernel_width):
    point_sample = Sample(ImageSource.from_any(np.zeros(size)), points=np.array(points * 2).reshape(-1, 2))
    density_sample = Sample(point_sample.image, density=render_sample_density(point_sample, size, kernel_width))
    for sample in (point_sample, density_sample):
        assert render_sample_density(sample, resized, kernel_width).sum() == pytest.approx(2 * len(points), abs=1e-4)


def create_square_sample(size, row, column):
    """Returns a black image with one red square, labeled at its center."""
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[row - 2 : row + 2, column - 2 : column + 2, 0] = 255
    return Sample(ImageSource.from_any(pixels), points=np.array([[column, row]], float))


def sample_examples(samples, index, crops):
    packed = packing.pack_samples(samples, geometry.TrainGeometry(1, (80, 80), 2), with_points=True)
    keys = jax.random.split(jax.random.key(0), 24)
    return jax.device_get(jax.jit(jax.vmap(partial(crops, jax.device_put(packed), index)))(keys))


def compute_centroid(mass, stride):
    return [(mass * (index + 0.5) * stride).sum() / mass.sum() for index in np.indices(mass.shape)]


@pytest.mark.parametrize("zoom", [1, 1.3])
def test_image_density_and_points_move_together(zoom):
    examples = sample_examples(
        [create_square_sample((20, 30), 9, 9), create_square_sample((75, 90), 35, 47)],
        1,
        CropSampler((64, 80), flip=True, zoom=zoom),
    )
    for image, density, points in zip(*examples[:3], strict=True):
        assert density.sum() == pytest.approx(1, abs=1e-4)
        np.testing.assert_allclose(compute_centroid(image[..., 0], 1), points[0, 0], atol=0.1)
        np.testing.assert_allclose(compute_centroid(density[..., 0], 4), points[0, 0], atol=0.3)
        assert not image[..., 1:].any()
    assert np.ptp(examples.points[:, 0, 0], axis=0).min() > 5


def test_color_jitter_changes_only_the_image_and_padding_stays_empty():
    pixels = np.random.default_rng(0).integers(60, 160, size=(21, 30, 3), dtype=np.uint8)
    samples = [
        Sample(ImageSource.from_any(pixels), points=np.array([[29.0, 20.0]])),
        create_square_sample((40, 40), 2, 2),
    ]
    plain, jittered = (
        sample_examples(samples, 0, CropSampler((32, 32))),
        sample_examples(samples, 0, CropSampler((32, 32), brightness=0.3, contrast=0.3, color=0.5)),
    )
    np.testing.assert_allclose(plain.image[0], np.pad(pixels / 255, ((0, 11), (0, 2), (0, 0))), atol=1e-6)
    np.testing.assert_array_equal(jittered.density, plain.density)
    assert plain.density[0].sum() == pytest.approx(1)
    assert np.ptp(jittered.image.mean((1, 2, 3))) > 0.05
    assert 0 < (np.ptp(jittered.image, axis=3).max((1, 2)) < 1e-6).mean() < 0.5  # Some crops are gray.
    assert not jittered.image[:, 21:].any()


@pytest.mark.parametrize(("spacing", "resolution"), [(64, 0.5), (16, 1)])
def test_resolution_follows_the_spacing_of_points_and_of_maps(spacing, resolution):
    points = np.mgrid[6:500:spacing, 6:500:spacing].reshape(2, -1).T.astype(float)
    point_sample = Sample(ImageSource.from_any(np.zeros((512, 512))), points=points)
    for sample in (
        point_sample,
        Sample(point_sample.image, density=render_sample_density(point_sample, (512, 512), 3)),
    ):
        assert geometry.resolve_geometry(TrainConfig(), [sample], 16).resolution == resolution


def test_pasting_copies_the_pixels_density_and_points():
    empty = Sample(ImageSource.from_any(np.zeros((64, 64))), points=np.empty((0, 2)))
    examples = sample_examples(
        [empty, create_square_sample((64, 64), 20, 40)], 0, PasteSampler(CropSampler((64, 64), flip=True), 0.5)
    )
    counts = examples.density.sum((1, 2, 3)).round(3)
    assert set(counts) == {0, 1}
    np.testing.assert_allclose(examples.image.sum((1, 2, 3)), 16 * counts, atol=0.01)
    np.testing.assert_array_equal((examples.points[..., 0] >= 0).sum((1, 2)), counts)


def test_a_fixed_view_is_detected():
    background, scenes = SYNTHETIC_DATASET.train[0].image.read_pixels(), SYNTHETIC_DATASET.train[1:]
    frames = [np.concatenate([background[:40], sample.image.read_pixels()[40:]]) for sample in scenes]
    assert is_fixed_view([Sample(ImageSource.from_any(frame)) for frame in frames])
    assert not is_fixed_view(scenes)


def build_fixed_view(width, height, point_offset=0):
    """Returns 8 images of one textured background under varying exposure, each with 3 elliptical objects."""
    rng, samples, radii = np.random.default_rng(0), [], np.array([width, height]) / 2
    background = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize((1280, 960))
    for index in range(8):
        image, centers = background.copy(), rng.uniform((150, 150), (1130, 810), (3, 2))
        for center in centers:
            ImageDraw.Draw(image).ellipse([*(center - radii), *(center + radii)], "peru")
        pixels = (np.asarray(image) * np.float32(rng.uniform(0.7, 1))).astype(np.uint8)
        samples.append(Sample(ImageSource(f"image {index}", pixels), centers - (0, point_offset)))
    return samples


@pytest.mark.parametrize(
    ("width", "height", "point_offset", "expected"),
    [(30, 30, 0, 1), (80, 80, 0, 1), (60, 240, 100, 1), (160, 160, 0, 0), (260, 50, 0, 0)],
    ids=["small", "medium", "labeled at one end", "large", "elongated"],
)
def test_objects_are_pasted_only_if_the_pasted_area_spans_them(width, height, point_offset, expected):
    samples = build_fixed_view(width, height, point_offset)
    resolved = geometry.resolve_geometry(TrainConfig(), samples, 16)
    assert is_fixed_view(samples)
    assert resolve_paste_fraction("auto", samples, resolved) == expected


def test_a_run_stored_with_pasting_resumes_with_it(tmp_path):
    datasets = [Dataset("large", build_fixed_view(160, 160))]

    def build_task(resume=False, **settings):
        options = RunOptions.from_arguments("large", tmp_path, SMALL_CONFIG | settings, {"resume": resume})
        return build_supervised_task(options, datasets)

    stored = build_task(paste=1.0).manifest
    stored.write(tmp_path)
    assert build_task(resume=True).manifest == stored
    assert build_task().config.paste == build_task(resume=True, steps=5).config.paste == 0
