"""Every backbone and decoder in PyTorch, layer for layer, with random weights."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: N812

from convert import torch_models

TIMM_NAMES = {"mobilenetv4": "mobilenetv4_conv_small", "resnet18": "resnet18", "resnet50": "resnet50"}
EARLY_LAYERS = ("conv_stem", "conv1", "bn1", "layer1", "blocks.0")


class Contest(torch_models.FeatureExtraction):
    channels, strides = (128,), (4,)

    def forward(self, x: Tensor) -> list[Tensor]:  # type: ignore[override]
        return [super().forward(x)]


class Timm(nn.Module):
    """Truncated at stride 16, with the early layers frozen."""

    body: Any
    strides = (4, 8, 16)

    def __init__(self, name: str) -> None:
        import timm

        super().__init__()
        self.body = timm.create_model(TIMM_NAMES[name], features_only=True, out_indices=(1, 2, 3))
        if name == "mobilenetv4":
            self.body.blocks = self.body.blocks[:3]  # timm would run the later stages, and drop their output.
        self.channels = self.body.feature_info.channels()
        for key, parameter in self.body.named_parameters():
            parameter.requires_grad = not key.startswith(EARLY_LAYERS)

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.body((x - 0.45) / 0.225)


class Tiny(nn.Module):
    channels, strides = (24, 48), (4, 8)

    def __init__(self) -> None:
        super().__init__()
        shapes = (3, 16, 2), (16, 24, 2), (24, 24, 1), (24, 48, 2)
        *fine, self.coarse = (nn.Sequential(nn.Conv2d(i, o, 3, stride, 1), nn.ReLU(True)) for i, o, stride in shapes)
        self.fine = nn.Sequential(*fine)

    def forward(self, x: Tensor) -> list[Tensor]:
        fine = self.fine((x - 0.45) / 0.225)
        return [fine, self.coarse(fine)]


class DinoV2(nn.Module):
    body: Any
    channels, strides = (384,), (16,)

    def __init__(self) -> None:
        import timm

        super().__init__()
        self.body = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True).requires_grad_(False)
        for layer in (self.body.blocks[8:], self.body.norm):
            layer.requires_grad_(True)

    def forward(self, x: Tensor) -> list[Tensor]:
        rows, columns = (side // 16 for side in x.shape[2:])
        resized = F.interpolate((x - 0.45) / 0.225, (14 * rows, 14 * columns), mode="bilinear")
        return [self.body.forward_features(resized)[:, 1:].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)]


class Pyramid(nn.Module):
    def __init__(self, channels: tuple[int, ...], strides: tuple[int, ...]) -> None:
        super().__init__()
        self.level_indices = [min(range(len(strides)), key=lambda i: abs(strides[i] - target)) for target in (8, 16)]
        self.factors = [strides[index] / target for index, target in zip(self.level_indices, (8, 16), strict=True)]
        self.laterals = nn.ModuleList(nn.Conv2d(channels[index], 64, 1) for index in self.level_indices)
        self.context, self.merge = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)
        self.out = nn.Conv2d(64, 1, 1)

    def project_level(self, level: int, features: list[Tensor]) -> Tensor:
        x, factor = features[self.level_indices[level]], self.factors[level]
        x = self.laterals[level](F.avg_pool2d(x, round(1 / factor)) if factor < 1 else x)
        x = x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-3)
        return F.interpolate(x, scale_factor=factor, mode="bilinear") if factor > 1 else x

    def forward(self, features: list[Tensor]) -> Tensor:
        fine, coarse = self.project_level(0, features), self.project_level(1, features)
        context = F.interpolate(coarse + self.context(coarse.relu()).relu(), scale_factor=2, mode="bilinear")
        return self.out(self.merge((fine + context).relu()).relu())


class Patch(Pyramid):
    def forward(self, features: list[Tensor]) -> Tensor:
        context = F.interpolate(self.project_level(1, features), scale_factor=2, mode="bilinear")
        return self.out(8 * F.avg_pool2d(self.merge((self.project_level(0, features) + context).relu()).relu(), 8))


def build_conv_decoder(decoder: str, inputs: int) -> nn.Module:
    if decoder == "baseline":
        return torch_models.build_dilated_conv(inputs, 1)
    widths = {"dilated": (64, 64, 32), "csrnet": (128, 128, 128, 64, 64, 32), "upsample": (64, 64)}[decoder]
    layers: list[nn.Module] = [torch_models.build_dilated_conv(*shape) for shape in pairwise((inputs, *widths))]
    if decoder == "upsample":
        layers += [nn.ConvTranspose2d(width, width // 2, 2, stride=2) for width in (64, 32)]
    rectified = [part for layer in layers for part in (layer, nn.ReLU(True))]
    return nn.Sequential(*rectified, nn.Conv2d(16 if decoder == "upsample" else widths[-1], 1, 1))


class TorchNetwork(nn.Module):
    """Maps uint8 images of shape (images, height, width, 3) to densities."""

    backbone: Any

    def __init__(self, backbone: str, decoder: str, layout: torch.memory_format = torch.channels_last) -> None:
        super().__init__()
        backbone_classes = {"contest": Contest, "tiny": Tiny, "dinov2-small": DinoV2}
        self.backbone = Timm(backbone) if backbone in TIMM_NAMES else backbone_classes[backbone]()
        self.level, self.layout = {"pyramid": slice(None), "patch": slice(None), "unet": 0}.get(decoder, -1), layout
        if decoder_class := {"pyramid": Pyramid, "patch": Patch}.get(decoder):
            self.decoder: nn.Module = decoder_class(self.backbone.channels, self.backbone.strides)
        elif decoder == "unet":
            self.decoder = torch_models.ReferenceDecoder(self.backbone.channels[0])
        else:
            self.decoder = build_conv_decoder(decoder, self.backbone.channels[-1])
        self.to(memory_format=layout)
        self.backbone.eval()  # Batch norm uses its running statistics, as in jaxcount.

    def forward(self, pixels: Tensor) -> Tensor:
        images = (pixels.permute(0, 3, 1, 2) / 255).contiguous(memory_format=self.layout)
        return F.softplus(self.decoder(self.backbone(images)[self.level]).float() - 3)
