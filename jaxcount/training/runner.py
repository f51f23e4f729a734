"""The run lifecycle that every training method shares."""

import hashlib
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from jaxcount.config import plugins
from jaxcount.config.model import Weights
from jaxcount.config.options import RunOptions
from jaxcount.config.training import TrainConfig
from jaxcount.errors import JaxcountError
from jaxcount.input_pipeline.loading import DataLoader
from jaxcount.runs.directory import RunDirectory
from jaxcount.runs.manifest import TENSORBOARD, RunManifest
from jaxcount.runs.provenance import CUSTOM_OPTIMIZER, list_differences
from jaxcount.runs.transaction import list_checkpoints
from jaxcount.runtime import hosts
from jaxcount.training.evaluator import Evaluator
from jaxcount.training.monitoring import StepRecord, open_monitor
from jaxcount.training.task import TrainingTask, TrainResult
from jaxcount.training.time_budget import TimeBudget, check_step_memory, estimate_total_steps
from jaxcount.training.trainer import Trainer, TrainState

log = logging.getLogger(__name__)

SECONDS_PER_CALL = 2.0
"""The target duration of one `Trainer.run_steps` call, which bounds the latency of Ctrl-C."""
MIN_CHECKPOINT_INTERVAL_SECONDS = 60.0
MAX_CHECKPOINT_TIME_FRACTION = 0.05
SELECTION_METRICS = {"validation": "member_mae", "training-loss": "training_loss"}
"""The per-member metric that each value of `keep` minimizes."""


