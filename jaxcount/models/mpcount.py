"""The layers of MPCount (Peng and Chan, CVPR 2024): a memory bank and a patch classifier."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxcount import ops
from jaxcount.models.decoders.pyramid import WIDTH, Lateral
from jaxcount.models.layers import SMALL_VARIANCE_INIT, Conv, FeatureMap, Level

GATE_STRIDE = 16


class MemoryHead(nnx.Module):
    """Attends from each position to a memory bank of `memory_size` vectors, if nonzero, and projects to logits."""

    def __init__(self, width: int, memory_size: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.memory = nnx.Param(jax.random.normal(rngs.params(), (memory_size, width))) if memory_size else None
        self.out = Conv(width, outputs, 1, relu=False, kernel_init=SMALL_VARIANCE_INIT, rngs=rngs)

    def __call__(self, embedding: FeatureMap) -> tuple[FeatureMap, FeatureMap | None]:
        """Returns the logits, and the (n, h, w, memory_size) attention weights or None."""
        if self.memory is None:
            return self.out(embedding), None
        memory = self.memory[...].astype(embedding.dtype)
        attention = jax.nn.softmax(embedding @ (memory.T / memory.shape[1] ** 0.5))
        # `out` is linear, so it is applied once to the memory instead of to each position's weighted sum.
        values = memory @ self.out.kernel[0, 0].astype(memory.dtype) + self.out.bias[None].astype(memory.dtype)
        return attention @ values, attention


class PatchClassifier(nnx.Module):
    """Predicts an occupancy logit for each class and each `GATE_STRIDE` x `GATE_STRIDE` patch."""

    multiple, receptive_margin = GATE_STRIDE, GATE_STRIDE

    def __init__(self, levels: tuple[Level, ...], classes: int, rngs: nnx.Rngs) -> None:
        self.lateral = Lateral(levels, GATE_STRIDE, rngs)
        self.context = Conv(WIDTH, WIDTH, rngs=rngs)
        self.out = Conv(WIDTH, classes, 1, relu=False, kernel_init=SMALL_VARIANCE_INIT, rngs=rngs)

    def __call__(self, features: list[FeatureMap]) -> FeatureMap:
        return self.out(self.context(jax.nn.relu(self.lateral(features)))).astype(jnp.float32)


def apply_patch_gate(density: FeatureMap, is_occupied: jax.Array) -> FeatureMap:
    """Zeroes `density` in unoccupied patches. A cell larger than a patch is kept if any of its patches is occupied."""
    (n, rows, columns, class_count), density_rows = is_occupied.shape, density.shape[1]
    if density_rows <= rows:
        return density * (ops.sum_pool(is_occupied.astype(density.dtype), rows // density_rows) > 0)
    patches = density.reshape(n, rows, density_rows // rows, columns, density_rows // rows, class_count)
    return (patches * is_occupied[:, :, None, :, None]).reshape(density.shape)
