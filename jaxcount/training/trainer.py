"""The sharded training step of an ensemble: sampler, loss function, gradients, optimizer and moving average."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxcount.config import plugins
from jaxcount.config.model import Weights
from jaxcount.config.training import TrainConfig
from jaxcount.input_pipeline.sampling import Sampler
from jaxcount.runtime import devices, hosts, platform
from jaxcount.training.gradients import Losses, TrainableModel, compute_gradients, sum_losses
from jaxcount.training.optimizer import build_optimizer, compute_rate_fraction
from jaxcount.training.sharding import BATCH_AXIS, ShardingPlan

LossTerms = dict[str, Array]
"""Unweighted losses by name, each of shape (batch,)."""
LossFunction = Callable[[Any, Any], LossTerms]
"""Maps (network, batch) to loss terms."""

DROPOUT_STREAM = 2**31 - 2
"""Folded into an example's key, to separate the network's randomness from the sampler's."""


class TrainState(NamedTuple):
    """Every array has a leading ensemble axis. The field names are checkpoint keys."""

    seed: Array
    dials: dict[str, Any]
    """The hyperparameters in which members may differ: the optimizer's rates and the loss weights."""
    parameters: Weights
    fixed: Weights
    """The weights without gradients: frozen layers and batch-norm statistics."""
    optimiser: optax.OptState
    average: Weights
    """The moving average of `parameters`, or empty."""

    @property
    def weights(self) -> Weights:
        """The weights for prediction."""
        return self.fixed | self.parameters | self.average


Carry = tuple[TrainState, Losses]
"""The state, and each member's losses summed over the steps so far."""


