"""`Counter.density` as a pure, differentiable function of the weights and the images."""

import itertools
import math
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxcount import ops
from jaxcount.arguments import build_argument_error, check_booleans, parse_scale
from jaxcount.array_arguments import check_pixel_dtype
from jaxcount.config.model import ModelConfig, Weights
from jaxcount.data import ImageSource
from jaxcount.data.decoding import select_reduction_factor
from jaxcount.data.sample import STRIDE
from jaxcount.errors import JaxcountError
from jaxcount.inference.blocks import apply_block_thresholds
from jaxcount.inference.counter import compute_working_size
from jaxcount.inference.flags import DENOISE_BLOCK_SIZE, MAX_COLOR_RANGE
from jaxcount.inference.forward import decode_density, map_members
from jaxcount.inference.programs import get_model_spec
from jaxcount.inference.scale_selection import describe_scale_options, is_scale_ambiguous
from jaxcount.inference.tiling import plan_tiles
from jaxcount.models.network import Network
from jaxcount.runs.manifest import RunManifest
from jaxcount.runtime import platform
from jaxcount.runtime.platform import Precision

MAX_VALUE_OVERSHOOT = 1.0
"""How far a value may lie outside 0..1, as after added noise. Beyond it the image has another normalization."""

type Taps = tuple[np.ndarray, np.ndarray]
"""A sparse linear map along one axis: input indices and their weights, each of shape (outputs, taps)."""


class ApplyFunction(Protocol):
    def __call__(
        self,
        params: Weights,
        images: ArrayLike,
        *,
        scale: float | None = ...,
        per_member: bool = ...,
        per_class: bool = ...,
    ) -> jax.Array:
        """Returns calibrated density maps that sum to the images' counts. The keywords are static.

        Args:
            params: Weights with a leading ensemble axis of any length, or one member's without it.
            images: RGB of shape (N, H, W, 3), as floats in 0..1 or uint8. N may be any number of axes, or none.
            scale: As in `Counter`. Required if the images have the training images' aspect ratio but not their size.
            per_member: Whether to return a leading ensemble axis instead of the mean over it.
            per_class: Whether to return a class axis instead of the sum over it.

        Returns:
            float32 maps of shape ([members,] N, [classes,] H/4, W/4), sides rounded up. The map of a blank image is
            zero. That of an image with a value outside -1..2 is NaN, because traced code cannot raise an error.
        """
        ...


def build_apply_fn(
    manifest: RunManifest,
    weights: Weights,
    precision: Precision,
    scale: float | None,
    per_member: bool,
    per_class: bool,
) -> tuple[ApplyFunction, dict[str, jax.Array]]:
    """Returns the `ApplyFunction` of a run, with the given defaults of its keywords, and the run's parameters."""
    _check_keywords(scale, per_member, per_class)
    compute_maps = jax.jit(partial(_compute_maps, manifest, precision), static_argnums=(2, 3, 4))

    def apply_fn(
        params: Weights,
        images: ArrayLike,
        *,
        scale: float | None = scale,
        per_member: bool = per_member,
        per_class: bool = per_class,
    ) -> jax.Array:
        _check_keywords(scale, per_member, per_class)
        batch = _parse_images(images)
        size = batch.shape[-3], batch.shape[-2]
        if scale is None and is_scale_ambiguous(manifest.view, size):
            options = describe_scale_options(manifest.view, size, "scale=")
            raise JaxcountError(f"apply_fn cannot infer the scale from the content of a traced image. {options}")
        scale = manifest.view.scale * float(scale or manifest.view.get_resize_scale(size))
        resized_size = compute_working_size(ImageSource("images", None, size), scale)
        return compute_maps(_parse_params(manifest.model, params), batch, resized_size, per_member, per_class)

    return apply_fn, {name: jnp.asarray(weights[name], jnp.float32) for name in get_model_spec(manifest.model).shapes}


def is_in_pixel_range(images: jax.Array) -> jax.Array:
    """Returns whether each of the (N, H, W, 3) float `images` is within `MAX_VALUE_OVERSHOOT` of 0..1."""
    return (jnp.abs(images - 0.5) <= 0.5 + MAX_VALUE_OVERSHOOT).all((1, 2, 3))


def _check_keywords(scale: Any, per_member: Any, per_class: Any) -> None:
    if any(isinstance(value, jax.core.Tracer) for value in (scale, per_member, per_class)):
        raise JaxcountError(
            "scale, per_member and per_class determine shapes, so they cannot be traced. "
            "Pass them to get_apply_fn, or list them in jax.jit's static_argnames"
        )
    parse_scale(scale)
    check_booleans(per_member=per_member, per_class=per_class)


