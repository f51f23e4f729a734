"""One member's loss and gradients, shared by the trainer and `jaxcount.functional`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcount.config.model import Weights
from jaxcount.models.functional_model import get_weights


class TrainableModel(Protocol):
    """What training needs of a model. `FunctionalModel` documents the members."""

    @property
    def parameters(self) -> Collection[str]: ...
    @property
    def statistics(self) -> Collection[str]: ...
    @property
    def early_layers(self) -> Collection[str]: ...
    def build_network(self, weights: Weights) -> Any: ...


class Losses(NamedTuple):
    """The weighted sum of the loss terms, and each unweighted term by name."""

    total: Any
    terms: dict[str, Any]


def sum_losses(terms: Mapping[str, Array], loss_weights: Mapping[str, Any]) -> Losses:
    """Sums per-example `terms` over the batch, as the contest's notebooks do, and applies `loss_weights`."""
    sums = {name: term.sum() for name, term in terms.items()}
    return Losses(jnp.stack([loss_weights[name] * value for name, value in sums.items()]).sum(), sums)


def compute_gradients(
    model: TrainableModel,
    compute_losses: Callable[[Any], Losses],
    parameters: Weights,
    fixed: Weights,
    key: Array,
    axis_name: str | None = None,
    backbone_norm: str = "batch",
) -> tuple[Losses, Weights, Weights]:
    """Differentiates `compute_losses(network).total` with the network in training mode.

    Args:
        parameters: The weights to differentiate by.
        fixed: The other weights: frozen layers and batch-norm statistics.
        key, axis_name, backbone_norm: See `Network.set_training`.

    Returns:
        The losses, the gradients, and `fixed` with updated statistics.
    """

    def compute_total(parameters: Weights) -> tuple[Array, tuple[Losses, Weights]]:
        network = model.build_network(parameters | fixed)
        network.set_training(key, axis_name, backbone_norm)
        losses = compute_losses(network)
        statistics = {name: value for name, value in get_weights(network).items() if name in model.statistics}
        return losses.total, (losses, statistics)

    gradients, (losses, statistics) = jax.grad(compute_total, has_aux=True)(parameters)
    return losses, gradients, fixed | statistics
