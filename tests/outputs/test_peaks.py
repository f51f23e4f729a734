import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from jaxcount import JaxcountError
from jaxcount.data import ImageSource, Sample
from jaxcount.input_pipeline.targets import render_sample_density
from jaxcount.outputs import find_peaks


@pytest.mark.parametrize("width", [2, 4, 6])
def test_peaks_find_the_points_even_where_two_share_a_maximum(width):
    points = np.array([[30, 40], [150.5, 21], [90, 80], [90 + 1.8 * width, 80], [170, 100]])
    peaks = find_peaks(render_sample_density(Sample(ImageSource("a", None, (128, 200)), points), (128, 200), width))
    assert len(peaks) == len(points)
    nearest = np.linalg.norm(peaks[:, None] - points, axis=2).min(0)
    np.testing.assert_array_less(nearest, [1, 1, 3, 3, 1])  # In pixels, where a cell is 4.


@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(0, 3, width=32)))
def test_there_is_a_peak_for_each_object_inside_the_map(density):
    peaks = find_peaks(density)
    assert peaks.shape == (round(density.sum(dtype=float)), 2)
    assert ((peaks > 0) & (peaks < 4 * np.array(density.shape[::-1]))).all()


def test_too_many_peaks_are_refused():
    with pytest.raises(JaxcountError, match="past the limit of 500,000"):
        find_peaks(np.full((2, 2), 1e6))
