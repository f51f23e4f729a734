"""The static options of a convolution, and the steps that its lowerings share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxcount.ops.pooling import PoolResult


class ConvOptions(NamedTuple):
    """The epilogue is the fused bias, ReLU and max-pool. A tap is the view of the input that one kernel entry reads."""

    stride: int
    dilation: int
    relu: bool = False
    pool: bool = False
    """Whether the output is a `PoolResult`."""
    use_bfloat16: bool = False
    """Whether matmuls round their operands to bfloat16."""

    def get_padding(self, kernel_size: int) -> int:
        return self.dilation * (kernel_size // 2)

    def cast_operand(self, x: Array) -> Array:
        return x.astype(jnp.bfloat16) if self.use_bfloat16 else x

    def matmul(self, a: Array, b: Array) -> Array:
        """Returns `a @ b`. With bfloat16 operands, it accumulates in float32."""
        output_dtype = jnp.float32 if self.use_bfloat16 else None
        return jnp.matmul(self.cast_operand(a), self.cast_operand(b), preferred_element_type=output_dtype)

    def apply_epilogue(self, y: Array, bias: Array) -> Any:
        if self.pool:  # Pooling commutes with the bias and ReLU, and leaves them a quarter of the elements.
            y, argmax = PoolResult.from_input(y)
            return PoolResult(self._replace(pool=False).apply_epilogue(y, bias), argmax)
        y = y + jnp.broadcast_to(bias, y.shape)
        return jnp.maximum(y, 0) if self.relu else y

    def backpropagate_relu(self, dy: Array, y: Array) -> Array:
        """Returns the cotangent of the ReLU's input, from its output `y` and that output's cotangent `dy`."""
        return jnp.where(y > 0, dy, 0) if self.relu else dy

    def backpropagate_epilogue(self, dy: Array, y: Any, x: Array) -> Array:
        """Returns the cotangent of the convolution of `x` before the epilogue."""
        if not self.pool:
            return self.backpropagate_relu(dy, y)
        height, width = (-(-side // self.stride) for side in x.shape[1:3])
        return PoolResult(self.backpropagate_relu(dy, y.values), y.argmax).unpool(height, width)

    def pad_input(self, x: Array, kernel_size: int) -> Array:
        """Zero-pads axes 1 and 2 of an array of rank 3 or 4."""
        padding = (self.get_padding(kernel_size),) * 2
        # Without the barrier, every tap repeats the bounds check for each pixel.
        return lax.optimization_barrier(jnp.pad(x, ((0, 0), padding, padding, (0, 0))[: x.ndim]))

    def slice_axis_taps(self, padded: Array, kernel_size: int, axis: int) -> list[Array]:
        """Returns `kernel_size` taps along `axis`, each of the output's length."""
        length = padded.shape[axis] - 2 * self.get_padding(kernel_size)
        starts = range(0, kernel_size * self.dilation, self.dilation)
        return [lax.slice_in_dim(padded, start, start + length, self.stride, axis) for start in starts]

    def slice_taps(self, padded: Array, kernel_size: int) -> list[Array]:
        """Returns `kernel_size**2` taps in row-major order."""
        rows = self.slice_axis_taps(padded, kernel_size, axis=1)
        return [tap for row in rows for tap in self.slice_axis_taps(row, kernel_size, axis=2)]
