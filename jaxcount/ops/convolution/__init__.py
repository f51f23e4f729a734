"""Convolution, with a lowering selected by platform and shape.

Each lowering is a module with two functions:

- `compute_output(options, x, kernel, bias)` returns `y`, which is a `PoolResult` if `options.pool` is set.
- `compute_gradients(options, x, kernel, y, dy)` returns the cotangents of `x`, `kernel` and `bias`.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxcount.ops.convolution import depthwise, direct, patches, winograd
from jaxcount.ops.convolution.options import ConvOptions
from jaxcount.ops.pooling import max_pool
from jaxcount.runtime import platform


@partial(jax.jit, static_argnames=("stride", "dilation", "relu", "pool"))
def conv(
    x: Float[Array, "n h w c"],
    kernel: Float[Array, "k k c_or_1 o"],
    bias: Float[Array, " o"] | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    relu: bool = False,
    pool: bool = False,
) -> Float[Array, "n out_h out_w o"]:
    """Applies a zero-padded 2-D convolution in the dtype of `x`.

    By default it is stock `lax`, and supports every JAX transformation. `use_lowerings` selects the tuned lowerings.

    Args:
        x: NHWC input.
        kernel: HWIO weights of odd size. A shape of (k, k, 1, c) is depthwise.
        bias: Defaults to zeros.
        stride: Must be 1 if `dilation` is greater than 1.
        relu: Whether to apply a fused ReLU.
        pool: Whether to apply a fused 2x2 max-pool.

    Returns:
        NHWC output. Before pooling, its height and width are those of `x` divided by `stride`, rounded up.
    """
    kernel_size, _, in_channels, out_channels = kernel.shape
    if kernel_size % 2 == 0 or not (in_channels == x.shape[-1] or (in_channels, out_channels) == (1, x.shape[-1])):
        raise ValueError(f"a kernel of shape {kernel.shape} does not fit an input of shape {x.shape}")
    if stride > 1 and dilation > 1:
        raise ValueError(f"stride={stride} and dilation={dilation} must not both be greater than 1")
    bias = jnp.zeros(out_channels, x.dtype) if bias is None else bias.astype(x.dtype)
    if platform.uses_tuned_lowering(x):
        use_bfloat16 = platform.uses_bfloat16_matmul() and x.dtype == jnp.float32
        return _tuned_conv(ConvOptions(stride, dilation, relu, pool, use_bfloat16), x, kernel.astype(x.dtype), bias)
    y = direct.compute_output(ConvOptions(stride, dilation), x, kernel.astype(x.dtype), bias)
    y = jax.nn.relu(y) if relu else y
    return max_pool(y) if pool else y


def conv_transpose(
    x: Float[Array, "n h w c"], kernel: Float[Array, "2 2 c o"], bias: Float[Array, " o"]
) -> Float[Array, "n 2*h 2*w o"]:
    """Applies a 2x2, stride-2 transposed convolution, as a 1x1 convolution followed by a pixel shuffle."""
    n, h, w, c = x.shape
    blocks = conv(x, kernel.transpose(2, 0, 1, 3).reshape(1, 1, c, -1), jnp.concatenate([bias] * 4))
    return blocks.reshape(n, h, w, 2, -1).swapaxes(2, 3).reshape(n, 2 * h, 2 * w, -1)


def _select_cpu_lowering(options: ConvOptions, x: Array, kernel: Array) -> ModuleType:
    kernel_size, _, in_channels, out_channels = kernel.shape
    if in_channels != x.shape[-1]:
        return depthwise
    # Winograd's transforms and compile time are amortized only over enough channels and pixels.
    is_large = min(in_channels, out_channels) >= 32 and x.size // in_channels >= max(1024, 2 * in_channels)
    if kernel_size == 3 and options.stride == 1 and x.dtype == jnp.float32 and is_large:
        return winograd
    return patches


def _call_lowering(function_name: str, options: ConvOptions, x: Array, kernel: Array, *arguments: Any) -> Any:
    cpu = partial(getattr(_select_cpu_lowering(options, x, kernel), function_name), options)
    default = partial(getattr(direct, function_name), options)
    return _batch_sequentially(partial(lax.platform_dependent, cpu=cpu, default=default))(x, kernel, *arguments)


def _batch_sequentially(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` of `function` a loop. Stock `vmap` over kernels is a grouped convolution, several times slower."""
    batchable = custom_vmap(function)

    @batchable.def_vmap
    def apply_batched(axis_size: int, in_batched: list[Any], *arrays: Any) -> tuple[Any, Any]:
        def apply_at(index: Array | int) -> Any:
            return batchable(*jax.tree.map(lambda x, batched: x[index] if batched else x, list(arrays), in_batched))

        if axis_size > 1:
            output = lax.map(apply_at, jnp.arange(axis_size))
        else:
            output = jax.tree.map(lambda y: y[None], apply_at(0))
        return output, jax.tree.map(lambda _: True, output)

    return batchable


# `custom_vmap` does not support reverse mode, so `custom_vjp` wraps it.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tuned_conv(options: ConvOptions, x: Array, kernel: Array, bias: Array) -> Array:
    y = _call_lowering("compute_output", options, x, kernel, bias)
    return y.values if options.pool else y


def _tuned_conv_fwd(options: ConvOptions, x: Array, kernel: Array, bias: Array) -> tuple[Array, tuple]:
    # Without the barrier, XLA fuses a depthwise layer into each of its consumers and computes it three times.
    y = lax.optimization_barrier(_call_lowering("compute_output", options, x, kernel, bias))
    return y.values if options.pool else y, (x, kernel, y)


def _tuned_conv_bwd(options: ConvOptions, residuals: tuple, dy: Array) -> tuple[Array, Array, Array]:
    return _call_lowering("compute_gradients", options, *residuals, dy)


_tuned_conv.defvjp(_tuned_conv_fwd, _tuned_conv_bwd)
