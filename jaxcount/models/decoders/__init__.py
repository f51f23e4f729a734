"""The decoder registry.

A decoder is constructed as `Decoder(levels, outputs, rngs)`. It maps the backbone's feature maps to `outputs` channels
of logits at any power-of-two stride, which the network converts to densities. Its output layer is named `out`.
If it uses a coarser stride than the backbone, it declares that as `multiple`, and images are padded to a multiple.
"""

from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxcount.models.decoders.plain import Baseline, CSRNet, Dilated, Upsample
from jaxcount.models.decoders.pyramid import Patch, Pyramid
from jaxcount.models.decoders.unet import UNet
from jaxcount.models.layers import Level

DECODERS: dict[str, Callable[[tuple[Level, ...], int, nnx.Rngs], Any]] = {
    "baseline": Baseline,
    "dilated": Dilated,
    "csrnet": CSRNet,
    "upsample": Upsample,
    "unet": UNet,
    "pyramid": Pyramid,
    "patch": Patch,
}
