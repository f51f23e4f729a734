"""The contest's models in PyTorch, with the official state-dictionary keys."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: N812


def build_dilated_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=2, dilation=2)


class FeatureExtraction(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3, self.conv4 = (
            build_dilated_conv(*c) for c in pairwise((3, 64, 64, 128, 128))
        )

    def forward(self, x: Tensor) -> Tensor:
        for first, second in ((self.conv1, self.conv2), (self.conv3, self.conv4)):
            x = F.max_pool2d(second(first(x).relu()).relu(), 2)
        return x


class StarterDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv5 = build_dilated_conv(128, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv5(x).relu()


class ArticleDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.b1, self.b2, self.b3 = (build_dilated_conv(*c) for c in pairwise((128, 64, 64, 32)))
        self.out = nn.Conv2d(32, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x).relu()
        return x


def build_named_sequential(**children: nn.Module) -> nn.Sequential:
    """Returns a `Sequential` whose children have the given names."""
    return nn.Sequential(OrderedDict(children))


def build_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (in_channels, out_channels):
        layers += [nn.Conv2d(width, out_channels, 3, padding=1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()]
    return build_named_sequential(double_conv=nn.Sequential(*layers))


class UpBlock(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.up, self.conv = (
            nn.ConvTranspose2d(in_channels, in_channels // 2, 2, stride=2),
            build_double_conv(in_channels, in_channels // 2),
        )

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.up(x)
        padding = [skip.shape[axis] - x.shape[axis] for axis in (3, 2)]
        padded = F.pad(x, [side for total in padding for side in (total // 2, total - total // 2)])
        return self.conv(torch.cat([skip, padded], dim=1))


class ReferenceDecoder(nn.Module):
    def __init__(self, in_channels: int = 128) -> None:
        super().__init__()
        self.inc = build_double_conv(in_channels, 64)
        for level in range(1, 5):
            down = nn.Sequential(nn.MaxPool2d(2), build_double_conv(32 << level, 64 << level))
            self.add_module(f"down{level}", build_named_sequential(maxpool_conv=down))
            self.add_module(f"up{level}", UpBlock(2048 >> level))
        self.outc = build_named_sequential(conv=nn.Conv2d(64, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.inc(x)]
        for level in range(1, 5):
            maps.append(self.get_submodule(f"down{level}")(maps[-1]))
        x = maps.pop()
        for level in range(1, 5):
            x = self.get_submodule(f"up{level}")(x, maps.pop())
        return self.outc(x).relu()


DECODERS = {
    "baseline": ("feature_decoder", StarterDecoder),
    "dilated": ("decoder", ArticleDecoder),
    "unet": ("unet", ReferenceDecoder),
}


def build_contest_model(decoder: str | None) -> nn.Module:
    """Returns the contest backbone, followed by the decoder that jaxcount names `decoder`, if any."""
    if decoder is None:
        return build_named_sequential(feature_extraction=FeatureExtraction())
    key, decoder_class = DECODERS[decoder]
    return build_named_sequential(feature_extraction=FeatureExtraction(), **{key: decoder_class()})


def run_official_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, targets: Tensor) -> float:
    """Runs one step of the official training scripts, and returns the loss. `targets` include the density scale."""
    optimizer.zero_grad()
    loss = F.l1_loss(model(images).float(), targets, reduction="sum")
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 2.0)
    optimizer.step()
    return loss.item()


def build_official_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=1e-4, weight_decay=1e-4)
