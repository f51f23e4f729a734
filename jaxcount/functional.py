"""The parts of `jaxcount.fit` as pure functions, for a training loop of your own.

Images are NHWC floats in 0..1. Density maps are (images, rows, columns, classes), in objects per cell; a target's
cell is 4x4 pixels. Weights and results have a leading ensemble axis.
"""

import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from pydantic import BaseModel, ValidationError

from jaxcount.arguments import build_argument_error, check_booleans, parse_path
from jaxcount.array_arguments import check_arrays, check_key, check_pixel_dtype, parse_integers, parse_numbers
from jaxcount.config import plugins
from jaxcount.config.model import ModelConfig, Weights, format_validation_error
from jaxcount.config.plugins import register_plugin
from jaxcount.config.training import LOSSES, TrainConfig
from jaxcount.conversion import pretrained
from jaxcount.conversion.checkpoints import read_pretrained_model
from jaxcount.data.sample import STRIDE, get_density_shape
from jaxcount.errors import JaxcountError
from jaxcount.evaluation.metrics import compute_count_errors
from jaxcount.inference.apply import is_in_pixel_range
from jaxcount.input_pipeline.packing import PackedDataset
from jaxcount.input_pipeline.sampling import CropSampler, Example
from jaxcount.input_pipeline.targets import render_positions
from jaxcount.models.functional_model import FunctionalModel, get_functional_model
from jaxcount.runtime import platform
from jaxcount.tasks.supervised_loss import SupervisedLoss
from jaxcount.training import losses
from jaxcount.training.gradients import Losses, compute_gradients, sum_losses

__all__ = [
    "EnsembleState",
    "FunctionalModel",
    "Losses",
    "augment",
    "compute_metrics",
    "create_model",
    "eval_step",
    "init",
    "load_weights",
    "losses",
    "register_plugin",
    "render_density",
    "train_step",
]

type _Array = Array | np.ndarray
type LossTerm = str | Callable[[Array, Array], Array]
"""A built-in loss's name, or a function from (predicted, target) maps to one value per image."""
type Loss = LossTerm | Mapping[Any, float] | None
"""One term, a mapping from terms to their weights, or None for the default mixture of `fit`."""
type _LossWeights = tuple[tuple[str, float], ...]


class EnsembleState(NamedTuple):
    """A pytree whose arrays all have a leading ensemble axis."""

    parameters: Weights
    statistics: Weights
    """The variables without gradients, such as batch-norm statistics."""
    optimizer_state: optax.OptState

    @property
    def weights(self) -> Weights:
        return self.parameters | self.statistics


class EvalResult(NamedTuple):
    density: Array
    """(members, images, rows, columns, classes), at the decoder's stride or at 4 if that is finer."""
    counts: Array
    """(members, images, classes)"""
    losses: Losses | None
    """None without targets."""


def create_model(
    backbone: str | Callable[..., Any] = "mobilenetv4", decoder: str | Callable[..., Any] = "pyramid", **settings: Any
) -> FunctionalModel:
    """Returns a hashable description of a network, which holds no weights.

    Args:
        backbone, decoder: A built-in name, a `module:Name`, or an NNX module class.
        settings: The other network settings of `fit`, such as `output`, and `channels`, the number of classes.
    """
    backbone, decoder = map(_get_name, (backbone, decoder))
    return get_functional_model(_validate_settings(ModelConfig, backbone=backbone, decoder=decoder, **settings))


def load_weights(source: str | os.PathLike[str]) -> Weights:
    """Returns weights for `init`, from a pretrained backbone's name, a run directory or a checkpoint file."""
    path = parse_path("source", source)
    if isinstance(source, str) and source in pretrained.REPOSITORIES:
        path = pretrained.fetch_backbone_weights(source)
    return read_pretrained_model(path).weights


