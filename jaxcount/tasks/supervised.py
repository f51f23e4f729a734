"""Supervised counting: labeled images to a calibrated run."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from pydantic_core import to_jsonable_python

from jaxcount import data
from jaxcount.config.model import Weights
from jaxcount.config.options import RunOptions
from jaxcount.config.training import TrainConfig
from jaxcount.data import Dataset, Sample, clips
from jaxcount.data.classes import format_class_names, select_classes
from jaxcount.data.splitting import split_train_validation
from jaxcount.errors import JaxcountError
from jaxcount.evaluation import submission
from jaxcount.inference import loading
from jaxcount.inference.counter import Counter
from jaxcount.input_pipeline.loading import DataLoader, ShardedDataset
from jaxcount.input_pipeline.pasting import is_fixed_view
from jaxcount.models.functional_model import get_functional_model
from jaxcount.outputs import report
from jaxcount.runs.directory import RunDirectory
from jaxcount.runs.manifest import PREVIEW, REPORT, SUBMISSION, Calibration, RunManifest
from jaxcount.runs.provenance import compute_content_digest, list_differences
from jaxcount.runtime import hosts
from jaxcount.tasks.class_selection import resolve_classes
from jaxcount.tasks.components import build_supervised_components
from jaxcount.training.evaluator import Evaluator
from jaxcount.training.feature_cache import FeatureCache
from jaxcount.training.initialization import (
    InitialWeights,
    ResolvedConfig,
    init_ensemble_weights,
    load_pretrained,
    resolve_config,
)
from jaxcount.training.monitoring import enable_progress_logging
from jaxcount.training.preview import write_preview
from jaxcount.training.runner import run_training
from jaxcount.training.task import TrainingTask, TrainResult
from jaxcount.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainSummary:
    """The result of `jaxcount train`. `submission` and `test` are set only for the synthetic demo."""

    run: Path
    steps: int
    resumed_from: int
    validation: dict[str, Any] | None
    validation_before_factor: dict[str, Any] | None
    calibration: Calibration
    classes: dict[str, Calibration]
    report: Path
    submission: Path | None = None
    test: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        fields = to_jsonable_python(self, exclude=None if self.test else {"submission", "test"})
        return fields | ({"score": self.test["score"]} if self.test else {})


@dataclass(frozen=True)
class DatasetCache:
    """What tasks on the same data share: its hash, and a frozen backbone's features."""

    content_digest: str
    features: FeatureCache

    @classmethod
    def from_samples(cls, samples: Iterable[Sample]) -> Self:
        return cls(compute_content_digest(samples), FeatureCache())


class SupervisedTask(TrainingTask):
    def __init__(
        self,
        resolved: ResolvedConfig[TrainConfig],
        manifest: RunManifest,
        initial: InitialWeights,
        training: list[Sample],
        validation: list[Sample],
        feature_cache: FeatureCache,
    ) -> None:
        self.resolved, self.manifest, self.initial = resolved, manifest, initial
        self.training, self.validation, self.feature_cache = training, validation, feature_cache
        self.config, self.geometry, self.model = (
            resolved.config,
            resolved.geometry,
            get_functional_model(resolved.config.model),
        )
        self.sampler, self.loss_function, self.pixels_per_example = build_supervised_components(
            self.config, self.geometry
        )

    @cached_property
    def _shards(self) -> ShardedDataset:
        return ShardedDataset(self.training, self.geometry, self.config)

    @property
    def example_count(self) -> int:
        return self._shards.images_per_shard

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator.from_splits(self.config, self.manifest, self.training, self.validation)

    def init_weights(self) -> Weights:
        return init_ensemble_weights(self.config, *self.initial)

    def build_loader(self, trainer: Trainer, weights: Weights) -> tuple[Trainer, DataLoader]:
        if self._shards.schedule.shard_count > 1:
            return trainer, self._shards.create_loader(trainer.replicate_data)
        trainer, packed = self.feature_cache.precompute_features(trainer, self._shards.pack_shard(0), weights)
        return trainer, DataLoader(lambda _: trainer.replicate_data(packed), self._shards.schedule)

    def finalize_run(self, result: TrainResult) -> TrainResult:
        """Calibrates on the first host, which is the one that saves the run."""
        return _calibrate_result(self.evaluator, result) if hosts.is_primary_host() else result

    def log_start(self, preset: str) -> None:
        config, classes = self.config, self.manifest.classes
        log.info(
            "Training %s + %s from %s weights (preset %s, %d seed%s) on %d images of %s%s.",
            *(config.backbone, config.decoder, config.init, preset, config.seeds, "s" * (config.seeds > 1)),
            *(len(self.training), ", ".join(self.manifest.training["data"])),
            f". This takes about {config.minutes:g} minutes" if config.minutes else "",
        )
        if len(classes) > 1:
            log.info("There are %d classes: %s.", len(classes), format_class_names(classes))
        log.info(
            "Images are resized by %.2g and cropped to %dx%d.", self.geometry.resolution, *self.geometry.crop[::-1]
        )

    def write_reports(self, result: TrainResult, run_name: str, directory: Path) -> None:
        counter, counts = Counter(result.manifest, result.weights), result.validation_counts
        if result.manifest.status == "finished" and self.validation:
            write_preview(directory / PREVIEW, counter, self.validation, self.geometry)
        samples = self.evaluator.calibration_samples[: len(counts)]
        report.write_run_report(directory / REPORT, counter, samples, counts, result.metrics, run_name)


