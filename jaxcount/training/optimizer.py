"""The built-in Optax optimizers and their learning-rate schedule."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxcount.config.model import Weights
from jaxcount.config.training import TrainConfig

MUON_UPDATE_RMS = 0.2
"""That of Adam's updates, so that one learning rate suits both."""


def compute_rate_fraction(config: TrainConfig, step: Array | int, total_steps: Array | int) -> Array:
    """Returns the fraction of the peak learning rate at `step`: a linear warmup, then a cosine decay.

    The schedule is over `step / total_steps`, so that `total_steps` can be chosen after compilation.
    """
    schedule = optax.warmup_cosine_decay_schedule(0, 1, config.warmup, 1, config.final_rate_share)
    return jnp.asarray(schedule((step + 0.5) / total_steps))


def build_optimizer(
    config: TrainConfig, hyperparams: dict[str, Any], rate_fraction: Array | float
) -> optax.GradientTransformation:
    """Returns one member's optimizer for one step. The structure of its state is stored in checkpoints."""

    def mask_kernels(weights: Weights) -> dict[str, bool]:
        return {name: name.endswith("kernel") for name in weights}

    def mask_backbone(weights: Weights) -> dict[str, bool]:
        return {name: name.startswith("backbone.") for name in weights}

    if config.optimizer == "adam":
        transforms = optax.add_decayed_weights(hyperparams["weight_decay"]), optax.scale_by_adam()
    else:
        direction = _build_muon() if config.optimizer == "muon" else optax.scale_by_adam(b2=0.99)
        transforms = direction, optax.add_decayed_weights(hyperparams["weight_decay"], mask_kernels)
    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        *transforms,
        optax.masked(optax.scale(hyperparams["backbone_rate_share"]), mask_backbone),
        optax.scale_by_learning_rate(rate_fraction * hyperparams["learning_rate"]),
    )


def _build_muon() -> optax.GradientTransformation:
    """Returns Muon (Jordan et al., 2024) for kernels that mix channels, and Adam for the other parameters."""

    def label_weights(weights: Weights) -> dict[str, str]:
        return {
            name: "muon" if name.endswith("kernel") and min(value.shape[-2:]) >= 16 else "adam"
            for name, value in weights.items()
        }

    def get_dimension_numbers(weights: Weights) -> Weights:
        return jax.tree.map(
            lambda kernel: optax.contrib.MuonDimensionNumbers(tuple(range(kernel.ndim - 1)), kernel.ndim - 1),
            weights,
        )

    # Optax exposes this scaling only as `muon(consistent_rms=...)`, whose state has other checkpoint keys.
    def scale_update(update: Array, _: Array | None) -> Array:
        return update * (MUON_UPDATE_RMS * math.sqrt(max(update.size // update.shape[-1], update.shape[-1])))

    muon = optax.chain(
        optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=get_dimension_numbers),
        optax.stateless_with_tree_map(scale_update),
    )
    return optax.partition({"muon": muon, "adam": optax.scale_by_adam(b2=0.99)}, label_weights)