def _parse_images(images: Any) -> jax.Array:
    if not isinstance(images, jax.Array | np.ndarray):
        raise build_argument_error("images", "an array of shape (N, H, W, 3)", images)
    if images.ndim < 3 or images.shape[-1] != 3 or not images.size:
        raise JaxcountError(f"images must have the shape (N, H, W, 3) with no empty axis, not {images.shape}")
    check_pixel_dtype(images)
    return jnp.asarray(images)


def _parse_params(model: ModelConfig, params: Any) -> Weights:
    """Returns `params` with a leading ensemble axis."""
    if not isinstance(params, dict):
        raise build_argument_error("params", "the dictionary that get_apply_fn returns", params)
    shapes = {name: tuple(shape) for name, shape in get_model_spec(model).shapes.items()}
    ensemble_shape = None
    for name, shape in shapes.items():
        if (actual := getattr(params.get(name), "shape", None)) is None:
            raise JaxcountError(f"params has no array named {name!r}")
        if ensemble_shape is None:
            ensemble_shape = actual[:1] if len(actual) > len(shape) else ()
        if actual != ensemble_shape + shape:
            raise JaxcountError(f"params[{name!r}] must have the shape {ensemble_shape + shape}, not {actual}")
    return {name: params[name] if ensemble_shape else params[name][None] for name in shapes}


def _compute_maps(
    manifest: RunManifest,
    precision: Precision,
    params: Weights,
    images: jax.Array,
    resized_size: tuple[int, int],
    per_member: bool,
    per_class: bool,
) -> jax.Array:
    *batch_shape, height, width, _ = images.shape
    images = images.reshape(-1, height, width, 3).astype(jnp.float32) / (255 if images.dtype == np.uint8 else 1)
    is_in_range = is_in_pixel_range(images)
    images = _resize_images(images, resized_size)
    maps, stride = _run_tiles(manifest, precision, params, images)

    thresholds = [calibration.threshold for calibration in manifest.calibrations]
    maps = jax.vmap(lambda image_maps: apply_block_thresholds(image_maps, stride, thresholds), 1, 1)(maps)
    is_blank = _measure_color_range(lax.stop_gradient(images)) < manifest.blank_contrast
    factors = np.array([[calibration.factor for calibration in manifest.calibrations]], np.float32)
    gains = jnp.where(is_in_range, ~is_blank, jnp.nan).astype(jnp.float32)[:, None] * factors
    maps *= gains[None, :, :, None, None]

    maps = maps if per_class else maps.sum(2)
    maps = maps if per_member else maps.mean(0, keepdims=True)
    for axis, old_length, new_length in zip((-2, -1), resized_size, (height, width), strict=True):
        old_edges, new_edges = ops.compute_cell_edges(old_length, stride), ops.compute_cell_edges(new_length, STRIDE)
        if not np.array_equal(old_edges, new_edges):
            maps = _resample_axis(maps, axis, _compute_overlap_taps(old_edges, new_edges))
    maps = maps.reshape(len(maps), *batch_shape, *maps.shape[2:])
    return maps if per_member else maps[0]


