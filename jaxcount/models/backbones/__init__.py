"""The backbone registry.

A backbone is constructed as `Backbone(rngs)`. It maps NHWC RGB images in 0..1, whose height and width are multiples of
its coarsest stride, to a list of feature maps, finest first. Of its attributes, only `levels` is required:

- `levels`: the `Level` of each feature map.
- `early`: the paths of the first layers, which are the most transferable and the most expensive to train.
- `receptive_margin`: the pixels by which the receptive field exceeds a cell. If the decoder also declares it, one
  image can be split across devices.
- `largest_side`, `tile_side`: an image with a side above the first is split into tiles of at most the second.
"""

from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxcount.models.backbones.dinov2 import DinoV2Small
from jaxcount.models.backbones.mobilenet import MobileNetV4Small
from jaxcount.models.backbones.plain import Contest, Tiny
from jaxcount.models.backbones.resnet import ResNet18, ResNet50

BACKBONES: dict[str, Callable[[nnx.Rngs], Any]] = {
    "contest": Contest,
    "tiny": Tiny,
    "mobilenetv4": MobileNetV4Small,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "dinov2-small": DinoV2Small,
}