def init(
    model: FunctionalModel,
    optimizer: optax.GradientTransformation,
    seeds: int | Sequence[int] = 1,
    weights: Weights | None = None,
) -> EnsembleState:
    """Returns the state of an untrained ensemble.

    Args:
        seeds: The members' seeds, or their number, which stands for `range(seeds)`.
        weights: Initial values of any of the model's weights, with a leading axis that is cycled over the members.
            The other weights are random.
    """
    _check_types(model=model, optimizer=optimizer)
    seed_list = parse_integers(range(seeds) if isinstance(seeds, int | np.integer) else seeds)
    if not seed_list or min(seed_list) < 0 or max(seed_list) >= 2**32:
        raise build_argument_error("seeds", "a positive integer or a sequence of 32-bit unsigned integers", seeds)
    if not isinstance(weights, Mapping | None):
        raise build_argument_error("weights", "a dictionary of arrays, such as load_weights returns", weights)
    given = {}
    for name, members in (weights or {}).items():
        check_arrays(**{f"weights[{name!r}]": members})
        if members.shape[1:] != model.shapes.get(name):
            expected = f"(members, *{model.shapes[name]})" if name in model.shapes else "no such weight"
            raise JaxcountError(f"weights[{name!r}] has the shape {members.shape}, but the model has {expected}")
        given[name] = members[np.arange(len(seed_list)) % len(members)]
    variables = jax.device_put(model.init_variables(seed_list, given))
    parameters = {name: value for name, value in variables.items() if name in model.parameters}
    statistics = {name: value for name, value in variables.items() if name in model.statistics}
    return EnsembleState(parameters, statistics, jax.jit(jax.vmap(optimizer.init))(parameters))


def train_step(
    model: FunctionalModel,
    optimizer: optax.GradientTransformation,
    state: EnsembleState,
    key: Array,
    images: _Array,
    targets: _Array,
    loss: Loss = None,
    *,
    backbone_norm: str = "batch",
) -> tuple[EnsembleState, Losses]:
    """Runs one optimizer step of every member, under `jax.jit` and `jax.vmap`.

    As in `fit`, the gradient is that of the loss summed over the batch.

    Args:
        key: For dropout. Each member gets its own split of it.
        images: (images, height, width, 3), with sides that are multiples of `model.extents.multiple`. The activations
            have their dtype.
        targets: (images, height / 4, width / 4, classes). If both have a leading ensemble axis, each member gets
            its own batch.
        backbone_norm: "stored" keeps a pretrained backbone in evaluation mode.

    Returns:
        The new state, and the mean losses per image before the update, each of shape (members,).
    """
    _check_types(optimizer=optimizer)
    check_arrays(targets=targets)
    check_key(key)
    batch = _validate_batch(model, state, images, targets)
    _validate_settings(TrainConfig, backbone_norm=backbone_norm)
    return _run_train_step(model, optimizer, _resolve_loss(model, loss), backbone_norm, state, key, batch)


def eval_step(
    model: FunctionalModel, state: EnsembleState, images: _Array, targets: _Array | None = None, loss: Loss = None
) -> EvalResult:
    """Applies every member in evaluation mode, under `jax.jit` and `jax.vmap`. The arguments are `train_step`'s."""
    batch = _validate_batch(model, state, images, targets)
    return _run_eval_step(model, _resolve_loss(model, loss), state.weights, batch)


def render_density(points: Any, image_size: tuple[int, int], kernel_width: float = 4.0) -> np.ndarray:
    """Returns the target of one image and class, of shape (rows, columns, 1), which sums to `len(points)`.

    Args:
        points: (n, 2) as x, y in pixels. A point outside the image counts at its border.
        image_size: The height and width.
        kernel_width: The standard deviation of each point's Gaussian, in pixels.
    """
    points = parse_numbers("points", points)
    points = points if points.size else np.empty((0, 2))
    if points.shape[1:] != (2,) or not np.isfinite(points).all():
        raise JaxcountError(f"points must be finite and of shape (n, 2); their shape is {points.shape}")
    sides = parse_integers(image_size)
    if len(sides) != 2 or min(sides) < 1:
        raise build_argument_error("image_size", "two positive integers, (height, width)", image_size)
    if not isinstance(kernel_width, numbers.Real) or not 0 <= kernel_width < math.inf:
        raise build_argument_error("kernel_width", "a non-negative number", kernel_width)
    return render_positions(points[:, ::-1], (sides[0], sides[1]), float(kernel_width))[..., None]