class JointTask(SupervisedTask):
    """Trains tasks that differ only in hyperparameters and inference settings as the members of one ensemble.

    Tasks with equal hyperparameters share their members. The joint run is not saved; `split_result` gives each task's.
    """

    def __init__(self, tasks: Sequence[SupervisedTask]) -> None:
        self._tasks, first = tasks, tasks[0]
        self.member_configs = list({str(task.config.hyperparams): task.config for task in tasks}.values())
        # The joint config has all the members, and every loss term that any of them has.
        names = [name for name in TrainConfig.model_fields if name.endswith("_weight")]
        update = {name: max(getattr(task.config, name) for task in tasks) for name in names}
        config = first.config.model_copy(update=update | {"seeds": first.config.seeds * len(self.member_configs)})
        resolved = first.resolved._replace(config=config)
        super().__init__(resolved, first.manifest, first.initial, first.training, first.validation, first.feature_cache)

    def init_weights(self) -> Weights:
        weights = self._tasks[0].init_weights()
        return {name: np.concatenate([members] * len(self.member_configs)) for name, members in weights.items()}

    def finalize_run(self, result: TrainResult) -> TrainResult:
        return result

    def log_start(self, preset: str) -> None:
        """Logs nothing, because the caller has the tasks' names."""

    def split_result(self, result: TrainResult) -> Iterator[TrainResult]:
        """Yields the calibrated result of each task."""
        hyperparams = [config.hyperparams for config in self.member_configs]
        for task in self._tasks:
            start = hyperparams.index(task.config.hyperparams) * task.config.seeds
            weights = {name: members[start : start + task.config.seeds] for name, members in result.weights.items()}
            manifest = task.manifest.model_copy(update={"blank_contrast": result.manifest.blank_contrast})
            manifest = manifest.update_training(steps=result.manifest.training["steps"], steps_taken=result.step_count)
            evaluator = replace(self.evaluator, config=task.config)
            yield _calibrate_result(evaluator, replace(result, manifest=manifest, weights=weights))


@enable_progress_logging()
def train_counter(options: RunOptions) -> TrainSummary:
    """Trains or resumes the run in `options.output_directory`."""
    output_directory = options.output_directory
    with (
        hosts.propagate_errors(),
        RunDirectory.lock(output_directory, options.resume or options.overwrite) as directory,
    ):
        if not (datasets := data.read_datasets(options.data)):
            raise JaxcountError("data is empty: pass a path, or samples as [(image, points), ...]")
        result = run_training(build_supervised_task(options, datasets), directory, options)
    if (manifest := result.manifest).status == "failed":
        raise JaxcountError(
            f"{output_directory}: the run failed: its model counts zero everywhere. A ReLU output or a per-cell L1 "
            "loss can cause that; try --output softplus with --poisson-weight 1, a lower --learning-rate, or another "
            "--seed"
        )
    summary = TrainSummary(
        run=output_directory,
        steps=result.step_count,
        resumed_from=result.start_step,
        validation=manifest.metrics.get("validation"),
        validation_before_factor=manifest.metrics.get("validation_before_factor"),
        calibration=manifest.calibration,
        classes=dict(zip(manifest.classes, manifest.calibrations, strict=True)),
        report=output_directory / REPORT,
    )
    if not options.is_demo or jax.process_count() > 1:
        return summary
    path = output_directory / SUBMISSION
    submission.write_submission(loading.load_counter(output_directory, allow_code=True), datasets[0], path)
    return replace(summary, submission=path, test=dict(submission.score_submission(path, datasets[0])["pred_b"]))


