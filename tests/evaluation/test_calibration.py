import numpy as np
import pytest

from jaxcount.evaluation.calibration import calibrate_classes
from jaxcount.inference import blocks


def calibrate_totals(predicted, true, fit_factor):
    return calibrate_classes(predicted.reshape(-1, 1, 1, 1), true[:, None], true, fit_factor, fit_threshold=False)[0]


@pytest.mark.parametrize("image_count", [9, 15, 50])
def test_intervals_have_90_percent_coverage(image_count):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        true = rng.integers(5, 300, image_count + 20).astype(float)
        predicted = 0.8 * rng.poisson(true)
        calibration = calibrate_totals(predicted[:image_count], true[:image_count], fit_factor=True)
        counts = calibration.factor * predicted[image_count:]
        low, high = np.array(list(map(calibration.compute_interval, counts))).T
        covered.append((low <= true[image_count:]) & (true[image_count:] <= high))
    assert 0.875 < np.mean(covered) < 0.925
    assert calibration.factor == pytest.approx(1.25, rel=0.1)


def test_too_few_images_give_no_interval_and_a_reason():
    calibration = calibrate_totals(np.ones(8), np.full(8, 2.0), fit_factor=True)
    assert calibration.compute_interval(5) == (None, None)
    assert "needs 9" in calibration.why_no_interval


@pytest.mark.parametrize(
    ("image_count", "bias", "expected"), [(5, 1.1, 1), (9, 1.1, 1 / 1.1), (5, 1.6, 1 / 1.6), (5, 0.5, 2), (1, 2, 0.5)]
)
def test_under_nine_images_only_a_large_bias_is_corrected(image_count, bias, expected):
    true = 100.0 + 10 * np.arange(image_count)
    assert calibrate_totals(bias * true, true, fit_factor=True).factor == pytest.approx(expected, rel=0.02)


def test_noise_alone_fits_no_factor():
    assert calibrate_totals(np.full(10, 20.0), 20.1 + np.tile([3, -3], 5), fit_factor=True).factor == 1


def test_block_is_kept_whole_or_dropped_by_the_threshold_of_its_class():
    maps = np.zeros((2, 8, 20), np.float32)
    maps[:, :, :8], maps[:, :, 8:16], maps[:, 0, 19] = 0.1 / 64, 0.3 / 64, 0.25  # The last block is partial.
    (thresholded,) = blocks.apply_block_thresholds(maps[None], 8, [0.2, 0])
    assert not thresholded[0, :, :8].any()
    np.testing.assert_array_equal(thresholded[0, :, 8:], maps[0, :, 8:])
    np.testing.assert_array_equal(thresholded[1], maps[1])


def test_each_class_gets_its_own_threshold():
    """Class 0 has low-density false positives everywhere. Class 1 has a low density that is all true positives."""
    rng = np.random.default_rng(0)
    true = rng.integers(1, 9, (30, 2))
    maps = [np.stack([rng.uniform(0, rng.uniform(0, 0.1), (20, 20)), np.full((20, 20), n / 400)]) for n in true[:, 1]]
    for block_counts, count in zip(maps, true[:, 0], strict=True):
        block_counts[0, 0, :count] = 1
    total, (noisy, diffuse) = calibrate_classes(maps, true, true.sum(1), fit_factor=True, fit_threshold=True)
    assert (noisy.threshold, noisy.factor, diffuse.threshold) == (0.1, pytest.approx(1), 0)
    assert total.radius < 1e-6
