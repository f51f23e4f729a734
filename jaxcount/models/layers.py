"""NNX layers built on `ops.conv`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxcount import ops
from jaxcount.runtime import platform

FeatureMap = Float[Array, "_n _h _w _c"]

HE_INIT = nnx.initializers.he_uniform()
# PyTorch's default, which the official training scripts use.
TORCH_INIT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
# For a decoder's output layer: initial maps are nearly uniform, whatever the magnitude of the backbone's features.
SMALL_VARIANCE_INIT = nnx.initializers.variance_scaling(1e-3, "fan_in", "uniform")


class Level(NamedTuple):
    """The channel count and stride, in input pixels, of one of a backbone's feature maps."""

    channels: int
    stride: int


class Conv(nnx.Module):
    """A zero-padded convolution with a bias, from (n, h, w, in_channels) to (n, h / stride, w / stride, out_channels).

    Args:
        kernel_size: An odd height and width.
        stride: Must be 1 if `dilation` is greater than 1.
        relu: Whether to apply a fused ReLU.
        pool: Whether to apply a fused 2x2 max-pool, which halves the height and width.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        stride: int = 1,
        dilation: int = 1,
        relu: bool = True,
        pool: bool = False,
        kernel_init: nnx.Initializer = HE_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = nnx.Param(kernel_init(rngs.params(), (kernel_size, kernel_size, in_channels, out_channels)))
        self.bias = nnx.Param(jnp.zeros(out_channels))
        self.stride, self.dilation, self.relu, self.pool = stride, dilation, relu, pool

    def __call__(self, x: FeatureMap) -> FeatureMap:
        kernel, bias = self.kernel[...], self.bias[...]
        return ops.conv(x, kernel, bias, stride=self.stride, dilation=self.dilation, relu=self.relu, pool=self.pool)


class ConvTranspose(nnx.Module):
    """A 2x2, stride-2 transposed convolution, which doubles the height and width."""

    def __init__(
        self, in_channels: int, out_channels: int, *, kernel_init: nnx.Initializer = HE_INIT, rngs: nnx.Rngs
    ) -> None:
        # An output pixel reads one kernel entry, so the fan-in is `in_channels`.
        kernel = kernel_init(rngs.params(), (in_channels, 4 * out_channels)).reshape(in_channels, 2, 2, out_channels)
        self.kernel = nnx.Param(kernel.transpose(1, 2, 0, 3))
        self.bias = nnx.Param(jnp.zeros(out_channels))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return ops.conv_transpose(x, self.kernel[...], self.bias[...])


class ConvNorm(nnx.Module):
    """Convolution, batch norm with PyTorch's constants, and ReLU.

    With running statistics, the norm is folded into the kernel unless the kernel is larger than the output.
    """

    EPSILON, MOMENTUM = 1e-5, 0.1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        stride: int = 1,
        depthwise: bool = False,
        relu: bool = True,
        kernel_init: nnx.Initializer = HE_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = nnx.Param(
            kernel_init(rngs.params(), (kernel_size, kernel_size, 1 if depthwise else in_channels, out_channels))
        )
        self.scale, self.bias = nnx.Param(jnp.ones(out_channels)), nnx.Param(jnp.zeros(out_channels))
        self.mean, self.variance = nnx.BatchStat(jnp.zeros(out_channels)), nnx.BatchStat(jnp.ones(out_channels))
        self.stride, self.relu = stride, relu
        self.use_running_average = True
        self.axis_name: str | None = None

    def __call__(self, x: FeatureMap) -> FeatureMap:
        kernel, running_statistics = self.kernel[...], (self.mean[...], self.variance[...])
        if self.use_running_average and self._is_worth_folding(x):
            gain, shift = self._compute_affine(*running_statistics)
            return ops.conv(x, kernel * gain.reshape(1, 1, 1, -1), shift, stride=self.stride, relu=self.relu)

        y = ops.conv(x, kernel, stride=self.stride).astype(jnp.float32)
        gain, shift = self._compute_affine(
            *(running_statistics if self.use_running_average else self._update_statistics(y))
        )
        y = (y * gain.reshape(1, 1, 1, -1) + shift.reshape(1, 1, 1, -1)).astype(x.dtype)
        return jax.nn.relu(y) if self.relu else y

    def _is_worth_folding(self, x: FeatureMap) -> bool:
        return platform.has_symbolic_shape(x) or math.prod(self.kernel.shape[:3]) * self.stride**2 <= math.prod(
            x.shape[:3]
        )

    def _update_statistics(self, y: Array) -> tuple[Array, Array]:
        """Returns the batch's per-channel mean and variance, and updates the running statistics."""
        mean = self._compute_batch_mean(y)
        variance = self._compute_batch_mean(jnp.square(y - mean.reshape(1, 1, 1, -1)))
        sample_count = y.size // y.shape[-1] * (lax.axis_size(self.axis_name) if self.axis_name else 1)
        self.mean[...] += self.MOMENTUM * (mean - self.mean[...])
        self.variance[...] += self.MOMENTUM * (variance * sample_count / max(sample_count - 1, 1) - self.variance[...])
        return mean, variance

    def _compute_affine(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        gain = self.scale[...] * lax.rsqrt(variance + self.EPSILON)
        return gain, self.bias[...] - mean * gain

    def _compute_batch_mean(self, y: Array) -> Array:
        mean = y.reshape(-1, y.shape[-1]).mean(0)
        return lax.pmean(mean, self.axis_name) if self.axis_name else mean


def normalize_imagenet(images: FeatureMap) -> FeatureMap:
    """Standardizes RGB images in 0..1 with the ImageNet channel statistics."""
    mean = jnp.array([[[[0.485, 0.456, 0.406]]]], images.dtype)
    std = jnp.array([[[[0.229, 0.224, 0.225]]]], images.dtype)
    return (images - mean) / std
