"""3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

The batch is stacked vertically and processed in strips that fit in the CPU cache. Padding, dilation, bias, ReLU and
pooling are fused into each strip, so each array is read from or written to main memory once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from numpy.polynomial.polynomial import polyfromroots, polyvander

from jaxcount.ops.convolution.options import ConvOptions
from jaxcount.ops.pooling import PoolResult

POINTS = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])
"""The interpolation points, besides infinity. They halve the rounding error of the usual 0, ±1 and ±2."""

# Toom-Cook matrices, named as in Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
_OTHER_POINTS = [np.delete(POINTS, i) for i in range(5)]
BT = np.vstack([*(np.append(polyfromroots(others), 0) for others in _OTHER_POINTS), polyfromroots(POINTS)])
G = np.vstack([polyvander(POINTS, 2) / np.prod(POINTS[:, None] - _OTHER_POINTS, 1, keepdims=True), [0, 0, 1]])
AT = np.vstack([polyvander(POINTS, 3), [0, 0, 0, 1]]).T
KERNEL_TRANSFORM = np.einsum("ai,bj->baij", G, G).reshape(36, 9).astype(np.float32)

TILES_PER_STRIP = 128


def compute_output(options: ConvOptions, x: Array, kernel: Array, bias: Array) -> Any:
    strips = _StripLayout(x.shape, options.dilation)
    weights = options.cast_operand(_transform_kernel(kernel))

    def convolve_window(_: None, window: _Window) -> tuple[None, Any]:
        products = options.matmul(strips.transform_input(window.gather(x)), weights)
        return None, options.apply_epilogue(strips.transform_output(products), bias)

    return strips.scan(convolve_window, None, output_stride=1 + options.pool)[1]


def compute_gradients(options: ConvOptions, x: Array, kernel: Array, y: Any, dy: Array) -> tuple[Array, Array, Array]:
    """`dx` is the convolution of `dy` with the flipped kernel. The other two gradients reuse the tiles of `dy`."""
    strips = _StripLayout(x.shape, options.dilation)
    weights = options.cast_operand(_transform_kernel(kernel[::-1, ::-1].swapaxes(2, 3)))
    if options.pool:
        dy = options.backpropagate_relu(dy, y.values)

    def accumulate_gradients(sums: tuple[Array, Array], window: _Window) -> tuple[tuple[Array, Array], Array]:
        if options.pool:
            strip = window.gather_unpooled(PoolResult(dy, y.argmax))
        else:
            strip = options.backpropagate_relu(window.gather(dy), window.gather(y))
        strip = lax.optimization_barrier(strip)
        tiles = strips.transform_input(strip)
        x_tiles = strips.transpose_output_transform(jax.tree.map(strips.remove_halo, window).gather(x))
        d_weights = options.matmul(x_tiles, tiles)
        d_bias = jnp.sum(sum(strips.remove_halo(strip)), (0, 1))  # Summing the four rows first avoids a copy.
        return (sums[0] + d_weights, sums[1] + d_bias), strips.transform_output(options.matmul(tiles, weights))

    zeros = jnp.zeros((36, *kernel.shape[2:]), x.dtype), jnp.zeros(kernel.shape[3], x.dtype)
    (d_weights, d_bias), dx = strips.scan(accumulate_gradients, zeros)
    d_flipped = (KERNEL_TRANSFORM.T @ d_weights.reshape(36, -1)).reshape(kernel.shape)
    return dx, d_flipped[::-1, ::-1], d_bias


class _Window(NamedTuple):
    """The batch coordinates of each input pixel of a strip."""

    image: Array
    row: Array
    column: Array

    def gather(self, x: Array) -> Array:
        """Returns the pixels of `x` at these coordinates, with zeros out of bounds."""
        _, height, width, channels = x.shape
        in_bounds = (self.row >= 0) & (self.row < height) & (self.column >= 0) & (self.column < width)
        index = (self.image * height + self.row) * width + self.column
        in_bounds, index = lax.optimization_barrier((in_bounds, jnp.where(in_bounds, index, 0)))
        values = x.reshape(-1, channels).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(in_bounds[..., None], values, 0)

    def gather_unpooled(self, pooled: PoolResult) -> Array:
        """Gathers from `pooled.unpool(...)` without materializing it."""
        values, argmax = map(_Window(self.image, self.row >> 1, self.column >> 1).gather, pooled)
        corner = lax.optimization_barrier((2 * (self.row & 1) + (self.column & 1)).astype(argmax.dtype))
        return jnp.where(argmax == corner[..., None], values, 0)


class _StripLayout:
    """Partitions images into squares with a side of `4 * dilation` pixels, and groups those into strips.

    A dilated convolution is an undilated one on each phase of the pixel grid, so a square contains `dilation**2`
    interleaved tiles. A band is a row of squares. A strip is part of a band or, in a narrow image, several bands.
    """

    def __init__(self, shape: tuple[int, ...], dilation: int) -> None:
        self.batch_size, self.height, self.width, _ = shape
        self.dilation, self.square_size = dilation, 4 * dilation
        self.band_count, self.column_count = -(-self.height // self.square_size), -(-self.width // self.square_size)
        # Exact divisors avoid padding the last strip and copying the output.
        squares_per_strip = TILES_PER_STRIP / dilation**2
        self.strip_columns = _find_nearest_divisor(self.column_count, squares_per_strip)
        self.strip_bands = _find_nearest_divisor(
            self.batch_size * self.band_count, squares_per_strip / self.strip_columns
        )

    def scan(
        self, body: Callable[[Any, _Window], tuple[Any, Any]], carry: Any, output_stride: int = 1
    ) -> tuple[Any, Any]:
        """Scans `body` over the strips, and assembles its outputs into images with a stride of `output_stride`."""
        strips_per_band, side = self.column_count // self.strip_columns, self.square_size // output_stride

        def write_strip(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            band, column = index // strips_per_band * self.strip_bands, index % strips_per_band * self.strip_columns
            state, results = body(carry[0], self._get_window(band, column))
            corner = band * side, column * side, 0
            return state, jax.tree.map(
                lambda output, result: lax.dynamic_update_slice(output, result, corner), carry[1], results
            )

        _, results = jax.eval_shape(body, carry, self._get_window(0, 0))
        size = self.batch_size * self.band_count * side, self.column_count * side
        zeros = jax.tree.map(lambda result: jnp.zeros((*size, result.shape[-1]), result.dtype), results)
        strip_count = self.batch_size * self.band_count // self.strip_bands * strips_per_band
        carry, stacked = lax.fori_loop(0, strip_count, write_strip, (carry, zeros))
        height, width = self.height // output_stride, self.width // output_stride
        return carry, jax.tree.map(lambda y: y.reshape(self.batch_size, -1, *y.shape[1:])[:, :height, :width], stacked)

    def remove_halo(self, strip: Array) -> Array:
        """Removes the halo that `strip` shares with adjacent strips."""
        return strip[1:5, :, self.dilation : self.dilation + self.strip_columns * self.square_size]

    def transform_input(self, strip: Array) -> Array:
        """Transforms the overlapping 6x6 tiles of six rows of pixels to (36, tiles, channels)."""
        # The barriers keep XLA from fusing the passes, which would compute each sum six times.
        rows = lax.optimization_barrier(_apply_sparse_matrix(BT, list(lax.optimization_barrier(strip))))
        rows = rows.reshape(6, strip.shape[1], self.strip_columns + 1, 4, -1)
        taps = [rows[:, :, j // 4 : j // 4 + self.strip_columns, j % 4] for j in range(6)]
        return _apply_sparse_matrix(BT, taps).reshape(36, -1, strip.shape[-1])

    def transpose_output_transform(self, strip: Array) -> Array:
        """Transforms four rows of pixels to (36, channels, tiles): the linear transpose of `transform_output`.

        XLA's fast matmul contracts the left operand's last axis, so the tile axis moves there at 16 values per tile.
        """
        tiles = lax.optimization_barrier(strip).reshape(4, -1, 4, self.dilation, strip.shape[-1])
        tiles = lax.optimization_barrier(tiles.transpose(0, 2, 4, 1, 3).reshape(4, 4, strip.shape[-1], -1))
        rows = lax.optimization_barrier(_apply_sparse_matrix(AT.T, list(tiles)))
        return _apply_sparse_matrix(AT.T, [rows[:, j] for j in range(4)]).reshape(36, *tiles.shape[2:])

    def transform_output(self, products: Array) -> Array:
        """Transforms (36, tiles, channels) to the strip's output pixels, in image layout."""
        tiles = products.reshape(6, 6, self.strip_bands, self.dilation, self.strip_columns, -1)
        rows = lax.optimization_barrier(_apply_sparse_matrix(AT, list(tiles), axis=4))
        pixels = _apply_sparse_matrix(AT, list(rows), axis=1)
        return pixels.reshape(-1, self.strip_columns * self.square_size, products.shape[-1])

    def _get_window(self, first_band: Array | int, first_column: Array | int) -> _Window:
        """Returns coordinates of shape (6, bands * dilation, padded strip width)."""
        padded_width = (self.strip_columns + 1) * self.square_size
        tap, line, column = np.ogrid[-1:5, : self.strip_bands * self.dilation, :padded_width]
        image, band = jnp.divmod(first_band + line // self.dilation, self.band_count)
        row = band * self.square_size + tap * self.dilation + line % self.dilation
        return _Window(*jnp.broadcast_arrays(image, row, first_column * self.square_size + column - self.dilation))


def _find_nearest_divisor(total: int, target: float) -> int:
    return min((n for n in range(1, total + 1) if total % n == 0), key=lambda n: abs(np.log(n / target)))


def _transform_kernel(kernel: Array) -> Array:
    return (KERNEL_TRANSFORM @ kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])


def _apply_sparse_matrix(matrix: np.ndarray, operands: Sequence[Array], axis: int = 0) -> Array:
    """Multiplies by a small sparse matrix with unrolled terms, which XLA vectorizes, unlike a dot of width 6."""
    rows = [[float(c) * operand for c, operand in zip(row, operands, strict=True) if c] for row in matrix]
    return jnp.stack([sum(terms[1:], terms[0]) for terms in rows], axis)
