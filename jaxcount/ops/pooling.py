"""Pooling. The tuned lowerings avoid the select-and-scatter gradient, which XLA runs slowly."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcount.runtime import platform


class PoolResult(NamedTuple):
    """The output of `max_pool`, with the position of each maximum."""

    values: Array
    argmax: Array
    """The int8 row-major index, 0 to 3, within each 2x2 window."""

    @classmethod
    def from_input(cls, x: Array) -> "PoolResult":
        *batch_shape, h, w, channels = x.shape
        windows = x[..., : h - h % 2, : w - w % 2, :].reshape(*batch_shape, h // 2, 2, w // 2, 2, channels)
        a, b, c, _ = corners = [windows[..., i, :, j, :] for i in range(2) for j in range(2)]
        y = reduce(jnp.maximum, corners)
        return cls(y, jnp.where(a == y, 0, jnp.where(b == y, 1, jnp.where(c == y, 2, 3))).astype(jnp.int8))

    def unpool(self, height: int, width: int) -> Array:
        """Returns an (n, height, width, c) array with `values` at the `argmax` positions and zeros elsewhere."""
        n, h, w, c = self.values.shape
        corner = jnp.arange(4, dtype=jnp.int8).reshape(1, 1, 2, 1, 2, 1)
        x = jnp.where(self.argmax[:, :, None, :, None] == corner, self.values[:, :, None, :, None], 0)
        return jnp.pad(x.reshape(n, 2 * h, 2 * w, c), ((0, 0), (0, height % 2), (0, width % 2), (0, 0)))


def max_pool(x: Float[Array, "n h w c"]) -> Float[Array, "n rows columns c"]:
    """Applies a 2x2 max-pool. As in PyTorch, it drops an odd last row or column, and ties go to the first maximum."""
    if platform.uses_tuned_lowering(x):
        return _tuned_max_pool(x)
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def overlapping_max_pool(x: Float[Array, "n h w c"]) -> Float[Array, "n rows columns c"]:
    """Applies ResNet's padded 3x3, stride-2 max-pool. `x` must be non-negative."""
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    if platform.has_symbolic_shape(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    # Without the barrier, every slice repeats the bounds check for each pixel.
    x = lax.optimization_barrier(jnp.pad(x, padding))
    for axis in (1, 2):
        x = reduce(jnp.maximum, [lax.slice_in_dim(x, i, i + x.shape[axis] - 2, 2, axis) for i in range(3)])
    return x


def sum_pool(x: Float[Array, "n h w c"], size: int) -> Float[Array, "n rows columns c"]:
    """Sums `size` x `size` blocks. It keeps partial blocks at the bottom and right, which conserves the total."""
    n, h, w, c = x.shape
    x = jnp.pad(x, ((0, 0), (0, -h % size), (0, -w % size), (0, 0)))
    return x.reshape(n, -(-h // size), size, -(-w // size), size, c).sum((2, 4))


@jax.custom_vjp
def _tuned_max_pool(x: Array) -> Array:
    return PoolResult.from_input(x).values


def _tuned_max_pool_fwd(x: Array) -> tuple[Array, tuple]:
    y, argmax = PoolResult.from_input(x)
    # An empty slice passes the input's shape to the backward pass at no cost.
    return y, (lax.optimization_barrier(argmax), x[:0])


def _tuned_max_pool_bwd(residuals: tuple, dy: Array) -> tuple[Array]:
    argmax, empty_input = residuals
    return (PoolResult(dy, argmax).unpool(*empty_input.shape[1:3]),)


_tuned_max_pool.defvjp(_tuned_max_pool_fwd, _tuned_max_pool_bwd)