class BestMembers(NamedTuple):
    """Each member's best weights so far, empty with `keep="last"`. The field names are checkpoint keys."""

    weights: Weights
    errors: np.ndarray

    def update(self, weights: Weights, errors: np.ndarray) -> "BestMembers":
        is_better = errors < self.errors

        def select_members(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(is_better.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        return BestMembers(jax.tree.map(select_members, weights, self.weights), select_members(errors, self.errors))


def run_training(
    task: TrainingTask, directory: RunDirectory, options: RunOptions, budget: TimeBudget | None = None
) -> TrainResult:
    """Trains `task`, from its checkpoint if `options.resume` finds one, and saves the run.

    Args:
        directory: Locked by the caller before it reads any data, so that a conflict is reported at once.
        budget: The step count and deadlines. By default they follow from the run length in `task.config`.
    """
    # Find the run to resume.
    config, trainer, manifest = task.config, task.build_trainer(options.optimizer), task.manifest
    if options.optimizer:
        manifest = manifest.update_training(**{CUSTOM_OPTIMIZER: _hash_optimizer(trainer, task.init_weights())})
    _check_hosts_agree(manifest)
    stored = directory.find_resumable_run(manifest, options.overwrite) if options.resume else None
    if stored and stored.training.get("steps_taken") == stored.training["steps"]:
        log.info("%s is already complete.", directory.root)
        return TrainResult(stored, {}, start_step=stored.training["steps"])

    # Load the data, and plan the schedule.
    task.log_start(options.preset)
    evaluator = task.evaluator
    weights = directory.restore_weights(task.init_weights()) if stored else task.init_weights()
    trainer, loader = task.build_loader(trainer, weights)
    state = trainer.init_state(weights, task.member_configs)
    trainer.trace_step(state, loader.data)  # Before any write, so that a faulty plugin leaves no run to overwrite.
    check_step_memory(trainer, state, loader, manifest.training["geometry"]["crop"])
    budget = budget or estimate_total_steps(trainer, state, loader, evaluator, options.start_time)
    total_steps = stored.training["steps"] if stored else budget.total_steps
    manifest = manifest.update_training(steps=total_steps)
    if evaluator:
        manifest = manifest.model_copy(update={"blank_contrast": evaluator.manifest.blank_contrast})
        evaluator = evaluator.limit_monitored_samples(budget.max_monitored_samples)
    if not stored:
        directory.start_run(manifest)

    # Restore the checkpoint, if there is one.
    state = trainer.sharding.gather_members(state)
    best = BestMembers({} if config.keep == "last" else state.weights, np.full(config.seeds, np.inf))
    start_step, (state, best) = directory.restore_checkpoint((state, best))
    state, rows = trainer.sharding.shard_members(state), directory.read_metrics(start_step)
    clock_origin = time.monotonic() - (rows[-1].get("elapsed_seconds", 0) if rows else 0)

    # Train, returning to the host every few seconds to evaluate, save and report.
    evaluation_steps = _list_evaluation_steps(config, loader.schedule.example_count, total_steps)
    step, steps_per_call, checkpoint_time, is_timed_out = start_step, 1, -math.inf, False
    tensorboard_directory = directory.path / TENSORBOARD if options.tensorboard else None
    callbacks, variant_count = options.callbacks if hosts.is_primary_host() else (), len(task.member_configs)
    with open_monitor(start_step, total_steps, callbacks, tensorboard_directory, variant_count) as report_step:
        while step < total_steps and not is_timed_out:
            next_evaluation = min(each for each in evaluation_steps if each > step)
            stop_step = min(step + steps_per_call, loader.select_shard(step, total_steps), next_evaluation)
            call_time = time.monotonic()
            state, losses = trainer.run_steps(state, loader.data, step, stop_step, total_steps)
            _check_finite("loss", [losses.total], stop_step, trainer, directory)
            seconds_per_step = hosts.broadcast_json((time.monotonic() - call_time) / (stop_step - step))
            step, steps_per_call = stop_step, max(1, round(SECONDS_PER_CALL / seconds_per_step))

            validation: dict[str, Any] = {}
            if step == next_evaluation:
                weights = trainer.sharding.gather_members(state.weights)
                _check_finite("weights", list(weights.values()), step, trainer, directory)
                validation = _evaluate_members(trainer, state, weights, loader, evaluator)
                if errors := validation.get(SELECTION_METRICS.get(config.keep, "")):
                    best = best.update(weights, np.array(errors))
            record = StepRecord(
                step=step,
                total_steps=total_steps,
                elapsed_seconds=time.monotonic() - clock_origin,
                learning_rate=trainer.get_learning_rate(step - 1, total_steps),
                loss=float(losses.total.mean()),
                member_loss=losses.total.tolist(),
                loss_terms={name: values.tolist() for name, values in losses.terms.items()},
                validation=validation,
            )
            rows.append(record.to_json())
            directory.write_metrics(rows)

            next_call_seconds = seconds_per_step * min(steps_per_call, total_steps - step)
            is_timed_out = hosts.broadcast_json(time.monotonic() + next_call_seconds > budget.training_deadline)
            if is_timed_out or step == next_evaluation or hosts.broadcast_json(time.monotonic() > checkpoint_time):
                save_time, host_state = time.monotonic(), trainer.sharding.gather_members(state)
                _check_finite("weights", list(host_state.weights.values()), step, trainer, directory)
                directory.save_checkpoint(step, host_state.weights, (host_state, best))
                interval = (time.monotonic() - save_time) / MAX_CHECKPOINT_TIME_FRACTION
                checkpoint_time = time.monotonic() + max(MIN_CHECKPOINT_INTERVAL_SECONDS, interval)
            report_step(record, seconds_per_step, step == next_evaluation)
    if step < total_steps:
        hint = " The run is usable; --resume completes it." if list_checkpoints(directory.path) else ""
        log.warning("Time ran out at step %d of %d.%s", step, total_steps, hint)

    # Finalize and save.
    has_best = hosts.broadcast_json(config.keep != "last" and bool(np.isfinite(best.errors).all()))
    weights = best.weights if has_best else trainer.sharding.gather_members(state.weights)
    manifest = manifest.update_training(steps_taken=step)
    result = task.finalize_run(TrainResult(manifest, weights, start_step, rows, budget.calibration_deadline))
    if result.manifest.status != "training":
        write_reports = partial(task.write_reports, result, directory.root.resolve().name)
        directory.save_run(result.manifest, result.weights, step < total_steps, write_reports)
    return replace(result, manifest=_broadcast_manifest(result.manifest))


def _broadcast_manifest(manifest: RunManifest) -> RunManifest:
    return RunManifest.model_validate_json(hosts.broadcast_json(manifest.model_dump_json()))


def _check_hosts_agree(manifest: RunManifest) -> None:
    if differences := list_differences(_broadcast_manifest(manifest), manifest):
        raise JaxcountError(f"every host must train the same run, but on host 0 {'; '.join(differences)}")


def _hash_optimizer(trainer: Trainer, weights: Weights) -> str:
    """Hashes the traced program of the custom optimizer, which contains its hyperparameters and schedule."""
    optimizer: Any = trainer.optimizer
    parameters = {
        name: jax.ShapeDtypeStruct(members.shape[1:], members.dtype)
        for name, members in trainer.init_state(weights).parameters.items()
    }
    with plugins.wrap_plugin_errors("optimizer"):
        program = jax.make_jaxpr(lambda tree: optimizer.update(tree, optimizer.init(tree), tree))(parameters)
    return hashlib.sha256(str([*_describe_operations(program.jaxpr), program.consts]).encode()).hexdigest()[:16]


def _describe_operations(jaxpr: Jaxpr) -> Iterator[str]:
    """Yields each primitive with its literals. `str(jaxpr)` would also depend on the state of JAX's tracing cache."""
    for equation in jaxpr.eqns:
        literals = [np.asarray(operand.val).tolist() for operand in equation.invars if isinstance(operand, Literal)]
        yield f"{equation.primitive.name} {literals}"
        for nested in jaxprs_in_params(equation.params):
            yield from _describe_operations(nested)


def _list_evaluation_steps(config: TrainConfig, example_count: int, total_steps: int) -> set[int]:
    steps_per_epoch = example_count / config.batch_size
    interval = max(1, steps_per_epoch if config.evaluations == "epoch" else total_steps / config.evaluations)
    indices = range(1, math.ceil(total_steps / interval) + 1)
    return {min(total_steps, math.ceil(round(interval * index, 6))) for index in indices} | {total_steps}


def _evaluate_members(
    trainer: Trainer, state: TrainState, weights: Weights, loader: DataLoader, evaluator: Evaluator | None
) -> dict[str, Any]:
    metrics = evaluator.compute_metrics(weights) if evaluator else {}
    if trainer.config.keep == "training-loss":
        shard_losses = [trainer.compute_mean_loss(state, shard) for shard in loader.iterate_shards()]
        metrics["training_loss"] = np.mean(shard_losses, axis=0).tolist()
    return metrics


def _check_finite(name: str, arrays: list[np.ndarray], step: int, trainer: Trainer, directory: RunDirectory) -> None:
    """Applies to the weights too, because a gradient can overflow while the loss is finite."""
    if all(np.isfinite(array).all() for array in arrays):
        return
    rate = "the learning rate" if trainer.optimizer else f"--learning-rate (now {trainer.config.learning_rate:g})"
    checkpoints = list_checkpoints(directory.path)
    outcome = f"The last finite checkpoint, {checkpoints[-1]}, is kept." if checkpoints else "There is no checkpoint."
    raise JaxcountError(
        f"{directory.root}: the {name} stopped being finite by step {step}: training diverged. "
        f"Lower {rate} or the loss weights. {outcome}"
    )
