"""The loss functions of supervised counting: on labeled crops, and on MPCount's two views of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from jaxcount import ops
from jaxcount.config import plugins
from jaxcount.input_pipeline.packing import PackedDataset
from jaxcount.input_pipeline.sampling import LUMA_WEIGHTS, Example, Sampler
from jaxcount.models import mpcount
from jaxcount.models.network import Network, Prediction
from jaxcount.training import losses
from jaxcount.training.trainer import LossTerms

MIN_OCCUPIED_COUNT = 0.01
"""A patch with a larger count is labeled as occupied."""
FLOW_UNIT = 8
"""The velocity, in pixels per frame, that an output of 1 from the flow head represents."""
JITTER_LIMITS = (0.5, 0.2, 0.2, 0.1)
"""Of brightness, contrast, saturation and hue."""
SHARPENING_GAIN, MAX_CONTENT_ERROR, CHANNEL_DROPOUT_RATE = 4, 0.5, 0.5


@dataclass(frozen=True)
class SupervisedLoss:
    """Computes the built-in and plugin losses in `names`, with activations of `dtype`."""

    names: tuple[str, ...]
    dtype: jnp.dtype

    def __call__(self, network: Network, batch: Example) -> LossTerms:
        features = network.encode(batch.image.astype(self.dtype))
        return self.compute_terms(network, features, network.decode(features), batch)

    def compute_terms(
        self,
        network: Network,
        features: list[Array],
        prediction: Prediction,
        batch: Example,
        is_uncertain: Array | bool = False,
    ) -> LossTerms:
        """A patch gate passes the patches that are labeled as occupied, and those marked by `is_uncertain`."""
        density, rate, empty_logit, occupied_logit, _ = prediction
        target = ops.change_stride(batch.density, density.shape[1])
        scale, stride = network.config.density_scale, batch.image.shape[-3] // density.shape[1]
        terms: dict[str, Callable[[], Array]] = {
            "l1": lambda: scale * losses.l1_loss(density, target),
            "mse": lambda: scale**2 * losses.squared_error_loss(density, target),
            "pixel_mse": lambda: losses.pixel_mse_loss(density, target, stride),
            "poisson": lambda: losses.poisson_loss(density, target),
            "count": lambda: losses.count_loss(density, target),
            "blocks": lambda: losses.block_count_loss(density, target, stride),
            "zip": lambda: losses.zero_inflated_poisson_loss(_require_input(rate), _require_input(empty_logit), target),
            "bayes": lambda: losses.bayesian_loss(density, _require_input(batch.points), stride),
            "flow": lambda: _compute_flow_loss(network, features, batch),
        }
        if occupied_logit is not None:
            is_occupied = ops.change_stride(batch.density, occupied_logit.shape[1]) > MIN_OCCUPIED_COUNT
            density = mpcount.apply_patch_gate(density, is_occupied | is_uncertain)
            terms["patch"] = lambda: optax.sigmoid_binary_cross_entropy(occupied_logit, is_occupied).mean((1, 2, 3))
        return {
            name: _compute_plugin_loss(name, density, target) if plugins.is_plugin_name(name) else terms[name]()
            for name in self.names
        }


def _compute_flow_loss(network: Network, features: list[Array], batch: Example) -> Array:
    """Returns the L1 error of each cell's velocity, weighted by its true density."""
    assert network.flow is not None
    velocity = network.flow(features).astype(jnp.float32)
    density = ops.change_stride(batch.density.sum(-1, keepdims=True), velocity.shape[1])
    weighted_flow = ops.change_stride(_require_input(batch.weighted_flow), velocity.shape[1])
    return losses.l1_loss(velocity * density, weighted_flow / FLOW_UNIT)


def _compute_plugin_loss(name: str, predicted: Array, target: Array) -> Array:
    with plugins.wrap_plugin_errors(name):
        loss = plugins.load_plugin(name)
        values = (loss() if isinstance(loss, type) else loss)(predicted, target)
        if jnp.shape(values) != predicted.shape[:1]:
            raise ValueError(f"it must return one value for each image, not the shape {jnp.shape(values)}")
        return values


def _require_input(value: Array | None) -> Array:
    if value is None:
        raise ValueError('the zip loss needs output = "zero-inflated", and the bayes and flow losses need points')
    return value


class TwoViewExample(NamedTuple):
    example: Example
    second_image: Array
    dropout_key: Array


