"""Losses of density maps.

Maps have the shape (images, rows, columns, classes), in objects per cell. `stride` is the side of a cell in pixels.
Each loss returns one value per image, of shape (images,).
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array

from jaxcount import ops

LOG_EPSILON = 1e-8
PIXEL_SCALE = 1000
BLOCK_SIDES = (32, 64, 128)
BAYES_SIGMA, BAYES_BACKGROUND_DISTANCE = 8.0, 32.0
"""In pixels: the standard deviation of a point's likelihood, and the distance at which the background's equals it."""


def l1_loss(predicted: Array, target: Array) -> Array:
    """Returns the sum of the cells' absolute errors."""
    error = _subtract_maps(predicted, target)
    # Unlike jnp.abs, this has gradient 0 at 0, as in PyTorch.
    return _sum_cells(error * jnp.sign(error))


def squared_error_loss(predicted: Array, target: Array) -> Array:
    """Returns the sum of the cells' squared errors."""
    return _sum_cells(jnp.square(_subtract_maps(predicted, target)))


def pixel_mse_loss(predicted: Array, target: Array, stride: int) -> Array:
    """Returns MPCount's loss: the mean squared error of 1000 times the density per pixel."""
    cell_count = predicted.shape[1] * predicted.shape[2]
    return squared_error_loss(predicted, target) * (PIXEL_SCALE / stride**2) ** 2 / cell_count


def count_loss(predicted: Array, target: Array) -> Array:
    """Returns the absolute count error, summed over classes."""
    return jnp.abs(_subtract_maps(predicted, target).sum((1, 2))).sum(1)


def poisson_loss(predicted: Array, target: Array) -> Array:
    """Returns half the Poisson deviance. The mean minimizes it, whereas the median minimizes L1 and undercounts."""
    error = _subtract_maps(predicted, target)
    return _sum_cells(error + xlogy(target, target) - target * jnp.log(predicted + LOG_EPSILON))


def block_count_loss(predicted: Array, target: Array, stride: int) -> Array:
    """Returns the mean over `BLOCK_SIDES` of the L1 loss of block counts, which tolerates small displacements."""
    sizes = [max(1, side // stride) for side in BLOCK_SIDES]
    return jnp.stack([l1_loss(ops.sum_pool(predicted, size), ops.sum_pool(target, size)) for size in sizes]).mean(0)


def zero_inflated_poisson_loss(rate: Array, empty_logit: Array, target: Array) -> Array:
    """Returns the negative log-likelihood of Ma et al.'s ZIP, without its constant term.

    A fractional target is a linear mixture of the two nearest integers, so density labels need no points.
    """
    log_nonzero = jax.nn.log_sigmoid(-empty_logit) - rate
    log_zero = jnp.logaddexp(jax.nn.log_sigmoid(empty_logit), log_nonzero)
    occupancy = jnp.minimum(target, 1)
    return -_sum_cells((1 - occupancy) * log_zero + occupancy * log_nonzero + target * jnp.log(rate + LOG_EPSILON))


def bayesian_loss(predicted: Array, points: Array, stride: int) -> Array:
    """Returns Ma et al.'s Bayesian loss (2019): each point's expected count should be 1, and the background's 0.

    Args:
        points: (images, classes, n, 2) rows and columns in pixels. Padding has the coordinate -1e6.
    """
    return jax.vmap(partial(_compute_class_bayesian_loss, stride=stride), in_axes=(3, 1))(predicted, points).sum(0)


def _compute_class_bayesian_loss(predicted: Array, points: Array, stride: int) -> Array:
    image_count, *shape = predicted.shape
    centers = (jnp.indices(shape).reshape(2, 1, -1, 1) + 0.5) * stride
    squared_distances = sum(jnp.square(centers[axis] - points[:, None, :, axis]) for axis in range(2))
    nearest_distance = jnp.sqrt(jnp.min(squared_distances, axis=2, keepdims=True))
    background = jnp.square(jnp.maximum(2 * BAYES_BACKGROUND_DISTANCE - nearest_distance, 0))
    posterior = jax.nn.softmax(jnp.concatenate([squared_distances, background], axis=2) / (-2 * BAYES_SIGMA**2))
    expected_counts = jnp.einsum("ic,icn->in", predicted.reshape(image_count, -1), posterior)
    return jnp.abs(expected_counts - jnp.pad(points[..., 0] >= 0, ((0, 0), (0, 1)))).sum(1)


def _subtract_maps(predicted: Array, target: Array) -> Array:
    if predicted.shape != target.shape:
        raise ValueError(f"predicted has the shape {predicted.shape}, but target has {target.shape}")
    return predicted - target


def _sum_cells(values: Array) -> Array:
    return values.sum((1, 2, 3))