def augment(
    key: Array,
    images: _Array,
    targets: _Array,
    crop: int | tuple[int, int] | None = None,
    *,
    flip: bool = True,
    zoom: float = 1,
    brightness: float = 0,
    contrast: float = 0,
    color: float = 0,
) -> tuple[Array, Array]:
    """Crops, flips and recolors each image at random, and moves its target with it, under `jax.jit`.

    Args:
        images: (images, height, width, 3), as uint8 or as floats in 0..1, which are rounded to 8 bits.
        targets: (images, rows, columns, classes), at stride 4.
        crop: The side, or the height and width, of the result: multiples of 4. The default is the whole image.
        flip, zoom, brightness, contrast, color: As in `fit`, where the last is `colour`.

    Returns:
        Float32 images in 0..1, and their targets. Outside the source image, both are zero. A float image with
        a value outside -1..2, such as one in 0..255, becomes NaN, because traced code cannot raise an error.
    """
    check_key(key)
    check_arrays(images=images, targets=targets)
    check_booleans(flip=flip)
    check_pixel_dtype(images)
    if np.ndim(images) != 4 or images.shape[-1] != 3 or targets.shape[:-1] != (len(images), *_get_map_shape(images)):
        raise JaxcountError(f"images {images.shape} and targets {targets.shape} must be NHWC, at strides 1 and 4")
    size = np.multiply(targets.shape[1:3], STRIDE) if crop is None else crop
    sides = parse_integers(size if np.iterable(size) else (size, size))
    if len(sides) != 2 or any(side < 1 or side % STRIDE for side in sides):
        raise build_argument_error("crop", f"a positive multiple of {STRIDE}, or a pair of them", crop)
    height, width = sides
    _validate_settings(TrainConfig, zoom=zoom, brightness=brightness, contrast=contrast, colour=color)
    return _sample_crops(CropSampler((height, width), flip, zoom, brightness, contrast, color), key, images, targets)


def compute_metrics(counts: _Array, true_counts: _Array) -> dict[str, np.ndarray]:
    """Returns each member's `mae`, `rmse`, `bias` and contest `score`, over all images and classes.

    Args:
        counts: (members, *true_counts.shape), such as `EvalResult.counts`.
    """
    predicted, true = parse_numbers("counts", counts), parse_numbers("true_counts", true_counts)
    if not predicted.size or predicted.shape[1:] != true.shape:
        raise JaxcountError(f"counts {predicted.shape} must be (members, *true_counts {true.shape}), and not empty")
    members: list[Any] = [compute_count_errors(member.ravel(), true.ravel()) for member in predicted]
    return {name: np.array([member[name] for member in members]) for name in members[0] if name != "n"}


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run_train_step(
    model: FunctionalModel,
    optimizer: optax.GradientTransformation,
    loss_weights: _LossWeights,
    backbone_norm: str,
    state: EnsembleState,
    key: Array,
    batch: Example,
) -> tuple[EnsembleState, Losses]:
    def update_member(state: EnsembleState, key: Array, batch: Example) -> tuple[EnsembleState, Losses]:
        loss_function = SupervisedLoss(tuple(dict(loss_weights)), batch.image.dtype)
        loss_sums, gradients, statistics = compute_gradients(
            model,
            lambda network: sum_losses(loss_function(network, batch), dict(loss_weights)),
            state.parameters,
            state.statistics,
            key,
            backbone_norm=backbone_norm,
        )
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.parameters)
        parameters: Any = optax.apply_updates(state.parameters, updates)
        return EnsembleState(parameters, statistics, optimizer_state), _average_losses(loss_sums, batch)

    keys = jax.random.split(key, len(next(iter(state.parameters.values()))))
    with platform.use_lowerings("float32"), plugins.wrap_plugin_errors(*model.config.plugin_names):
        return jax.vmap(update_member, (0, 0, _get_batch_axis(model, batch)))(state, keys, batch)


