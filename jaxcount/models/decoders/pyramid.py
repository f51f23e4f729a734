"""Decoders that combine two feature levels."""

import jax
from flax import nnx

from jaxcount import ops
from jaxcount.config.model import PATCH_SIZE
from jaxcount.models.layers import SMALL_VARIANCE_INIT, Conv, FeatureMap, Level

WIDTH = 64
FINE_STRIDE, COARSE_STRIDE = 8, 16


class Lateral(nnx.Module):
    """Projects the backbone level nearest to `stride` to `WIDTH` channels, and resamples it to `stride`."""

    def __init__(self, levels: tuple[Level, ...], stride: int, rngs: nnx.Rngs) -> None:
        self.index = min(range(len(levels)), key=lambda i: abs(levels[i].stride - stride))
        self.source_stride, self.stride = levels[self.index].stride, stride
        self.conv = Conv(levels[self.index].channels, WIDTH, 1, relu=False, rngs=rngs)

    def __call__(self, features: list[FeatureMap]) -> FeatureMap:
        x = features[self.index]
        if self.source_stride < self.stride:
            x = ops.sum_pool(x, self.stride // self.source_stride)
        # Feature magnitudes differ tenfold between backbones, and one learning rate must suit all of them.
        x = ops.rms_normalize(self.conv(x), 1e-3)
        return ops.upsample(x, self.source_stride // self.stride) if self.source_stride > self.stride else x


class Pyramid(nnx.Module):
    """A lightweight feature pyramid: context at stride 16 is upsampled and added to detail at stride 8."""

    multiple, receptive_margin = 16, 56

    def __init__(self, levels: tuple[Level, ...], outputs: int, rngs: nnx.Rngs) -> None:
        self.fine, self.coarse = Lateral(levels, FINE_STRIDE, rngs), Lateral(levels, COARSE_STRIDE, rngs)
        self.context = Conv(WIDTH, WIDTH, rngs=rngs)
        self.merge = Conv(WIDTH, WIDTH, rngs=rngs)
        self.out = Conv(WIDTH, outputs, 1, relu=False, kernel_init=SMALL_VARIANCE_INIT, rngs=rngs)

    def __call__(self, features: list[FeatureMap]) -> FeatureMap:
        fine, coarse = self.fine(features), self.coarse(features)
        context = ops.upsample(coarse + self.context(jax.nn.relu(coarse)), 2)
        return self.out(self.merge(jax.nn.relu(fine + context)))


class Patch(nnx.Module):
    """Patch count regression: one count per square of `PATCH_SIZE` pixels, with no localization within it."""

    multiple = PATCH_SIZE

    def __init__(self, levels: tuple[Level, ...], outputs: int, rngs: nnx.Rngs) -> None:
        self.fine, self.coarse = Lateral(levels, FINE_STRIDE, rngs), Lateral(levels, COARSE_STRIDE, rngs)
        self.evidence = Conv(WIDTH, WIDTH, rngs=rngs)
        self.out = Conv(WIDTH, outputs, 1, relu=False, kernel_init=SMALL_VARIANCE_INIT, rngs=rngs)

    def __call__(self, features: list[FeatureMap]) -> FeatureMap:
        evidence = self.evidence(jax.nn.relu(self.fine(features) + ops.upsample(self.coarse(features), 2)))
        # Features are summed over a patch, as counts are. Dividing by its side keeps the noise variance of one cell.
        cells_per_side = PATCH_SIZE // FINE_STRIDE
        return self.out(ops.sum_pool(evidence, cells_per_side) / cells_per_side)
