"""Evaluates a network's first layers in horizontal bands, so that their large activations stay in the CPU cache."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcount.runtime import platform

FeatureMap = Float[Array, "_n _h _w _c"]

PIXELS_PER_BAND = 2**16


def apply_in_bands(layers: Callable[[FeatureMap], FeatureMap], x: FeatureMap, stride: int) -> FeatureMap:
    """Returns `layers(x)`, computed band by band for a large input on a CPU.

    Args:
        layers: A function whose receptive field covers at most an output's own row of cells and the row above.
        stride: The total stride of `layers`.
    """
    if platform.has_symbolic_shape(x) or x.shape[1] * x.shape[2] < 4 * PIXELS_PER_BAND:
        return layers(x)
    return lax.platform_dependent(x, cpu=partial(_scan_bands, layers, stride), default=layers)


def _scan_bands(layers: Callable[[FeatureMap], FeatureMap], stride: int, x: FeatureMap) -> FeatureMap:
    output = jax.eval_shape(layers, x)
    row_count = output.shape[1]
    band_count = -(-row_count // max(8, PIXELS_PER_BAND // (stride * x.shape[2])))
    band_height = -(-row_count // band_count)
    if band_height == row_count:
        return layers(x)

    def write_band(index: Array, y: Array) -> Array:
        # Each band has one extra row of context above, which is discarded. The first uses the image's padding instead.
        top = jnp.minimum(index * band_height, row_count - band_height)
        start = jnp.maximum(top - 1, 0)
        band = layers(lax.dynamic_slice_in_dim(x, start * stride, (band_height + 1) * stride, axis=1))
        return lax.dynamic_update_slice_in_dim(y, lax.dynamic_slice_in_dim(band, top - start, band_height, 1), top, 1)

    return lax.fori_loop(0, band_count, write_band, jnp.zeros(output.shape, output.dtype))
