"""Fuses the features of a window of frames into those of its center frame."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from jaxcount import ops
from jaxcount.models.layers import HE_INIT, FeatureMap, Level

KERNEL_SHAPES = {"conv": (1, 32), "conv3d": (3, 16)}
"""The (kernel kernel_size, hidden channels) of each learned_levels fusion type."""


class MotionResidual(nnx.Module):
    """Adds a convolution of the other frames' differences from the center frame to the center frame.

    It is initialized to the identity. It has no bias, so it remains the identity for a still image.
    """

    def __init__(self, channels: int, frame_count: int, kernel_size: int, width: int, rngs: nnx.Rngs) -> None:
        self.in_kernel = nnx.Param(
            HE_INIT(rngs.params(), (kernel_size, kernel_size, (frame_count - 1) * channels, width))
        )
        self.out_kernel = nnx.Param(jnp.zeros((1, 1, width, channels)))

    def __call__(self, frames: Sequence[FeatureMap]) -> FeatureMap:
        other_frames = list(frames)
        center = other_frames.pop(len(frames) // 2)
        # On a CPU, XLA fuses the subtractions into a stack, but not into a channel concatenation.
        differences = jnp.stack([frame - center for frame in other_frames], -2).reshape(*center.shape[:-1], -1)
        return center + ops.conv(ops.conv(differences, self.in_kernel[...], relu=True), self.out_kernel[...])


class TemporalFusion(nnx.Module):
    def __init__(self, kind: str, levels: tuple[Level, ...], frame_count: int, rngs: nnx.Rngs) -> None:
        learned_levels = levels if kind in KERNEL_SHAPES else ()
        self.motions = nnx.List(
            [MotionResidual(level.channels, frame_count, *KERNEL_SHAPES[kind], rngs) for level in learned_levels]
        )
        self.receptive_margin = levels[-1].stride * (kind == "conv3d")

    def __call__(self, window: Sequence[list[FeatureMap]]) -> list[FeatureMap]:
        """Fuses the feature maps of frames in temporal order. Without learned layers, it averages them."""
        levels = list(zip(*window, strict=True))
        if not len(self.motions):
            return [sum(frames[1:], frames[0]) / len(frames) for frames in levels]
        return [motion(frames) for motion, frames in zip(self.motions, levels, strict=True)]
