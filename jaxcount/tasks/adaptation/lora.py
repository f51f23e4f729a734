"""Low-rank adapters (LoRA) and bounded bias shifts, which merge into a trained network's weights."""

import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcount.config.model import Weights
from jaxcount.models.functional_model import FunctionalModel
from jaxcount.models.network import Network

KEY_STDDEV, SHIFT_GAIN = 0.3, 0.3
"""Chosen so that one learning rate suits all parameters of an adapter."""


class AdaptedNetwork(nnx.Module):
    """A network with and without its adapters."""

    def __init__(self, adapted: Network, source: Network) -> None:
        self.adapted, self.source = adapted, source

    def set_training(self, key: jax.Array, axis_name: str | None, backbone_norm: str) -> None:
        """Both stay in evaluation mode, so that they differ only by the adapters."""


class LoRAModel:
    """A trainable model whose only parameters are adapters of a base model.

    `LAYER.keys @ LAYER.values`, scaled by the kernel's root mean square, is added to a layer's kernel, and
    `LAYER.shift` to its bias. `LAYER.enabled` is 1 or 0, so that one compiled step serves both to select the layers
    and to train them. `NAME.columns` is added to the new classes' columns of an output layer.
    """

    statistics: Collection[str] = ()
    early_layers = ()

    def __init__(
        self,
        base: FunctionalModel,
        rank: int,
        max_shift: float,
        new_columns: Mapping[str, np.ndarray],
        excluded_layers: Collection[str],
    ) -> None:
        """`new_columns` maps the names of per-class weights to boolean masks of their last axis."""
        self._base, self._rank, self._max_shift, self._new_columns = base, rank, max_shift, new_columns
        excluded_prefixes = tuple(f"{layer}." for layer in (*excluded_layers, "flow"))
        # A depthwise kernel mixes no channels, so a low-rank update does not apply to it.
        self.layers = {
            name.removesuffix(".kernel"): shape
            for name, shape in base.shapes.items()
            if name.endswith(".kernel") and shape[-2] > 1 and not name.startswith(excluded_prefixes)
        }
        self.parameters = frozenset(self._init_adapters(0))

    def init_variables(self, weights: Weights, seeds: Collection[int], enabled_layers: Collection[str]) -> Weights:
        """Returns the ensemble's `weights` and, for each of the `seeds`, adapters that add zero."""
        flags = {f"{layer}.enabled": np.float32(layer in enabled_layers) for layer in self.layers}
        members = [self._init_adapters(seed) | flags for seed in seeds]
        return weights | {name: np.stack([member[name] for member in members]) for name in members[0]}

    def merge_adapters(self, weights: Weights) -> Weights:
        """Returns one member's base weights with the adapters added."""
        merged = {name: weights[name] for name in self._base.shapes}
        for layer, shape in self.layers.items():
            kernel, enabled, shift = (weights[f"{layer}.{part}"] for part in ("kernel", "enabled", "shift"))
            gain = enabled * jnp.sqrt(jnp.square(kernel).mean() / self._rank)
            merged[f"{layer}.kernel"] += gain * (weights[f"{layer}.keys"] @ weights[f"{layer}.values"]).reshape(shape)
            if f"{layer}.bias" in merged:
                # A smooth bound, which unlike a clipped norm has a gradient at zero.
                bound = self._max_shift / jnp.sqrt(self._max_shift**2 + jnp.square(SHIFT_GAIN * shift).sum() + 1e-12)
                merged[f"{layer}.bias"] += enabled * bound * SHIFT_GAIN * shift
        for name, is_new in self._new_columns.items():
            merged[name] += weights[f"{name}.columns"] * np.broadcast_to(is_new, self._base.shapes[name])
        return merged

    def build_network(self, weights: Weights) -> AdaptedNetwork:
        return AdaptedNetwork(self._base.build_network(self.merge_adapters(weights)), self._base.build_network(weights))

    def _init_adapters(self, seed: int) -> Weights:
        rng = np.random.default_rng(seed)
        adapters = {f"{name}.columns": np.zeros(self._base.shapes[name], np.float32) for name in self._new_columns}
        for layer, (*inputs, outputs) in self.layers.items():
            adapters[f"{layer}.keys"] = rng.standard_normal((math.prod(inputs), self._rank), np.float32) * KEY_STDDEV
            adapters[f"{layer}.values"] = np.zeros((self._rank, outputs), np.float32)
            adapters[f"{layer}.shift"] = np.zeros(outputs, np.float32)
        return adapters
