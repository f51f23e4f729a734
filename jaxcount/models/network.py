"""A backbone and a decoder, with the optional temporal fusion, memory head, patch gate and flow head."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcount import ops
from jaxcount.config import plugins
from jaxcount.config.model import ModelConfig
from jaxcount.models import mpcount
from jaxcount.models.backbones import BACKBONES
from jaxcount.models.decoders import DECODERS
from jaxcount.models.decoders.pyramid import Pyramid
from jaxcount.models.layers import FeatureMap
from jaxcount.models.temporal import TemporalFusion

# Most of an image is background, so an untrained network should predict a low density.
SOFTPLUS_SHIFT = -3.0


class Prediction(NamedTuple):
    """NHWC maps at the decoder's stride, in objects per cell, with one channel per class."""

    ungated: FeatureMap
    rate: FeatureMap | None = None
    """For a zero-inflated output: the Poisson rate of a cell that is not empty."""
    empty_logit: FeatureMap | None = None
    occupied_logit: FeatureMap | None = None
    """The patch classifier's output, at its stride."""
    attention: FeatureMap | None = None
    """Each position's attention weights over the memory vectors."""

    @property
    def density(self) -> FeatureMap:
        return (
            self.ungated
            if self.occupied_logit is None
            else mpcount.apply_patch_gate(self.ungated, self.occupied_logit > 0)
        )

    def pool_density(self, rows: Any) -> FeatureMap:
        """Returns `density`, sum-pooled to `rows` rows if it has more."""
        return ops.change_stride(self.density, min(self.ungated.shape[1], rows))


class Network(nnx.Module):
    """Computes `encode`, `embed` and `apply_head` in turn. A loss function may call them separately."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.backbone = _create_module(config.backbone, BACKBONES, rngs)
        levels, outputs = tuple(self.backbone.levels), config.outputs
        has_head = config.memory or config.error_mask
        self.decoder = _create_module(config.decoder, DECODERS, levels, config.embedding if has_head else outputs, rngs)
        # Created last, so that they do not change a seed's initial backbone and decoder.
        self.head = mpcount.MemoryHead(config.embedding, config.memory, outputs, rngs) if has_head else None
        self.gate = mpcount.PatchClassifier(levels, config.channels, rngs) if config.patch_gate else None
        self.fusion = TemporalFusion(config.temporal, levels, config.frames, rngs) if config.frames > 1 else None
        self.flow = Pyramid(levels, 2, rngs) if config.flow_head else None

    def __call__(self, images: FeatureMap) -> Prediction:
        """Predicts from NHWC RGB `images` in 0..1, whose sides are multiples of the coarsest stride."""
        return self.decode(self.backbone(images))

    def set_training(self, key: jax.Array, axis_name: str | None, backbone_norm: str) -> None:
        """Switches to training mode, in place.

        Args:
            key: Seeds every RNG stream, such as that of an `nnx.Dropout`.
            axis_name: The mapped axis over which batch norms average their statistics, if the batch is sharded.
            backbone_norm: "stored" keeps the backbone in evaluation mode.
        """
        self.train()
        if backbone_norm == "stored":
            self.backbone.eval()
        for index, (_, node) in enumerate(list(nnx.iter_graph(self))):
            if isinstance(node, nnx.RngKey):
                node[...] = jax.random.split(jax.random.fold_in(key, index), node.shape)
            elif isinstance(node, nnx.Dropout) and node.rngs is None:
                node.rngs = nnx.data(nnx.RngStream(jax.random.fold_in(key, index), tag="dropout"))
            # Layer and group norms have an `axis_name` too, but their statistics belong to one example.
            elif isinstance(node, nnx.Module) and hasattr(node, "use_running_average"):
                node.axis_name = axis_name  # type: ignore[attr-defined]

    def encode(self, windows: jax.Array) -> list[FeatureMap]:
        """Returns the features of NHWC images, or of the centers of (windows, frames, height, width, 3)."""
        if windows.ndim == 4:
            return self.backbone(windows)
        count, frames = windows.shape[:2]
        levels = self.backbone(windows.swapaxes(0, 1).reshape(-1, *windows.shape[2:]))
        return self.fuse([[level[i * count : (i + 1) * count] for level in levels] for i in range(frames)])

    def fuse(self, window: list[list[FeatureMap]]) -> list[FeatureMap]:
        """Combines each frame's features into those of the center frame."""
        return self.fusion(window) if self.fusion and len(window) > 1 else window[0]

    def decode(self, features: list[FeatureMap]) -> Prediction:
        """Maps the backbone's features, finest first, to densities."""
        return self.apply_head(self.embed(features), features)

    def embed(self, features: list[FeatureMap]) -> FeatureMap:
        """Applies the decoder."""
        with plugins.wrap_plugin_errors(*filter(plugins.is_plugin_name, [self.config.decoder])):
            x = self.decoder(features)
        # A decoder's initial output is small, which would make the memory's attention uniform.
        return ops.rms_normalize(x, 1e-6) if self.head else x

    def apply_head(self, embedding: FeatureMap, features: list[FeatureMap]) -> Prediction:
        """Maps the decoder's output to densities. The patch gate reads `features`."""
        logits, attention = self.head(embedding) if self.head else (embedding, None)
        prediction = self._apply_activation(logits.astype(jnp.float32))
        return prediction._replace(occupied_logit=self.gate(features) if self.gate else None, attention=attention)

    def _apply_activation(self, logits: FeatureMap) -> Prediction:
        if self.config.output == "relu":
            return Prediction(jax.nn.relu(logits) / self.config.density_scale)
        rate = jax.nn.softplus(logits[..., : self.config.channels] + SOFTPLUS_SHIFT) / self.config.density_scale
        if self.config.output == "softplus":
            return Prediction(rate)
        empty_logit = logits[..., self.config.channels :]
        return Prediction(rate * jax.nn.sigmoid(-empty_logit), rate, empty_logit)


def _create_module(name: str, registry: Mapping[str, Any], *arguments: Any) -> Any:
    factory = registry.get(name) or plugins.load_plugin(name)
    is_factory = callable(factory) and (not isinstance(factory, type) or issubclass(factory, nnx.Module))
    if not (is_factory and isinstance(module := factory(*arguments), nnx.Module)):
        raise TypeError("it is not a subclass of flax.nnx.Module, or a function that returns an instance of one")
    return module
