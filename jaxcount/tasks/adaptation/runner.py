"""Cross-validates an adaptation, and saves the final fit only if it shows a gain."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from jaxcount.config.model import Architecture
from jaxcount.config.options import RunOptions
from jaxcount.conversion.checkpoints import PretrainedModel
from jaxcount.data import read_datasets
from jaxcount.errors import JaxcountError
from jaxcount.inference import loading
from jaxcount.inference.counter import Counter
from jaxcount.runs.directory import RunDirectory
from jaxcount.runs.manifest import Calibration
from jaxcount.runs.provenance import compute_content_digest
from jaxcount.tasks.adaptation import cross_validation
from jaxcount.tasks.adaptation.data import AdaptationData, build_adaptation_data
from jaxcount.tasks.adaptation.evaluator import AdaptationEvaluator, FoldScores, MemberAdaptation
from jaxcount.tasks.adaptation.task import AdaptationTask
from jaxcount.training.initialization import InitialWeights, resolve_config
from jaxcount.training.monitoring import enable_progress_logging
from jaxcount.training.runner import run_training
from jaxcount.training.task import TrainResult
from jaxcount.training.time_budget import TimeBudget

log = logging.getLogger(__name__)

STRENGTHS = (0.25, 0.5, 1.0)
"""The candidate multipliers of the trained update. The last is the default."""


@dataclass(frozen=True)
class AdaptResult:
    """An adapted run.

    Attributes:
        layers: The names of the adapted layers.
        new_photos: The number of new images that cross-validation scored.
        control_photos: The number of held-out control images on which the drift was measured.
        strength: The multiplier of the update that cross-validation selected.
        seeds: The errors and drift of each member.
    """

    run: Path
    steps: int
    calibration: Calibration
    classes: dict[str, Calibration]
    layers: list[str]
    new_photos: int
    control_photos: int
    strength: float
    seeds: list[MemberAdaptation]

    def to_json(self) -> dict[str, Any]:
        return to_jsonable_python(self)


@enable_progress_logging()
def adapt_run(run: Path, options: RunOptions, control_paths: Sequence[str], new_class: str | None) -> AdaptResult:
    """Adapts `run` to `options.data`. Writes `options.output_directory` only if cross-validation shows a gain."""
    output_directory = options.output_directory
    if output_directory.resolve().is_relative_to(run.resolve()) or run.resolve().is_relative_to(
        output_directory.resolve()
    ):
        raise JaxcountError(f"--out '{output_directory}' must not equal, contain or be inside the source run '{run}'")
    with RunDirectory.lock(output_directory, options.overwrite, hint="--overwrite") as directory:
        source = loading.load_counter(run, allow_code=options.allow_code)
        if not (datasets := read_datasets(options.data)):
            raise JaxcountError("data is empty: pass a path, or samples as [(image, points), ...]")
        split_seed = options.load_config().split_seed
        data = build_adaptation_data(source.manifest, datasets, control_paths, new_class, split_seed)
        task = _build_task(run, source, options, data, [dataset.name for dataset in datasets])
        evaluator = AdaptationEvaluator(source, task.manifest, data)
        budget = task.estimate_budget(data.fold_count, options.start_time)

        # A new class has no source prediction to interpolate with.
        strengths = STRENGTHS if data.classes == source.manifest.classes else (1.0,)
        strength, scores = _cross_validate(task, evaluator, data, options, strengths, budget.total_steps)
        before, after = map(evaluator.compute_errors, (evaluator.source_counts, scores.counts))
        regional_gains = evaluator.source_regional_errors - scores.regional_errors
        if not cross_validation.is_gain_shown(before - after, regional_gains, data.groups[data.scored_indices]):
            raise _build_no_gain_error(task, output_directory, "cross-validated", before, after)

        log.info("Training on all %d new images, at strength %g.", len(data.samples), strength)
        result = _train_unsaved(task, options, budget)
        log.info("Adapted %s.", ", ".join(task.layers))
        weights = task.interpolate_weights(result.weights, strength)
        manifest, training_counts = evaluator.build_manifest(weights, scores.counts, strength)
        # The folds validate the procedure, but the final fit is a separate optimization, which can still fail.
        if (training_errors := evaluator.compute_errors(training_counts)).mean() >= before.mean():
            raise _build_no_gain_error(task, output_directory, "training", before, training_errors)

        manifest = manifest.update_training(
            steps=budget.total_steps, steps_taken=result.step_count, edited_layers=task.layers
        )
        directory.start_run(task.manifest.update_training(steps=budget.total_steps))
        directory.write_metrics(list(result.metrics))
        directory.save_run(manifest, weights)
    metrics = manifest.metrics["adaptation"]
    return AdaptResult(
        run=output_directory,
        steps=result.step_count,
        calibration=manifest.calibration,
        classes=dict(zip(manifest.classes, manifest.calibrations, strict=True)),
        layers=task.layers,
        **metrics | {"seeds": [MemberAdaptation(**member) for member in metrics["seeds"]]},
    )


def _build_task(
    run: Path, source: Counter, options: RunOptions, data: AdaptationData, data_names: Sequence[str]
) -> AdaptationTask:
    parent = source.manifest
    inherited = {
        "seeds": source.member_count,
        "precision": parent.training.get("recipe", {}).get("precision", "float32"),
    }
    config = options.load_config((run, inherited))
    if "bayes" in config.loss_weights:
        raise JaxcountError("adapt trains on density maps, so it cannot use the Bayesian loss")
    architecture = parent.model.model_dump(include=set(Architecture.model_fields))
    config = config.model_copy(update=architecture | {"classes": data.classes})
    initial = InitialWeights(str(run), PretrainedModel(parent, source.weights))
    resolved = resolve_config(config, data.samples, initial, preprocessing=parent.view)
    digest = compute_content_digest(data.samples)
    manifest = resolved.build_manifest(data_names, data.samples, [], digest, parent, parent.selective)
    return AdaptationTask(resolved, manifest, source, data)


def _train_unsaved(task: AdaptationTask, options: RunOptions, budget: TimeBudget) -> TrainResult:
    with RunDirectory.create_temporary(options.output_directory) as directory:
        return run_training(task, directory, options, budget)


def _cross_validate(
    task: AdaptationTask,
    evaluator: AdaptationEvaluator,
    data: AdaptationData,
    options: RunOptions,
    strengths: Sequence[float],
    total_steps: int,
) -> tuple[float, FoldScores]:
    """Returns the one of `strengths` that the regional errors select, and the scored images' held-out scores."""
    folds, groups = data.folds[data.scored_indices], data.groups[data.scored_indices]
    counts, errors = np.empty((len(strengths), *evaluator.source_counts.shape)), np.empty((len(strengths), len(folds)))
    for fold in range(data.fold_count):
        is_training = data.folds != fold
        log.info("Fold %d of %d: training on %d new images.", fold + 1, data.fold_count, is_training.sum())
        budget = TimeBudget(math.ceil(total_steps * is_training.mean()))  # As many epochs as the final fit.
        result = _train_unsaved(task.select_subset(is_training), replace(options, callbacks=()), budget)
        for index, strength in enumerate(strengths):
            scores = evaluator.score_fold(task.interpolate_weights(result.weights, strength), fold)
            counts[index, folds == fold], errors[index, folds == fold] = scores
    best_index, image_indices = cross_validation.select_strengths(errors.T, folds, groups)
    selection = image_indices, np.arange(len(folds))
    return strengths[best_index], FoldScores(counts[selection], errors[selection])


def _build_no_gain_error(
    task: AdaptationTask, output_directory: Path, error_kind: str, before: np.ndarray, after: np.ndarray
) -> JaxcountError:
    data_names, run = ", ".join(task.manifest.training["data"]), task.config.init
    return JaxcountError(
        f"{data_names}: adaptation shows no significant gain on {len(before)} new images ({error_kind} "
        f"MAE {after.mean():.2f}, against {before.mean():.2f} for {run}), so {output_directory} was not written. "
        f"Keep using {run}, or label more images and run adapt again"
    )