def build_supervised_task(
    options: RunOptions,
    datasets: Sequence[Dataset],
    cache: DatasetCache | None = None,
) -> SupervisedTask:
    """Splits `datasets` and resolves the config."""
    config, initial = load_pretrained(options)
    training, validation = split_train_validation(datasets, config.split_seed, config.frame_span)
    selective, class_names = (
        not isinstance(config.classes, str),
        resolve_classes(config, datasets, training, validation),
    )
    if selective:
        training, validation = (
            [select_classes(sample, class_names) for sample in split] for split in (training, validation)
        )
    _check_labels(config, datasets[0].name, training)

    parent, resolution = initial.source.manifest if initial.source else None, None
    if parent and parent.status != "backbone" and parent.training:
        resolution = parent.view.get_working_scale(training[0].image.size)  # Its weights expect objects at this scale.
    cache = cache or DatasetCache.from_samples([*training, *validation])

    def build_task(**overrides: Any) -> SupervisedTask:
        requested = config.model_copy(update={"classes": class_names} | overrides)
        resolved = resolve_config(requested, training, initial, resolution=resolution)
        names = [dataset.name for dataset in datasets]
        manifest = resolved.build_manifest(names, training, validation, cache.content_digest, parent, selective)
        return SupervisedTask(resolved, manifest, initial, training, validation, cache.features)

    task = build_task()
    if options.resume and config.paste == "auto" and not task.config.paste and is_fixed_view(training):
        # A stored run of this view keeps pasting, since its checkpoint was trained that way.
        pasting_task, stored = build_task(paste=1.0), RunDirectory(options.output_directory).read_manifest()
        if stored and not list_differences(stored, pasting_task.manifest):
            return pasting_task
    return task


def broadcast_counter(run: Path) -> Counter:
    """Loads the first host's `run` on every host."""
    if hosts.is_primary_host():
        counter = loading.load_counter(run, allow_code=True)
        hosts.broadcast_json(
            [counter.manifest.model_dump_json(), {name: each.shape for name, each in counter.weights.items()}]
        )
        hosts.broadcast_arrays(counter.weights)
        return counter
    manifest_json, shapes = hosts.all_gather_json()[0]
    weights = hosts.broadcast_arrays({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    return Counter(RunManifest.model_validate_json(manifest_json), weights)


def _calibrate_result(evaluator: Evaluator, result: TrainResult) -> TrainResult:
    epochs = result.step_count * evaluator.config.batch_size / len(evaluator.training_samples)
    evaluator = replace(evaluator, manifest=result.manifest)
    manifest, weights, counts = evaluator.calibrate_ensemble(result.weights, epochs, result.calibration_deadline)
    return replace(result, manifest=manifest, weights=weights, validation_counts=counts)


def _check_labels(config: TrainConfig, data_name: str, training: Sequence[Sample]) -> None:
    if not any(sample.count for sample in training):
        raise JaxcountError(f"{data_name}: the training images have no labeled objects")
    if config.flow_weight and config.temporal in ("center", "mean"):
        log.warning("With --temporal %s the network has no motion information for the flow head.", config.temporal)
    if config.frame_span > 1 and not any(clips.has_neighbors(sample.image) for sample in training):
        raise JaxcountError(
            f"{data_name}: holds no video, which --temporal and --flow-weight need. A clip is a directory of "
            "consecutive frames, numbered 1, 2, 3 and so on"
        )
    for loss, title in (("bayes", "Bayesian"), ("flow", "flow")):
        if loss in config.loss_weights and (sample := next((each for each in training if each.points is None), None)):
            raise JaxcountError(f"the {title} loss needs points, but {sample.image.name} has only a density map")
