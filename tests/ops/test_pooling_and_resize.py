import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jaxcount import ops
from jaxcount.runtime import platform

sides = st.integers(1, 70)


@pytest.mark.parametrize("tuned", [True, False])
def test_max_pool_matches_pytorch_on_ties_and_odd_sizes(tuned):
    x = np.random.default_rng(0).integers(3, size=(2, 7, 9, 3)).astype(np.float32)
    reference = torch.tensor(x, requires_grad=True)
    pooled = torch.nn.functional.max_pool2d(reference.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    pooled.square().sum().backward()
    with platform.use_lowerings(tuned=tuned):
        np.testing.assert_array_equal(jax.jit(ops.max_pool)(x), pooled.detach())
        np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: (ops.max_pool(x) ** 2).sum()))(x), reference.grad)


@given(st.tuples(sides, sides), st.tuples(sides, sides), st.sampled_from([1, 4, 8]))
def test_resize_conserves_the_count(old_size, new_size, stride):
    old_edges, new_edges = (
        [ops.compute_cell_edges(n, stride) for n in old_size],
        [ops.compute_cell_edges(n, 4) for n in new_size],
    )
    density = np.random.default_rng(0).random([len(edges) - 1 for edges in old_edges], np.float32)
    resized = ops.resize_density(density, old_edges, new_edges)
    rows, columns = map(ops.compute_overlap_matrix, new_edges, old_edges)
    np.testing.assert_allclose(resized, rows @ density @ columns.T, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(resized.sum(), density.sum(), rtol=1e-5)
    assert resized.shape == (-(-new_size[0] // 4), -(-new_size[1] // 4))


def test_stride_changes_conserve_the_count_at_borders():
    density = np.zeros((1, 4, 6, 1), np.float32)
    density[0, 0, 0], density[0, 3, 5] = 1, 2
    for resampled in jax.jit(lambda x: (ops.change_stride(x, 16), ops.change_stride(x, 2), ops.sum_pool(x, 4)))(
        density
    ):
        np.testing.assert_allclose(resampled.sum(), 3, rtol=1e-6)


def test_upsampling_is_bilinear():
    x = np.random.default_rng(0).standard_normal((2, 1, 5, 3), np.float32)
    for factor in (2, 4):
        expected = jax.image.resize(x, (2, factor, 5 * factor, 3), "bilinear")
        np.testing.assert_allclose(jax.jit(ops.upsample, static_argnums=1)(x, factor), expected, atol=1e-6)
