"""MobileNetV4-Conv-Small (Qin et al., 2024), truncated at stride 16. Layers are named as in timm."""

from flax import nnx

from jaxcount import ops
from jaxcount.models.layers import ConvNorm, FeatureMap, Level, normalize_imagenet


class InvertedBottleneck(nnx.Module):
    """Expands to `width` channels and projects to 96. Each depthwise layer is omitted if its kernel size is 0."""

    def __init__(
        self, in_channels: int, width: int, start_size: int, mid_size: int, stride: int, rngs: nnx.Rngs
    ) -> None:
        self.dw_start = (
            ConvNorm(in_channels, in_channels, start_size, depthwise=True, relu=False, rngs=rngs)
            if start_size
            else None
        )
        self.pw_exp = ConvNorm(in_channels, width, 1, rngs=rngs)
        self.dw_mid = ConvNorm(width, width, mid_size, stride=stride, depthwise=True, rngs=rngs) if mid_size else None
        self.pw_proj = ConvNorm(width, 96, 1, relu=False, rngs=rngs)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        y = x
        for layer in (self.dw_start, self.pw_exp, self.dw_mid, self.pw_proj):
            y = layer(y) if layer else y
        return x + y if x.shape == y.shape else y


class MobileNetV4Small(nnx.Module):
    levels = (Level(32, 4), Level(64, 8), Level(96, 16))
    early = ("stem", "blocks.0")
    receptive_margin = 119

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(3, 32, stride=2, rngs=rngs)
        bottlenecks = [(64, 192, 5, 5, 2), *[(96, 192, 0, 3, 1)] * 4, (96, 384, 3, 0, 1)]
        self.blocks = nnx.List(
            [
                nnx.Sequential(ConvNorm(32, 32, stride=2, rngs=rngs), ConvNorm(32, 32, 1, rngs=rngs)),
                nnx.Sequential(ConvNorm(32, 96, stride=2, rngs=rngs), ConvNorm(96, 64, 1, rngs=rngs)),
                nnx.Sequential(*[InvertedBottleneck(*shape, rngs) for shape in bottlenecks]),
            ]
        )

    def __call__(self, images: FeatureMap) -> list[FeatureMap]:
        # Batch statistics cannot be computed band by band.
        layers = self._compute_finest_level
        x = ops.apply_in_bands(layers, images, stride=4) if self.stem.use_running_average else layers(images)
        return [x, x := self.blocks[1](x), self.blocks[2](x)]

    def _compute_finest_level(self, images: FeatureMap) -> FeatureMap:
        return self.blocks[0](self.stem(normalize_imagenet(images)))
