"""Normalization over the channel axis."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcount.runtime import platform


def rms_normalize(x: Float[Array, "n h w c"], epsilon: float) -> Float[Array, "n h w c"]:
    """Returns `x / sqrt(mean(x**2) + epsilon)`, with the mean over each pixel's channels."""
    # On a CPU the mean is a library call, which is ten times slower if the surrounding arithmetic is fused into it.
    barrier = (lambda y: y) if platform.has_symbolic_shape(x) else lax.optimization_barrier
    x = barrier(x)
    return x * barrier(lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon))
