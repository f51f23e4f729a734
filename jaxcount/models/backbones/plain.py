"""Backbones of four convolutions."""

from flax import nnx

from jaxcount.models.layers import Conv, FeatureMap, Level, normalize_imagenet


class Contest(nnx.Module):
    """The IOAI 2025 feature extractor, whose weights are in `base.pth`."""

    levels = (Level(128, 4),)
    early = ("conv1", "conv2")
    receptive_margin, largest_side, tile_side = 12, 2048, 1024

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1 = Conv(3, 64, dilation=2, rngs=rngs)
        self.conv2 = Conv(64, 64, dilation=2, pool=True, rngs=rngs)
        self.conv3 = Conv(64, 128, dilation=2, rngs=rngs)
        self.conv4 = Conv(128, 128, dilation=2, pool=True, rngs=rngs)

    def __call__(self, images: FeatureMap) -> list[FeatureMap]:
        return [self.conv4(self.conv3(self.conv2(self.conv1(images))))]


class Tiny(nnx.Module):
    """A small network that trains from scratch in seconds, for the demo and for tests."""

    levels = (Level(24, 4), Level(48, 8))
    early = ("conv1", "conv2")

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1 = Conv(3, 16, stride=2, rngs=rngs)
        self.conv2 = Conv(16, 24, stride=2, rngs=rngs)
        self.conv3 = Conv(24, 24, rngs=rngs)
        self.conv4 = Conv(24, 48, stride=2, rngs=rngs)

    def __call__(self, images: FeatureMap) -> list[FeatureMap]:
        fine = self.conv3(self.conv2(self.conv1(normalize_imagenet(images))))
        return [fine, self.conv4(fine)]