@partial(jax.jit, static_argnums=(0, 1))
def _run_eval_step(model: FunctionalModel, loss_weights: _LossWeights, weights: Weights, batch: Example) -> EvalResult:
    def evaluate_member(weights: Weights, batch: Example) -> EvalResult:
        network, mean_losses = model.build_network(weights), None
        features = network.encode(batch.image)
        prediction = network.decode(features)
        if batch.density is not None:
            loss_function = SupervisedLoss(tuple(dict(loss_weights)), batch.image.dtype)
            terms = loss_function.compute_terms(network, features, prediction, batch)
            mean_losses = _average_losses(sum_losses(terms, dict(loss_weights)), batch)
        density = prediction.pool_density(batch.image.shape[-3] // STRIDE)
        return EvalResult(density, density.sum((1, 2)), mean_losses)

    with platform.use_lowerings("float32"), plugins.wrap_plugin_errors(*model.config.plugin_names):
        return jax.vmap(evaluate_member, (0, _get_batch_axis(model, batch)))(weights, batch)


@partial(jax.jit, static_argnums=0)
def _sample_crops(sampler: CropSampler, key: Array, images: Array, targets: Array) -> tuple[Array, Array]:
    pixels = images if images.dtype == jnp.uint8 else jnp.round(255 * images.clip(0, 1))
    dataset = PackedDataset.from_arrays(pixels, targets.astype(jnp.float32), sampler.shape[1])
    with platform.use_lowerings("float32"):
        batch = jax.vmap(partial(sampler, dataset))(jnp.arange(len(images)), jax.random.split(key, len(images)))
    is_valid = True if images.dtype == jnp.uint8 else is_in_pixel_range(images)[:, None, None, None]
    return jnp.where(is_valid, batch.image, jnp.nan), batch.density


def _average_losses(loss_sums: Losses, batch: Example) -> Losses:
    return jax.tree.map(lambda total: total / len(batch.image), loss_sums)


def _get_name(plugin: object) -> str:
    return plugin if isinstance(plugin, str) else register_plugin(plugin)


def _get_map_shape(images: _Array) -> tuple[int, int]:
    return get_density_shape((images.shape[-3], images.shape[-2]))


def _get_image_rank(model: FunctionalModel) -> int:
    """A video model's images have a frame axis after the batch axis."""
    return 4 + (model.config.frames > 1)


def _get_batch_axis(model: FunctionalModel, batch: Example) -> int | None:
    return 0 if batch.image.ndim > _get_image_rank(model) else None


def _validate_settings[Config: BaseModel](config_type: type[Config], **settings: Any) -> Config:
    try:
        return config_type(**settings)
    except ValidationError as error:
        raise JaxcountError(format_validation_error(error)) from None


def _resolve_loss(model: FunctionalModel, loss: Loss) -> _LossWeights:
    """Returns hashable pairs of name and weight. A patch gate adds its own term, as in `fit`."""
    defaults = TrainConfig(patch_gate=model.config.patch_gate).loss_weights
    if loss is None:
        return tuple(defaults.items())
    terms = list(loss.items()) if isinstance(loss, Mapping) else [(loss, 1)]
    if not all(
        (isinstance(term, str) or callable(term)) and isinstance(weight, numbers.Real) for term, weight in terms
    ):
        raise build_argument_error("loss", "a name, a function, or a dictionary from those to constant weights", loss)
    weights = {_get_name(term): float(weight) for term, weight in terms}
    known = {*LOSSES, *defaults} - {"bayes"} - (set() if model.config.output == "zero-inflated" else {"zip"})
    if not weights or not all(name in known or plugins.is_plugin_name(name) for name in weights):
        raise JaxcountError(f"loss must use functions or, for this model, {', '.join(sorted(known))}; not {loss!r}")
    return tuple(({name: defaults[name] for name in defaults if name not in LOSSES} | weights).items())


def _check_types(**values: object) -> None:
    """Checks the arguments named `model`, `optimizer` and `state`."""
    expected = {
        "model": (FunctionalModel, "the result of create_model"),
        "optimizer": (optax.GradientTransformation, "an Optax optimizer such as optax.adamw(1e-3)"),
        "state": (EnsembleState, "the result of init or train_step"),
    }
    for name, value in values.items():
        if not isinstance(value, expected[name][0]):
            raise build_argument_error(name, expected[name][1], value)


def _validate_batch(model: FunctionalModel, state: EnsembleState, images: Any, targets: Any) -> Example:
    _check_types(model=model, state=state)
    check_arrays(images=images, **({} if targets is None else {"targets": targets}))
    if {name: members.shape[1:] for name, members in state.weights.items()} != model.shapes:
        raise JaxcountError("state does not have the weights of this model; create it with init(model, ...)")
    shape, multiple, rank = np.shape(images), model.extents.multiple, _get_image_rank(model)
    if len(shape) not in (rank, rank + 1) or shape[-1] != 3 or shape[-3] % multiple or shape[-2] % multiple:
        axes = f"images, {'frames, ' * (rank - 4)}height, width, 3"
        raise JaxcountError(f"images must be ({axes}), with sides that are multiples of {multiple}, not {shape}")
    if len(shape) > rank and shape[0] != (member_count := len(next(iter(state.parameters.values())))):
        raise JaxcountError(f"images {shape} have an ensemble axis of {shape[0]}, but state has {member_count} members")
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise JaxcountError(f"images must be floats in 0..1, not {images.dtype}; divide them by 255")
    expected = (*shape[: len(shape) - rank + 1], *_get_map_shape(images), model.config.channels)
    if targets is not None and np.shape(targets) != expected:
        raise JaxcountError(f"targets must have the shape {expected} for images {shape}, not {np.shape(targets)}")
    return Example(images, targets)
