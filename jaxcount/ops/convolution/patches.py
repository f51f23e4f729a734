"""Dense convolution on a CPU through matmuls (im2col). XLA's forward pass is fast there, but its gradients are not."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxcount.ops.convolution import direct
from jaxcount.ops.convolution.options import ConvOptions

MIN_SIMD_CHANNELS = 4
"""With fewer channels, as in an RGB image, the channel axis does not fill a SIMD register."""
MIN_BFLOAT16_KERNEL_ELEMENTS = 10_000
"""A kernel with fewer elements stays in float32, because rounding an early layer changes counts by 1%."""


def compute_output(options: ConvOptions, x: Array, kernel: Array, bias: Array) -> Any:
    kernel_size, _, in_channels, out_channels = kernel.shape
    options = _select_precision(options, kernel)
    if options.stride == 1 < kernel_size and kernel_size * out_channels <= in_channels:
        y = _convolve_by_taps(options, x, kernel)
    elif kernel_size == 1 or options.use_bfloat16:  # XLA's CPU convolution does not support bfloat16.
        patches = _extract_patches(options, options.cast_operand(x), kernel_size)
        y = options.matmul(patches, kernel.reshape(-1, out_channels))
    elif options.stride == 2 and in_channels < MIN_SIMD_CHANNELS:
        y = _convolve_pixel_pairs(x, kernel)
    else:
        return direct.compute_output(options, x, kernel, bias)
    return options.apply_epilogue(y, bias)


def compute_gradients(options: ConvOptions, x: Array, kernel: Array, y: Any, dy: Array) -> tuple[Array, Array, Array]:
    options = _select_precision(options, kernel)
    dy = options.backpropagate_epilogue(dy, y, x)
    dx = _compute_input_gradient(options, dy, kernel)[:, : x.shape[1], : x.shape[2]]
    return dx, _compute_kernel_gradient(options, x, dy, len(kernel)), dy.reshape(-1, dy.shape[-1]).sum(0)


def _select_precision(options: ConvOptions, kernel: Array) -> ConvOptions:
    return options._replace(use_bfloat16=options.use_bfloat16 and kernel.size >= MIN_BFLOAT16_KERNEL_ELEMENTS)


def _compute_kernel_gradient(options: ConvOptions, x: Array, dy: Array, kernel_size: int) -> Array:
    in_channels, out_channels = x.shape[-1], dy.shape[-1]
    if options.stride == 1 and out_channels < MIN_SIMD_CHANNELS <= in_channels:
        # Taking the patches of `dy` instead of `x` gives the flipped gradient, and copies far less.
        return _compute_kernel_gradient(options, dy, x, kernel_size)[::-1, ::-1].swapaxes(2, 3)
    flat_dy = dy.reshape(-1, out_channels)
    if in_channels >= MIN_SIMD_CHANNELS:
        patches = _extract_patches(options, x, kernel_size).reshape(len(flat_dy), -1)
        return (patches.T @ flat_dy).reshape(kernel_size, kernel_size, in_channels, out_channels)
    # With both axes in one step, XLA would recompute the augmentation that produced `x` for every kernel entry.
    planes = options.pad_input(jnp.moveaxis(x, -1, 0).reshape(-1, *x.shape[1:3]), kernel_size)
    for axis in (2, 1):
        planes = lax.optimization_barrier(jnp.concatenate(options.slice_axis_taps(planes, kernel_size, axis)))
    return (planes.reshape(-1, len(flat_dy)) @ flat_dy).reshape(kernel_size, kernel_size, in_channels, out_channels)


def _convolve_by_taps(options: ConvOptions, x: Array, kernel: Array) -> Array:
    """For few output channels: one matmul applies every kernel entry, and the shifted results are summed."""
    kernel_size, _, in_channels, out_channels = kernel.shape
    terms = options.matmul(x, jnp.moveaxis(kernel, 2, 0).reshape(in_channels, -1))
    taps = options.slice_taps(options.pad_input(terms, kernel_size), kernel_size)
    first, *rest = (tap[..., i * out_channels :][..., :out_channels] for i, tap in enumerate(taps))
    return sum(rest, first)


def _convolve_pixel_pairs(x: Array, kernel: Array) -> Array:
    """For stride 2: treats each pair of horizontally adjacent pixels as one pixel with twice the channels."""
    (n, h, w, c), radius = x.shape, len(kernel) // 2
    pairs = jnp.pad(x, ((0, 0), (0, 0), (0, w % 2), (0, 0))).reshape(n, h, -1, 2 * c)
    kernel = jnp.pad(kernel, ((0, 0), (radius % 2, 1 - radius % 2), (0, 0), (0, 0)))
    kernel = kernel.reshape(len(kernel), radius + 1, 2 * c, -1)
    padding = (radius, radius), ((radius + 1) // 2, radius // 2)
    return lax.conv_general_dilated(pairs, kernel, (2, 1), padding, dimension_numbers=direct.DIMENSION_NUMBERS)


def _extract_patches(options: ConvOptions, x: Array, kernel_size: int) -> Array:
    if kernel_size == 1:
        return x[:, :: options.stride, :: options.stride]
    # XLA gathers whole pixels several times as fast as it concatenates shifted views.
    padded = options.pad_input(x, kernel_size)
    pixel_indices = jnp.arange(padded.size // x.shape[-1]).reshape(padded.shape[:3])
    indices = jnp.stack(options.slice_taps(pixel_indices, kernel_size), -1)
    gather = padded.reshape(-1, x.shape[-1]).at[lax.optimization_barrier(indices.ravel())]
    patches = lax.optimization_barrier(gather.get(mode="promise_in_bounds", wrap_negative_indices=False))
    return patches.reshape(*indices.shape[:3], -1)


def _compute_input_gradient(options: ConvOptions, dy: Array, kernel: Array) -> Array:
    """Computes every phase of the input grid as channels of one stride-1 convolution, then interleaves them."""
    kernel_size, _, in_channels, out_channels = kernel.shape
    stride, radius = options.stride, kernel_size // 2
    if kernel_size == stride == 1:
        return options.matmul(dy, kernel[0, 0].T)

    before, after = radius // stride, (radius + stride - 1) // stride
    shift, phase = np.ogrid[-before : after + 1, :stride]
    entry = phase + radius - stride * shift
    # Indices 0 and kernel_size + 1 are the zero padding: that shift and phase have no kernel entry.
    entry = np.clip(entry + 1, 0, kernel_size + 1)
    phase_kernel = jnp.pad(kernel, ((1, 1), (1, 1), (0, 0), (0, 0)))[entry][:, :, entry]
    phase_kernel = phase_kernel.transpose(0, 2, 5, 1, 3, 4).reshape(len(entry), len(entry), out_channels, -1)
    dx = lax.conv_general_dilated(
        dy,
        phase_kernel,
        window_strides=(1, 1),
        padding=[(before * options.dilation, after * options.dilation)] * 2,
        rhs_dilation=(options.dilation,) * 2,
        dimension_numbers=direct.DIMENSION_NUMBERS,
    )
    n, h, w, _ = dy.shape
    return dx.reshape(n, h, w, stride, -1).swapaxes(2, 3).reshape(n, h * stride, w * stride, in_channels)
