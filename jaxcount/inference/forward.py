"""The ensemble's forward pass, as pure functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxcount.config.model import ModelConfig, Weights
from jaxcount.data.sample import STRIDE
from jaxcount.models.functional_model import get_functional_model
from jaxcount.models.network import Network
from jaxcount.runtime import platform
from jaxcount.runtime.platform import Precision

Features = list[jax.Array]
"""An array of shape (batch, rows, columns, channels) for each level of the backbone."""
PrunedFeatures = list[Any]
"""`Features` with a leading ensemble axis, and None for each level that the decoder does not read."""
ForwardOutput = tuple[jax.Array, jax.Array]


def run_forward_pass(
    model: ModelConfig, precision: Precision, weights: Weights, pixels: jax.Array, box: jax.Array
) -> ForwardOutput:
    """Runs every member on one tile.

    Args:
        pixels: uint8, of shape (height, width, 3).
        box: The start and stop, in pixels, of the rows and of the columns over which features are summed.

    Returns:
        Densities of shape (members, classes, rows, columns), and the sum of the first member's coarsest features.
    """

    def run_member(network: Network) -> ForwardOutput:
        return _decode_tile(network, [_run_backbone(network, precision, pixels)], box)

    with platform.use_lowerings(precision):
        maps, feature_sums = map_members(model, run_member, weights)
    return maps, feature_sums[0]


def encode_frame(model: ModelConfig, precision: Precision, weights: Weights, pixels: jax.Array) -> PrunedFeatures:
    """Runs the backbones on one frame. Every temporal window that contains the frame reuses the result."""
    with platform.use_lowerings(precision):
        features = map_members(model, lambda network: _run_backbone(network, precision, pixels), weights)

    def decode(features: PrunedFeatures, weights: Weights) -> ForwardOutput:
        return decode_window(model, precision, weights, [features] * model.frames, jnp.zeros((2, 2), jnp.int32))

    # The finest level is the largest, and most decoders never read it.
    _, used_inputs = dce_jaxpr(jax.make_jaxpr(decode)(features, weights).jaxpr, [True, True])
    return [level if is_used else None for level, is_used in zip(features, used_inputs, strict=False)]


def decode_window(
    model: ModelConfig, precision: Precision, weights: Weights, window: list[PrunedFeatures], box: jax.Array
) -> ForwardOutput:
    """Completes the forward pass for the central frame of a `window` of encoded frames."""

    def run_member(network: Network, member_window: list[PrunedFeatures]) -> ForwardOutput:
        return _decode_tile(network, [_fill_pruned_levels(network, frame) for frame in member_window], box)

    with platform.use_lowerings(precision):
        maps, feature_sums = map_members(model, run_member, weights, window)
    return maps, feature_sums[0]


def map_members(model: ModelConfig, function: Callable[..., Any], weights: Weights, *arguments: Any) -> Any:
    """Stacks `function(network, *arguments)` over members, sequentially, so that memory does not grow with them."""
    return lax.map(
        lambda member: function(get_functional_model(model).build_network(member[0]), *member[1:]),
        (weights, *arguments),
    )


def decode_density(network: Network, window: list[Features]) -> jax.Array:
    """Returns densities of shape (batch, classes, rows, columns), at a stride of at least `STRIDE`."""
    height = window[0][-1].shape[1] * network.backbone.levels[-1].stride
    return jnp.moveaxis(network.decode(network.fuse(window)).pool_density(height // STRIDE), -1, 1)


def _fill_pruned_levels(network: Network, features: PrunedFeatures) -> Features:
    """Substitutes zeros for the pruned levels. The coarsest is never pruned, because its sum is an output."""
    levels, coarsest = network.backbone.levels, features[-1]
    height, width = (side * levels[-1].stride for side in coarsest.shape[1:3])
    return [
        jnp.zeros((1, height // level.stride, width // level.stride, level.channels), coarsest.dtype)
        if array is None
        else array
        for array, level in zip(features, levels, strict=True)
    ]


def _run_backbone(network: Network, precision: Precision, pixels: jax.Array) -> Features:
    return network.backbone((pixels[None] / 255).astype(platform.get_compute_dtype(precision)))


def _decode_tile(network: Network, window: list[Features], box: jax.Array) -> ForwardOutput:
    coarsest, stride = window[len(window) // 2][-1][0], network.backbone.levels[-1].stride
    starts = (stride * jnp.arange(side) for side in coarsest.shape[:2])
    rows, columns = (
        float(stride) * ((start >= low) & (start < high)) for start, (low, high) in zip(starts, box, strict=True)
    )
    feature_sum = jnp.outer(rows, columns).ravel() @ coarsest.reshape(-1, coarsest.shape[-1]).astype(jnp.float32)
    return decode_density(network, window)[0], feature_sum
