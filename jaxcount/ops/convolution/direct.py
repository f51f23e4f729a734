"""The stock XLA convolution, which calls cuDNN on a GPU."""

from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from jaxcount.ops.convolution.options import ConvOptions

DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")


def compute_output(options: ConvOptions, x: Array, kernel: Array, bias: Array) -> Any:
    return options.apply_epilogue(_convolve(options, x, kernel), bias)


def compute_gradients(options: ConvOptions, x: Array, kernel: Array, y: Any, dy: Array) -> tuple[Array, Array, Array]:
    dy = options.backpropagate_epilogue(dy, y, x)
    dx, d_kernel = jax.vjp(lambda x, kernel: _convolve(options, x, kernel), x, kernel)[1](dy)
    return dx, d_kernel, dy.sum((0, 1, 2))


def _convolve(options: ConvOptions, x: Array, kernel: Array) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(options.stride,) * 2,
        padding=[(options.get_padding(len(kernel)),) * 2] * 2,
        rhs_dilation=(options.dilation,) * 2,
        dimension_numbers=DIMENSION_NUMBERS,
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )
