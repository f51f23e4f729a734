"""Sequential decoders on the coarsest feature map."""

from itertools import pairwise

import jax
from flax import nnx

from jaxcount.models.layers import SMALL_VARIANCE_INIT, TORCH_INIT, Conv, ConvTranspose, FeatureMap, Level


class Baseline(nnx.Module):
    """The contest's baseline: one dilated convolution."""

    def __init__(self, levels: tuple[Level, ...], outputs: int, rngs: nnx.Rngs) -> None:
        self.out = Conv(levels[-1].channels, outputs, dilation=2, relu=False, kernel_init=TORCH_INIT, rngs=rngs)
        self.receptive_margin = 2 * levels[-1].stride

    def __call__(self, features: list[FeatureMap]) -> FeatureMap:
        return self.out(features[-1])


class Dilated(nnx.Module):
    """Three dilated convolutions and a 1x1."""

    widths: tuple[int, ...] = (64, 64, 32)

    def __init__(self, levels: tuple[Level, ...], outputs: int, rngs: nnx.Rngs) -> None:
        shapes = pairwise((levels[-1].channels, *self.widths))
        self.body = nnx.Sequential(*[Conv(*shape, dilation=2, rngs=rngs) for shape in shapes])
        self.out = Conv(self.widths[-1], outputs, 1, relu=False, kernel_init=SMALL_VARIANCE_INIT, rngs=rngs)
        self.receptive_margin = 2 * len(self.widths) * levels[-1].stride

    def __call__(self, features: list[FeatureMap]) -> FeatureMap:
        return self.out(self.body(features[-1]))


class CSRNet(Dilated):
    """CSRNet's six-layer back end (Li et al., 2018), narrowed for 128 input channels."""

    widths = (128, 128, 128, 64, 64, 32)


class Upsample(nnx.Module):
    """Two dilated convolutions, then two transposed ones. With the contest backbone, the output has stride 1."""

    def __init__(self, levels: tuple[Level, ...], outputs: int, rngs: nnx.Rngs) -> None:
        self.body = nnx.Sequential(
            Conv(levels[-1].channels, 64, dilation=2, rngs=rngs), Conv(64, 64, dilation=2, rngs=rngs)
        )
        self.up1, self.up2 = ConvTranspose(64, 32, rngs=rngs), ConvTranspose(32, 16, rngs=rngs)
        self.out = Conv(16, outputs, 1, relu=False, kernel_init=SMALL_VARIANCE_INIT, rngs=rngs)
        self.receptive_margin = 4 * levels[-1].stride

    def __call__(self, features: list[FeatureMap]) -> FeatureMap:
        x = jax.nn.relu(self.up1(self.body(features[-1])))
        return self.out(jax.nn.relu(self.up2(x)))
