import numpy as np
import pytest
from scipy import stats

from jaxcount.sweeps.summary import compare_errors, compute_confidence_interval, compute_mae_by_ensemble_size

GROUPS = list(map(str, range(30)))


def sample_errors(rng, shift=0.0, seeds=3):
    """Returns (seeds, 30) errors whose mean varies as much with the seeds as with the images."""
    return 10 + shift + rng.normal(0, 0.4, (seeds, 1)) + rng.normal(0, 2, (1, 30)) + rng.normal(0, 1, (seeds, 30))


def test_verdicts_have_the_nominal_false_positive_rate_and_detect_differences():
    rng = np.random.default_rng(0)

    def get_verdict(**options):
        return compare_errors(sample_errors(rng, **options), sample_errors(rng), GROUPS)[1]

    assert 0.92 < np.mean([get_verdict() == "no clear difference" for _ in range(1000)]) < 0.99
    assert get_verdict(shift=-5) == "better"
    assert get_verdict(shift=5) == "worse"
    assert get_verdict(shift=5, seeds=1) == "one seed cannot tell"


def test_one_seed_gives_the_t_interval_and_repeated_frames_do_not_narrow_it():
    values = np.random.default_rng(0).normal(size=(1, 30))
    expected = stats.ttest_1samp(values[0], 0).confidence_interval()
    assert compute_confidence_interval(values, GROUPS)[1:] == pytest.approx(expected)
    assert compute_confidence_interval(np.tile(values, 9), GROUPS * 9)[1:] == pytest.approx(expected)


def test_mae_by_ensemble_size():
    assert compute_mae_by_ensemble_size(np.array([[7.0], [10], [13]]), np.array([10])) == [2, 1, 0]