def _run_tiles(
    manifest: RunManifest, precision: Precision, params: Weights, images: jax.Array
) -> tuple[jax.Array, int]:
    """Computes what `Engine.run` does: (members, N, classes, rows, columns) raw densities, and their stride."""
    size = images.shape[1], images.shape[2]
    rows, columns, padded_size = plan_tiles(size, manifest.view, get_model_spec(manifest.model).extents)
    images = ops.crop_or_pad(images, rows[-1].input_range.stop, columns[-1].input_range.stop)
    tiles = jnp.stack(
        [images[:, row.input_range, column.input_range] for row, column in itertools.product(rows, columns)]
    )

    def run_tile(network: Network, tile: jax.Array) -> jax.Array:
        batch = ops.crop_or_pad(jnp.concatenate([tile, tile[:, :, ::-1]]) if manifest.view.flip else tile, *padded_size)
        maps = decode_density(network, [network.backbone(batch.astype(platform.get_compute_dtype(precision)))])
        stride = padded_size[0] // maps.shape[2]
        maps = maps[..., : tile.shape[1] // stride, : tile.shape[2] // stride]
        return (maps[: len(tile)] + maps[len(tile) :, ..., ::-1]) / 2 if manifest.view.flip else maps

    # The tuned lowerings have no forward-mode derivative.
    with platform.use_lowerings(precision, tuned=False):
        tile_maps = map_members(manifest.model, lambda network: lax.map(partial(run_tile, network), tiles), params)
    stride = tiles.shape[2] // tile_maps.shape[-2]
    grid = tile_maps.reshape(len(tile_maps), len(rows), len(columns), *tile_maps.shape[2:])
    maps = jnp.block(
        [
            [grid[:, i, j, ..., row.get_cells(stride), column.get_cells(stride)] for j, column in enumerate(columns)]
            for i, row in enumerate(rows)
        ]
    )
    return maps[..., : math.ceil(size[0] / stride), : math.ceil(size[1] / stride)], stride


def _resize_images(images: jax.Array, size: tuple[int, int]) -> jax.Array:
    """Resizes as the image decoder does: a block mean, then antialiased bilinear interpolation of each axis."""
    old_size = images.shape[1:3]
    block = select_reduction_factor(old_size, size)
    if block > 1:
        images = _quantize_pixels(_average_blocks(images, block))
    for axis in (2, 1):
        if (old_length := old_size[axis - 1] / block) != size[axis - 1]:
            images = _quantize_pixels(_resample_axis(images, axis, _compute_bilinear_taps(old_length, size[axis - 1])))
    return images


def _quantize_pixels(images: jax.Array) -> jax.Array:
    """Rounds to 8 bits as Pillow does after each pass, with a straight-through derivative.

    A network is trained on rounded pixels, and its count of unrounded ones can differ by 2%.
    """
    return images + lax.stop_gradient(_round_to_levels(images) / 255 - images)


def _round_to_levels(images: jax.Array) -> jax.Array:
    return jnp.floor(images * 255 + 0.5001)  # Halves round up, despite float32 error.


def _measure_color_range(images: jax.Array) -> jax.Array:
    """Returns the statistic of the blank rule, of shape (N,), in levels of 255."""
    return (
        jnp.ptp(_round_to_levels(_average_blocks(images, DENOISE_BLOCK_SIZE)), (1, 2)).max(1).clip(max=MAX_COLOR_RANGE)
    )


def _average_blocks(images: jax.Array, block: int) -> jax.Array:
    """Returns the means of square blocks, which may be partial at the bottom and right."""
    for axis in (1, 2):
        indices = np.arange(0, images.shape[axis], block)[:, None] + np.arange(block)
        images = _resample_axis(images, axis, _normalize_taps(indices, 1.0, images.shape[axis]))
    return images


def _compute_bilinear_taps(old_length: float, new_length: int) -> Taps:
    """Returns a triangle filter, widened when it downsamples. The last input pixel may be partial."""
    step = old_length / new_length
    radius, centers = max(step, 1), (np.arange(new_length)[:, None] + 0.5) * step - 0.5
    indices = np.floor(centers - radius).astype(int) + 1 + np.arange(math.ceil(2 * radius))
    return _normalize_taps(indices, (1 - np.abs(indices - centers) / radius).clip(min=0), math.ceil(old_length))


def _normalize_taps(indices: np.ndarray, weights: np.ndarray | float, length: int) -> Taps:
    inside = weights * ((indices >= 0) & (indices < length))
    return indices.clip(0, length - 1), inside / inside.sum(1, keepdims=True)


def _compute_overlap_taps(old_edges: np.ndarray, new_edges: np.ndarray) -> Taps:
    """Returns the fraction of each old cell that lies in each new cell, which conserves the sum."""
    starts, stops = old_edges.searchsorted(new_edges[:-1], "right") - 1, old_edges.searchsorted(new_edges[1:])
    indices = starts[:, None] + np.arange((stops - starts).max())
    cells = indices.clip(max=len(old_edges) - 2)
    low, high = old_edges[cells], old_edges[cells + 1]
    overlaps = np.minimum(high, new_edges[1:, None]) - np.maximum(low, new_edges[:-1, None])
    return cells, overlaps / (high - low) * (indices < stops[:, None])


def _resample_axis(x: jax.Array, axis: int, taps: Taps) -> jax.Array:
    """Applies `taps` along `axis`, in time linear in the size of `x`."""
    indices, weights = taps
    axis %= x.ndim
    broadcast_weights = weights.astype(np.float32).reshape((1,) * axis + weights.shape + (1,) * (x.ndim - axis - 1))
    return (jnp.take(x, indices, axis, mode="clip") * broadcast_weights).sum(axis + 1)
