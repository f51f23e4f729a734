"""The four-level U-Net of the contest's reference solution."""

from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcount import ops
from jaxcount.models.layers import TORCH_INIT, Conv, ConvNorm, ConvTranspose, FeatureMap, Level

WIDTHS = (64, 128, 256, 512, 1024)
MIN_SIDE = 2 ** (len(WIDTHS) - 1)


def _build_double_conv(in_channels: int, out_channels: int, rngs: nnx.Rngs) -> Callable[[FeatureMap], FeatureMap]:
    return nnx.Sequential(
        *[ConvNorm(width, out_channels, kernel_init=TORCH_INIT, rngs=rngs) for width in (in_channels, out_channels)]
    )


class UpBlock(nnx.Module):
    def __init__(self, in_channels: int, rngs: nnx.Rngs) -> None:
        self.up = ConvTranspose(in_channels, in_channels // 2, kernel_init=TORCH_INIT, rngs=rngs)
        self.block = _build_double_conv(in_channels, in_channels // 2, rngs)

    def __call__(self, x: FeatureMap, skip: FeatureMap) -> FeatureMap:
        x = self.up(x)
        # Pooling dropped at most one row and column, which centered padding restores at the bottom and right.
        x = ops.crop_or_pad(x, *skip.shape[1:3])
        return self.block(jnp.concatenate([skip, x], axis=-1))


class UNet(nnx.Module):
    """Reads only the finest feature map, and computes its own coarser levels."""

    largest_side, tile_side = 2048, 1536

    def __init__(self, levels: tuple[Level, ...], outputs: int, rngs: nnx.Rngs) -> None:
        self.inc = _build_double_conv(levels[0].channels, WIDTHS[0], rngs)
        self.downs = nnx.List([_build_double_conv(*shape, rngs) for shape in pairwise(WIDTHS)])
        self.ups = nnx.List([UpBlock(width, rngs) for width in WIDTHS[:0:-1]])
        self.out = Conv(WIDTHS[0], outputs, 1, relu=False, kernel_init=TORCH_INIT, rngs=rngs)

    def __call__(self, features: list[FeatureMap]) -> FeatureMap:
        _, height, width, _ = features[0].shape
        x = self.inc(ops.crop_or_pad(features[0], *(jax.core.max_dim(side, MIN_SIDE) for side in (height, width))))
        skips = []
        for down in self.downs:
            skips.append(x)
            x = down(ops.max_pool(x))
        for up in self.ups:
            x = up(x, skips.pop())
        return ops.crop_or_pad(self.out(x), height, width)
