"""Compares a GPU's results with the CPU's. Run these with JAX_PLATFORMS=cuda,cpu."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcount
from jaxcount.inference.forward import run_forward_pass
from jaxcount.models.backbones import BACKBONES
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runtime.platform import use_lowerings
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET, assert_same_weights, build_random_counter

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")

IMAGE = np.tile(SYNTHETIC_DATASET.test[0].image.read_pixels(), (4, 4, 1))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_float32_gives_the_cpus_map(backbone):
    counter = build_random_counter(backbone, "pyramid")
    inputs = counter.weights, IMAGE, np.array([(0, 192), (0, 256)])
    apply_model = jax.jit(run_forward_pass, static_argnums=(0, 1))
    (expected, _), (actual, _) = (
        apply_model(counter.manifest.model, "float32", *jax.device_put(inputs, jax.devices(platform)[0]))
        for platform in ("cpu", "gpu")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3 * float(expected.max()))


@pytest.mark.parametrize(("backbone", "decoder"), [("contest", "dilated"), ("mobilenetv4", "pyramid")])
def test_two_seeds_get_the_cpus_gradients(backbone, decoder):
    counter = build_random_counter(backbone, decoder)
    weights = {name: np.concatenate([values, 0.9 * values]) for name, values in counter.weights.items()}

    def compute_count(weights):
        return (
            get_functional_model(counter.manifest.model)
            .build_network(weights)(jnp.asarray(IMAGE[None]) / 255)
            .density.sum()
        )

    with use_lowerings("float32"):
        expected, actual = (
            jax.device_get(
                jax.jit(jax.vmap(jax.grad(compute_count)))(jax.device_put(weights, jax.devices(platform)[0]))
            )
            for platform in ("cpu", "gpu")
        )
    for name, gradient in expected.items():
        assert np.linalg.norm(actual[name] - gradient) <= 1e-2 * np.linalg.norm(gradient), name


def test_fast_counts_are_within_half_a_percent(run):
    exact, fast = (jaxcount.load(run, precision).count(IMAGE) for precision in ("float32", "fast"))
    assert fast != exact
    assert fast == pytest.approx(exact, rel=5e-3)


def test_a_run_repeats_exactly(contest, run, tmp_path):
    assert_same_weights(jaxcount.fit(contest, tmp_path, **SMALL_CONFIG).weights, jaxcount.load(run).weights)
