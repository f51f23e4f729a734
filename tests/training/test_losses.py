import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxcount.config.presets import load_config
from jaxcount.config.training import AdaptationConfig, PretrainingConfig
from jaxcount.input_pipeline.packing import PADDING_COORDINATE
from jaxcount.training import losses
from jaxcount.training.optimizer import compute_rate_fraction

rng = np.random.default_rng(0)
RATE, LOGIT = rng.uniform(0.1, 2, (2, 2, 8, 8, 1)).astype(np.float32)
TARGET = rng.poisson(1, RATE.shape).astype(np.float32)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.l1_loss, np.abs(RATE - TARGET)),
        (losses.squared_error_loss, (RATE - TARGET) ** 2),
        (losses.poisson_loss, stats.poisson.logpmf(TARGET, TARGET) - stats.poisson.logpmf(TARGET, RATE)),
        (losses.count_loss, np.abs((RATE - TARGET).sum((1, 2, 3), keepdims=True))),
    ],
)
def test_loss_matches_its_formula(loss, expected):
    np.testing.assert_allclose(jax.jit(loss)(RATE, TARGET), expected.sum((1, 2, 3)), rtol=1e-5)
    with pytest.raises(ValueError, match="shape"):
        loss(RATE, TARGET[:1])


def test_zero_inflated_poisson_loss_is_the_negative_log_likelihood():
    empty_probability = special.expit(LOGIT)
    likelihood = empty_probability * (TARGET == 0) + (1 - empty_probability) * stats.poisson.pmf(TARGET, RATE)
    expected = (-np.log(likelihood) - special.gammaln(TARGET + 1)).sum((1, 2, 3))
    np.testing.assert_allclose(jax.jit(losses.zero_inflated_poisson_loss)(RATE, LOGIT, TARGET), expected, rtol=1e-5)


def create_impulse(row, column):
    density = np.zeros((1, 32, 32, 1), np.float32)
    density[0, row, column] = 1
    return density


def test_block_count_loss_tolerates_only_small_displacements():
    compute_loss = jax.jit(
        lambda predicted: losses.block_count_loss(predicted, jax.numpy.asarray(create_impulse(0, 0)), 8)
    )
    values = [compute_loss(create_impulse(0, column))[0] for column in (3, 5, 20)]
    assert values[0] == 0 < values[1] < values[2]


def test_bayesian_loss_expects_one_object_at_each_point_and_none_elsewhere():
    points = np.array([[[[20, 44], [PADDING_COORDINATE] * 2]]], np.float32)
    maps = create_impulse(2, 5), 3 * create_impulse(2, 5), create_impulse(30, 30)
    compute_loss = jax.jit(losses.bayesian_loss, static_argnums=2)
    np.testing.assert_allclose([compute_loss(density, points, 8)[0] for density in maps], [0, 2, 2], atol=1e-3)
    np.testing.assert_allclose(compute_loss(maps[1], points[:, :, 1:], 8), 3)


def test_learning_rate_schedules_of_the_presets():
    baseline, csrnet, fast = (
        config.learning_rate * np.asarray(compute_rate_fraction(config, np.arange(1000), 1000))
        for config in map(load_config, ("baseline", "csrnet", "fast"))
    )
    np.testing.assert_allclose(baseline, 1e-4, rtol=1e-6)
    np.testing.assert_allclose(csrnet[[0, 500, 999]], [1e-4, 5.05e-5, 1e-6], rtol=1e-2)
    assert fast[0] < fast.max() / 50
    assert fast.argmax() in (49, 50)


def test_each_training_method_weights_its_own_loss_terms():
    assert PretrainingConfig().loss_weights == {"agreement": 1, "contrast": 1, "size": 0}
    assert AdaptationConfig(locality_weight=3).loss_weights == {"poisson": 1, "blocks": 1, "locality": 3}
