"""ResNet-18 and ResNet-50 (He et al., 2016), truncated at stride 16."""

from functools import partial

import jax
from flax import nnx

from jaxcount import ops
from jaxcount.models.layers import ConvNorm, FeatureMap, Level, normalize_imagenet


class ResidualBlock(nnx.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, bottleneck: bool, rngs: nnx.Rngs) -> None:
        conv_norm = partial(ConvNorm, rngs=rngs)
        if bottleneck:
            width = out_channels // 4
            self.body = nnx.Sequential(
                conv_norm(in_channels, width, 1),
                conv_norm(width, width, stride=stride),
                conv_norm(width, out_channels, 1, relu=False),
            )
        else:
            self.body = nnx.Sequential(
                conv_norm(in_channels, out_channels, stride=stride), conv_norm(out_channels, out_channels, relu=False)
            )
        self.downsample = (
            conv_norm(in_channels, out_channels, 1, stride=stride, relu=False) if in_channels != out_channels else None
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return jax.nn.relu(self.body(x) + (self.downsample(x) if self.downsample else x))


class ResNet(nnx.Module):
    levels: tuple[Level, ...]
    depths: tuple[int, ...]
    bottleneck: bool
    early = ("stem", "stages.0")
    largest_side, tile_side = 2048, 1536

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(3, 64, 7, stride=2, rngs=rngs)
        self.stages: nnx.List[nnx.Sequential] = nnx.List()
        previous_level = Level(64, 4)
        for level, depth in zip(self.levels, self.depths, strict=True):
            first_block = ResidualBlock(
                previous_level.channels, level.channels, level.stride // previous_level.stride, self.bottleneck, rngs
            )
            other_blocks = [
                ResidualBlock(level.channels, level.channels, 1, self.bottleneck, rngs) for _ in range(depth - 1)
            ]
            self.stages.append(nnx.Sequential(first_block, *other_blocks))
            previous_level = level

    def __call__(self, images: FeatureMap) -> list[FeatureMap]:
        x = ops.overlapping_max_pool(self.stem(normalize_imagenet(images)))
        return [x := stage(x) for stage in self.stages]


class ResNet18(ResNet):
    levels = (Level(64, 4), Level(128, 8), Level(256, 16))
    depths, bottleneck = (2, 2, 2), False


class ResNet50(ResNet):
    levels = (Level(256, 4), Level(512, 8), Level(1024, 16))
    depths, bottleneck = (3, 4, 6), True
