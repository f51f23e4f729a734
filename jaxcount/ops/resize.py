"""Resizing operations that conserve the sum of a density map."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcount.ops.pooling import sum_pool

type Dimension = Any
"""An integer or, during export, a symbolic dimension."""


def upsample(x: Float[Array, "n h w c"], factor: int) -> Float[Array, "n rows columns c"]:
    """Upsamples bilinearly. Each input pixel, including border pixels, adds `factor**2` times its value to the sum."""
    for axis in (2, 1):
        length = x.shape[axis]
        slice_axis = partial(lax.slice_in_dim, x, axis=axis)
        padded = jnp.concatenate([slice_axis(0, 1), x, slice_axis(length - 1, length)], axis)
        before, after = (lax.slice_in_dim(padded, start, start + length, axis=axis) for start in (0, 2))
        offsets = ((phase + 0.5) / factor - 0.5 for phase in range(factor))
        phases = [x + abs(offset) * ((before if offset < 0 else after) - x) for offset in offsets]
        x = jnp.stack(phases, axis + 1).reshape(*x.shape[:axis], factor * length, *x.shape[axis + 1 :])
    return x


def change_stride(density: Float[Array, "n h w c"], rows: Dimension) -> Float[Array, "n rows columns c"]:
    """Resamples `density` to a height of `rows`, an integer multiple or divisor of its height, conserving its sum."""
    if rows == density.shape[1]:
        return density
    if rows < density.shape[1]:
        return sum_pool(density, density.shape[1] // rows)
    factor = rows // density.shape[1]
    return upsample(density, factor) / factor**2


def crop_or_pad(x: Float[Array, "n h w c"], height: Dimension, width: Dimension) -> Float[Array, "n rows columns c"]:
    """Crops or zero-pads `x` at the bottom and right to (`height`, `width`)."""
    padding = (0, 0, 0), (0, height - x.shape[1], 0), (0, width - x.shape[2], 0), (0, 0, 0)
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def compute_overlap_matrix[AnyArray: (np.ndarray, Array)](new_edges: AnyArray, old_edges: AnyArray) -> AnyArray:
    """Returns a (new cells, old cells) matrix of the fraction of each old cell that overlaps each new cell."""
    cumulative = ((new_edges[:, None] - old_edges[None, :-1]) / (old_edges[1:] - old_edges[:-1])[None]).clip(0, 1)
    return cumulative[1:] - cumulative[:-1]


def compute_cell_edges(length: int, stride: int) -> np.ndarray:
    """Returns the cell boundaries along `length` pixels, normalized to 0..1. The last cell may be partial."""
    return np.append(np.arange(0, length, stride), length) / length


def resize_density(density: np.ndarray, old_grid: list[np.ndarray], new_grid: list[np.ndarray]) -> np.ndarray:
    """Resamples a 2-D map by area, conserving its sum.

    Args:
        old_grid: The row edges and column edges of `density`, as `compute_cell_edges` returns them.
        new_grid: Those of the float32 result.
    """
    for old_edges, new_edges in zip(old_grid, new_grid, strict=True):
        if not np.array_equal(old_edges, new_edges):
            # Differences of the prefix sum equal the product with the overlap matrix, in linear time.
            prefix_sum = density.cumsum(0, np.float64) - density
            position = np.interp(new_edges, old_edges, np.arange(len(old_edges)))
            cell = np.minimum(position.astype(int), len(density) - 1)
            cumulative = prefix_sum[cell] + (position - cell)[:, None] * density[cell]
            density = np.diff(cumulative, axis=0).clip(min=0)
        density = density.T
    return np.ascontiguousarray(density, np.float32)
