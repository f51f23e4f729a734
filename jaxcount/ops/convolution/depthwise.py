"""Depthwise convolution on a CPU, as shifted multiply-adds."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxcount.ops.convolution.options import ConvOptions


def compute_output(options: ConvOptions, x: Array, kernel: Array, bias: Array) -> Any:
    return options.apply_epilogue(_convolve(options, x, kernel), bias)


def compute_gradients(options: ConvOptions, x: Array, kernel: Array, y: Any, dy: Array) -> tuple[Array, Array, Array]:
    dy = options.backpropagate_epilogue(dy, y, x)
    padding = [(0, (side - 1) % options.stride, options.stride - 1) for side in x.shape[1:3]]
    dilated_dy = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    dx = lax.optimization_barrier(_convolve(options._replace(stride=1), dilated_dy, kernel[::-1, ::-1]))
    return dx, _compute_kernel_gradient(options, x, dy, len(kernel)), dy.sum((0, 1, 2))


def _convolve(options: ConvOptions, x: Array, kernel: Array) -> Array:
    weights = kernel.reshape(-1, 1, 1, 1, kernel.shape[-1])
    taps = options.slice_taps(options.pad_input(x, len(kernel)), len(kernel))
    terms = [tap * weight for tap, weight in zip(taps, weights, strict=True)]
    return sum(terms[1:], terms[0])


def _compute_kernel_gradient(options: ConvOptions, x: Array, dy: Array, kernel_size: int) -> Array:
    """Accumulates over output rows. One reduction per kernel entry would copy the input `kernel_size`**2 times."""
    padded = options.pad_input(x, kernel_size)
    span = 2 * options.get_padding(kernel_size) + 1

    def slice_rows(row: Array | int) -> tuple[Array, Array]:
        window = lax.dynamic_slice_in_dim(padded, row * options.stride, span, axis=1)[:, :: options.dilation]
        return window, lax.dynamic_slice_in_dim(dy, row, 1, axis=1)

    # Each iteration prefetches the next one's rows, because XLA does not vectorize a loop with a dynamic slice.
    def accumulate_row(row: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, window, dy_row = carry
        # Python's `sum` over the batch axis stays in the fused loop, unlike `jnp.sum`.
        products = [sum(tap * dy_row) for tap in options.slice_axis_taps(window, kernel_size, axis=2)]
        return total + jnp.stack(products, 1), *slice_rows(row + 1)

    zeros = jnp.zeros((kernel_size, kernel_size, *dy.shape[2:]), dy.dtype)
    return lax.fori_loop(0, dy.shape[1], accumulate_row, (zeros, *slice_rows(0)))[0].sum(2, keepdims=True)
