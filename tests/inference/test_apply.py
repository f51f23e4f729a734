"""The pure function of `Counter.get_apply_fn`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcount import JaxcountError
from jaxcount.data import ImageSource
from jaxcount.inference import apply
from jaxcount.inference.counter import Counter
from jaxcount.runs.manifest import Calibration, PreprocessingConfig
from tests.fixtures import SYNTHETIC_DATASET, build_random_counter

IMAGE = np.asarray(SYNTHETIC_DATASET.test[0].image.source)
BATCH = np.stack([IMAGE, IMAGE[::-1]]).astype(np.float32) / 255


@pytest.fixture(scope="module")
def counter():
    """Two members and two classes, with flip averaging, count factors and the blank rule."""
    counter = build_random_counter(
        "tiny",
        "baseline",
        channels=2,
        classes=("hen", "duck"),
        view=PreprocessingConfig(photo_size=(48, 64), flip=True),
        class_calibrations=(Calibration(factor=1.5), Calibration(factor=0.5)),
        blank_contrast=12,
    )
    weights = {name: np.concatenate([array, 1.1 * array]) for name, array in counter.weights.items()}
    return Counter(counter.manifest, weights)


def test_maps_match_the_counter_with_tiles_thresholds_and_blank_images(counter, monkeypatch):
    image = np.tile(IMAGE, (2, 4, 1))[:-3, :-5]
    image[:, 130:] //= 4
    thresholds = np.median(next(counter.predict_raw([image])).block_counts.mean(0), (1, 2)).tolist()
    calibrations = tuple(Calibration(threshold=threshold, factor=1.5) for threshold in thresholds)
    counter = Counter(counter.manifest.model_copy(update={"class_calibrations": calibrations}), counter.weights)
    spec = apply.get_model_spec(counter.manifest.model)
    counter._engine.extents = extents = spec.extents._replace(largest_side=80, tile_side=80)
    monkeypatch.setattr(apply, "get_model_spec", lambda _: spec._replace(extents=extents))

    apply_fn, params = counter.get_apply_fn(per_member=True, per_class=True)
    blank = 120 + np.random.default_rng(0).integers(5, size=image.shape)
    maps = np.asarray(jax.jit(apply_fn)(params, np.stack([image, blank, 255.0 * image]) / 255))
    expected = counter.predict(image)
    assert 0 < (expected.maps == 0).mean() < 1
    np.testing.assert_allclose(maps[:, 0].mean(0), expected.maps, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(maps[:, 0].sum((1, 2, 3)), expected.members, rtol=1e-5)
    assert not maps[:, 1].any()
    assert np.isnan(maps[:, 2]).all()


def test_a_resized_image_has_the_count_and_map_of_the_counter(counter):
    image = ImageSource.from_any(IMAGE).read_pixels((110, 147))
    apply_fn, params = counter.get_apply_fn()
    with pytest.raises(JaxcountError, match=r"scale=0\.4364 if it shows the same view, or scale=1 if"):
        jax.jit(apply_fn).trace(params, image)
    density, expected = apply_fn(params, image, scale=48 / 110), counter.density(image, scale=48 / 110)
    assert float(density.sum()) == pytest.approx(expected.sum(), rel=0.005)
    np.testing.assert_allclose(density, expected, atol=0.02 * expected.max())


@pytest.mark.parametrize("size", [(5, 7), (19, 21), (40, 50), (101, 77)])
def test_resizing_matches_the_decoder_and_is_differentiable(size):
    image = np.random.default_rng(0).integers(256, size=(45, 61, 3), dtype=np.uint8)
    batch = image[None].astype(np.float32) / 255
    resize = partial(apply._resize_images, size=size)
    resized, tangent = jax.device_get(jax.jit(partial(jax.jvp, resize))((batch,), (np.ones_like(batch),)))
    errors = np.abs(255 * resized[0] - ImageSource.from_any(image).read_pixels(size))
    assert errors.max() < 1.01
    assert errors.mean() < 0.02
    np.testing.assert_allclose(tangent, 1, rtol=1e-5)


def test_vmap_and_derivatives_of_every_mode_agree(counter):
    apply_fn, params = counter.get_apply_fn()

    def compute_count(gain, images):
        # No ReLU follows this layer, so finite differences in `gain` are accurate.
        return apply_fn(params | {"decoder.out.kernel": gain * params["decoder.out.kernel"]}, images).sum()

    @jax.jit
    def compute_derivatives(images):
        counts = jax.vmap(compute_count, (0, None))(jnp.array([0.9, 1, 1.1]), images)
        (first, image_gradient), (second, _) = jax.jvp(
            lambda gain: jax.grad(compute_count, (0, 1))(gain, images), (1.0,), (1.0,)
        )
        _, directional = jax.jvp(partial(compute_count, 1.0), (images,), (images,))
        return counts, first, second, directional, jnp.vdot(image_gradient, images)

    (below, count, above), first, second, forward, reverse = jax.device_get(compute_derivatives(BATCH[:1]))
    assert count == pytest.approx(counter.count(IMAGE), rel=1e-5)
    assert first == pytest.approx((above - below) / 0.2, rel=0.01)
    assert second == pytest.approx((above - 2 * count + below) / 0.01, rel=0.02)
    assert 0 != forward == pytest.approx(reverse, rel=1e-3)


def test_leading_axes_are_optional(counter):
    apply_fn, params = counter.get_apply_fn()
    assert jax.eval_shape(apply_fn, params, BATCH).shape == (2, 12, 16)
    assert jax.eval_shape(jax.vmap(apply_fn, (0, None)), params, BATCH[0]).shape == (2, 12, 16)


def test_invalid_arguments_are_named(counter):
    apply_fn, params = counter.get_apply_fn()
    for function, expected in [
        (lambda: jax.jit(counter.density)(BATCH[0]), "get_apply_fn"),
        (lambda: jax.jit(counter.densities)(BATCH), "get_apply_fn"),
        (lambda: jax.jit(apply_fn)(params, BATCH, scale=1.0), "static_argnames"),
        (lambda: apply_fn(params, BATCH, scale="1"), "scale must be a positive number"),
        (lambda: apply_fn(params, BATCH.transpose(0, 3, 1, 2)), r"not \(2, 3, 48, 64\)"),
        (lambda: apply_fn(params, BATCH.astype(np.int32)), "not int32"),
        (lambda: apply_fn(BATCH, params), "images must be an array"),
        (lambda: apply_fn({}, BATCH), "params has no array named"),
        (lambda: apply_fn(params | {"decoder.out.bias": np.zeros(7)}, BATCH), r"\(2, 2\), not \(7,\)"),
    ]:
        with pytest.raises(JaxcountError, match=expected):
            function()