@dataclass(frozen=True)
class Trainer:
    """Hashable, so that equal trainers share compiled programs."""

    config: TrainConfig
    """Resolved: no setting is "auto"."""
    model: TrainableModel
    loss_function: LossFunction
    sampler: Sampler
    example_count: int
    """The number of examples in the data on the devices."""
    sharding: ShardingPlan
    optimizer: optax.GradientTransformation | None = None
    """Replaces the built-in optimizer, including its schedule, clipping and weight decay."""

    def init_state(self, weights: Weights, variants: Sequence[TrainConfig] = ()) -> TrainState:
        """Returns the sharded state before the first step.

        Args:
            weights: Initial weights with a leading ensemble axis.
            variants: Configs that differ from the trainer's only in hyperparameters. The members are then the
                seeds of each variant in turn.
        """
        model, config = self.model, self.config
        members = [(variant, variant.seed + k) for variant in variants or [config] for k in range(variant.seeds)]
        hyperparams = {
            name: np.array([variant.hyperparams.get(name, 0) for variant, _ in members], np.float32)
            for name in config.hyperparams
        }
        frozen_layers = {"early": model.early_layers, "backbone": ("backbone",)}.get(config.freeze, ())
        frozen_prefixes = tuple(f"{layer}." for layer in frozen_layers)
        trainable = {name for name in model.parameters if not f"{name}.".startswith(frozen_prefixes)}
        parameters = {name: value for name, value in weights.items() if name in trainable}
        optimizer = self.optimizer or build_optimizer(config, config.hyperparams, 0)
        with plugins.wrap_plugin_errors(*self._plugin_names):
            optimizer_state = jax.jit(jax.vmap(optimizer.init))(parameters)
        return self.sharding.shard_members(
            TrainState(
                seed=np.array([seed for _, seed in members], np.uint32),  # type: ignore[arg-type]
                dials=hyperparams,
                parameters=parameters,
                fixed={name: value for name, value in weights.items() if name not in trainable},
                optimiser=optimizer_state,
                average=parameters if config.averaging else {},
            )
        )

    def replicate_data(self, data: Any) -> Any:
        """Copies `data` to every device."""
        return self.sharding.replicate_data(data)

    def run_steps(
        self, state: TrainState, data: Any, start_step: int, stop_step: int, total_steps: int
    ) -> tuple[TrainState, Losses]:
        """Runs optimizer steps in `range(start_step, stop_step)`.

        Args:
            total_steps: Length of the learning-rate schedule.

        Returns:
            The updated state and the mean per-example losses, as NumPy arrays of shape (member_count,).
        """
        carry = self._init_carry(state)
        hosts.all_gather_json()
        for program, arguments in self._iterate_calls(data, start_step, stop_step, total_steps):
            carry = program(self, carry, *arguments)
        return carry[0], jax.tree.map(
            lambda total: total / (stop_step - start_step), self.sharding.gather_members(carry[1])
        )

    def run_dry_steps(
        self, state: TrainState, data: Any, terms: Collection[str], step_count: int
    ) -> tuple[TrainState, np.ndarray]:
        """Runs steps at learning rate 0, with weight 1 on the loss `terms` and 0 on the others.

        Returns:
            The state, whose optimizer moments describe the gradients, and the mean loss of shape (member_count,).
        """
        hyperparams = {name: np.full(self.config.seeds, name in terms, np.float32) for name in state.dials}
        state = state._replace(dials=self.sharding.shard_members(hyperparams))
        state, losses = self.run_steps(state, data, 0, step_count, step_count)
        return state, losses.total

    def get_learning_rate(self, step: int, total_steps: int) -> float | None:
        """Returns the decoder's learning rate at the zero-based `step`, or None with a custom `optimizer`."""
        if self.optimizer:
            return None
        return self.config.learning_rate * float(compute_rate_fraction(self.config, step, total_steps))

    def compute_mean_loss(self, state: TrainState, data: Any) -> np.ndarray:
        """Returns each member's mean loss in evaluation mode, with a fixed augmentation of every example."""
        hosts.all_gather_json()
        return self.sharding.gather_members(self._compute_dataset_loss(state, data)) / self.example_count

    def trace_step(self, state: TrainState, data: Any) -> jax.stages.Traced:
        """Traces the step, which raises any error in a plugin. `run_steps` reuses the trace."""
        program, arguments = next(self._iterate_calls(data, 0, 1, 1))
        return program.trace(self, self._init_carry(state), *arguments)

    def measure_scratch_bytes(self, state: TrainState, data: Any) -> int:
        """Compiles the step, and returns its temporary memory per device, excluding the state and the data."""
        analysis = self.trace_step(state, data).lower().compile().memory_analysis()
        return getattr(analysis, "temp_size_in_bytes", 0)

    def run_single_step(self, carry: Carry, data: Any, step: Array | int, total_steps: Array | int) -> Carry:
        """One step of all members, as a pure function."""
        return self._map_members(self._update_member, carry, data, total_steps, step)

    def _run_step_loop(self, carry: Carry, data: Any, start_step: int, stop_step: int, total_steps: int) -> Carry:
        """The loop is inside the map over members, so that a member's state stays in the CPU cache."""

        def run_member(data: Any, start_step: Array, stop_step: Array, total_steps: Array, carry: Carry) -> Carry:
            return lax.fori_loop(start_step, stop_step, partial(self._update_member, data, total_steps), carry)

        return self._map_members(run_member, carry, data, start_step, stop_step, total_steps)

    def _iterate_calls(self, data: Any, start_step: int, stop_step: int, total_steps: int) -> Iterator[tuple[Any, Any]]:
        """Yields one compiled loop, or else single steps, which are dispatched without waiting for the device."""
        if devices.has_fast_while_loop():
            yield jax.jit(Trainer._run_step_loop, static_argnums=0), (data, start_step, stop_step, total_steps)
        else:
            program = jax.jit(Trainer.run_single_step, static_argnums=0)
            yield from ((program, (data, step, total_steps)) for step in range(start_step, stop_step))

    def _init_carry(self, state: TrainState) -> Carry:
        return state, self.sharding.shard_members(self._create_zero_losses(self.config.seeds))

    def _create_zero_losses(self, *shape: int) -> Losses:
        return Losses(
            np.zeros(shape, np.float32), {name: np.zeros(shape, np.float32) for name in self.config.loss_weights}
        )

    @property
    def _plugin_names(self) -> list[str]:
        return [*self.config.plugin_names, *(["optimizer"] if self.optimizer else [])]

    def _compute_losses(self, hyperparams: dict[str, Any], batch: Any, network: Any) -> Losses:
        total, terms = sum_losses(self.loss_function(network, batch), hyperparams)
        return Losses(total, {name: terms.get(name, jnp.zeros(())) for name in self.config.loss_weights})

    @partial(jax.jit, static_argnums=0)
    def _compute_dataset_loss(self, state: TrainState, data: Any) -> Array:
        def compute_member_loss(data: Any, state: TrainState) -> Array:
            def compute_example_loss(index: Array) -> Array:
                batch = jax.tree.map(lambda x: x[None], self.sampler(data, index, jax.random.key(index)))
                losses = self._compute_losses(state.dials, batch, self.model.build_network(state.weights))
                return jnp.where(index < self.example_count, losses.total, 0)

            return lax.psum(
                lax.map(compute_example_loss, self._get_local_indices(self.example_count)).sum(), BATCH_AXIS
            )

        return self._map_members(compute_member_loss, state, data)

    def _get_local_indices(self, count: int) -> Array:
        """Returns this device's slice of `range(count)`. The last device's may exceed `count`."""
        length = -(-count // self.sharding.mesh.shape[BATCH_AXIS])
        return lax.axis_index(BATCH_AXIS) * length + jnp.arange(length)

    def _map_members(self, function: Callable[..., Any], members: Any, *shared: Any) -> Any:
        """Calls `function(*shared, member)` under `jax.vmap`, on as many members at a time as fit a device."""

        def map_local_members(local_members: Any, *shared: Any) -> Any:
            return lax.map(partial(function, *shared), local_members, batch_size=self.sharding.members_per_microbatch)

        with platform.use_lowerings(self.config.precision), plugins.wrap_plugin_errors(*self._plugin_names):
            return self.sharding.map_devices(map_local_members, members, *shared)

    def _update_member(self, data: Any, total_steps: Array, step: Array, carry: Carry) -> Carry:
        config, (state, loss_sums) = self.config, carry

        def accumulate_microbatch(carry: tuple, microbatch: tuple[Array, Array]) -> tuple[tuple, None]:
            (totals, fixed), (indices, keys) = carry, microbatch
            compute_losses = partial(
                self._compute_losses, state.dials, jax.vmap(partial(self.sampler, data))(indices, keys)
            )
            key = jax.random.fold_in(keys[0], DROPOUT_STREAM)
            losses, gradients, fixed = compute_gradients(
                self.model, compute_losses, state.parameters, fixed, key, BATCH_AXIS, config.backbone_norm
            )
            return (optax.tree.add(totals, (losses, gradients)), fixed), None

        zeros = self._create_zero_losses(), optax.tree.zeros_like(state.parameters)
        microbatches = self._sample_microbatches(state.seed, step)
        (totals, fixed), _ = lax.scan(accumulate_microbatch, (zeros, state.fixed), microbatches)
        # One all-reduce of one vector, because CPU devices synchronize once for each reduced array.
        flat_totals, unravel = ravel_pytree(totals)
        losses, gradients = unravel(lax.psum(flat_totals, BATCH_AXIS))

        rate_fraction = compute_rate_fraction(config, step, total_steps)
        optimizer = self.optimizer or build_optimizer(config, state.dials, rate_fraction)
        updates, optimizer_state = optimizer.update(gradients, state.optimiser, state.parameters)
        parameters: Any = optax.apply_updates(state.parameters, updates)
        average: Any = state.average
        if config.averaging:
            horizon = jnp.clip(config.averaging * total_steps, 1, step + 1)
            average = optax.incremental_update(parameters, average, 1 / horizon)
        loss_sums = jax.tree.map(lambda total, loss: total + loss / config.batch_size, loss_sums, losses)
        return TrainState(state.seed, state.dials, parameters, fixed, optimizer_state, average), loss_sums

    def _sample_microbatches(self, seed: Array, step: Array) -> tuple[Array, Array]:
        """Returns this device's example indices and keys, of shape (microbatch_count, microbatch_size).

        They depend only on `seed` and `step`.
        """
        batch_size = self.config.batch_size
        order_key, example_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), 2**31 - 1))
        positions = step * batch_size + self._get_local_indices(batch_size)
        epochs, offsets = jnp.divmod(positions, self.example_count)

        def shuffle_epoch(epoch: Array) -> Array:
            return jax.random.permutation(jax.random.fold_in(order_key, epoch), self.example_count)

        orders = jax.vmap(shuffle_epoch)(epochs[0] + jnp.arange(batch_size // self.example_count + 2))
        indices = orders[epochs - epochs[0], offsets]
        keys = jax.vmap(partial(jax.random.fold_in, example_key))(positions)
        return indices.reshape(-1, self.sharding.microbatch_size), keys.reshape(-1, self.sharding.microbatch_size)