@dataclass(frozen=True)
class TwoViewSampler:
    """Adds a second view to each example of `sampler`."""

    sampler: Sampler

    def __call__(self, dataset: PackedDataset, index: Array, key: Array) -> TwoViewExample:
        example = self.sampler(dataset, index, key)
        view_key, dropout_key = jax.random.split(jax.random.fold_in(key, 3))
        return TwoViewExample(example, sample_second_view(example.image, view_key), dropout_key)


@dataclass(frozen=True)
class TwoViewLoss:
    """The supervised losses summed over both views, and the mean squared difference of their attention."""

    supervised: SupervisedLoss
    with_consistency: bool

    def __call__(self, network: Network, batch: TwoViewExample) -> LossTerms:
        images = jnp.concatenate([batch.example.image, batch.second_image])
        both_views = jax.tree.map(_repeat_batch, batch.example)._replace(image=images)
        features = network.encode(images.astype(self.supervised.dtype))
        embedding = network.embed(features)
        if network.config.error_mask:
            keep_rate, shape = 1 - CHANNEL_DROPOUT_RATE, (2, embedding.shape[-1])
            is_kept = jax.vmap(lambda key: jax.random.bernoulli(key, keep_rate, shape), out_axes=1)(batch.dropout_key)
            dropout = is_kept.reshape(len(embedding), 1, 1, -1) / keep_rate
            embedding *= (_repeat_batch(compute_content_mask(*jnp.split(embedding, 2))) * dropout).astype(
                embedding.dtype
            )
        prediction = network.apply_head(embedding, features)

        gate = prediction.occupied_logit
        is_uncertain = gate is not None and _repeat_batch(jnp.not_equal(*jnp.split(gate > 0, 2)))
        terms = self.supervised.compute_terms(network, features, prediction, both_views, is_uncertain)
        terms = {name: term.reshape(2, -1).sum(0) for name, term in terms.items()}
        if self.with_consistency and prediction.attention is not None:
            difference = jnp.subtract(*jnp.split(prediction.attention.astype(jnp.float32), 2))
            terms["consistency"] = jnp.square(difference).mean((1, 2, 3))
        return terms


def compute_content_mask(first: Array, second: Array) -> Array:
    """Returns where two NHWC embeddings differ by less than `MAX_CONTENT_ERROR` after instance normalization."""
    first, second = (jax.nn.standardize(lax.stop_gradient(x).astype(jnp.float32), (1, 2)) for x in (first, second))
    return jnp.abs(first - second) < MAX_CONTENT_ERROR


def sample_second_view(image: Array, key: Array) -> Array:
    """Applies color jitter with probability 0.8, and blur and sharpening with 0.5 each, alike to all frames."""
    shape, (choice_key, jitter_key) = image.shape, jax.random.split(key)
    is_jittered, is_blurred, is_sharpened = jax.random.bernoulli(choice_key, jnp.array([0.8, 0.5, 0.5]))
    jitter = is_jittered * jnp.array(JITTER_LIMITS) * jax.random.uniform(jitter_key, (4,), minval=-1)
    brightness, contrast, saturation, hue = jitter

    # The hue is rotated about the gray axis, by Rodrigues' formula.
    angle, gray = 2 * jnp.pi * hue, jnp.outer(jnp.array(LUMA_WEIGHTS), jnp.ones(3))
    cross_product = jnp.cross(jnp.eye(3), jnp.full((3, 3), 3**-0.5))
    rotation = jnp.cos(angle) * jnp.eye(3) + jnp.sin(angle) * cross_product + (1 - jnp.cos(angle)) / 3
    color_matrix = (gray + (1 + saturation) * (jnp.eye(3) - gray)) @ rotation * (1 + contrast)
    image = (1 + brightness) * (image.reshape(-1, *shape[-3:]) @ color_matrix - contrast * image.mean())
    # The two filters are additive to first order.
    detail_gain = is_sharpened * SHARPENING_GAIN * jnp.where(is_blurred, 0.25, 1) - is_blurred
    image += detail_gain * (image - _blur_images(image))
    return image.clip(0, 1).reshape(shape)


def _blur_images(images: Array) -> Array:
    x = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    x = x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]
    return (x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:]) / 16


def _repeat_batch(x: Array) -> Array:
    return jnp.concatenate([x, x])
