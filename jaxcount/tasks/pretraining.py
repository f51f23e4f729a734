"""Self-supervised pretraining: unlabeled images to a backbone for `init`."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxcount.config.model import Weights
from jaxcount.config.options import RunOptions
from jaxcount.config.training import PretrainingConfig
from jaxcount.data import Sample, sources
from jaxcount.errors import JaxcountError
from jaxcount.input_pipeline.loading import DataLoader, ShardedDataset
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runs.directory import RunDirectory
from jaxcount.runs.provenance import compute_content_digest
from jaxcount.runtime import hosts, platform
from jaxcount.tasks import pretraining_loss
from jaxcount.tasks.components import build_crop_sampler
from jaxcount.training.initialization import init_ensemble_weights, load_pretrained, resolve_config
from jaxcount.training.monitoring import enable_progress_logging
from jaxcount.training.runner import run_training
from jaxcount.training.task import TrainingTask, TrainResult
from jaxcount.training.trainer import Trainer

log = logging.getLogger(__name__)

METRIC_STEPS = 8
COLLAPSE_FRACTION = 0.02
"""A member has collapsed if the squared norm of its count vectors is below this fraction of the margin."""


@dataclass(frozen=True)
class PretrainResult:
    """A backbone in `run`. Each list has one value per member, measured after training.

    Attributes:
        agreement: The squared distance between an image's counts and the sum of its tiles' counts.
        contrast: The hinge loss on the distance to another image's counts.
        size: The squared norm of the counts.
        collapsed: Whether the member counts zero everywhere, and so is not in `run`.
    """

    run: Path
    steps: int
    resumed_from: int
    agreement: list[float]
    contrast: list[float]
    size: list[float]
    collapsed: list[bool]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"run": str(self.run)}


class PretrainingTask(TrainingTask):
    config: PretrainingConfig

    def __init__(self, options: RunOptions) -> None:
        config, self._initial = load_pretrained(options)
        images = [image for path in options.data_paths for image in sources.read_training_images(path)]
        if len(images) < 2:
            raise JaxcountError(f"{options.data_paths[0]}: pretraining contrasts images, so it needs two or more")
        samples = [Sample(image, np.empty((0, 2))) for image in images]
        resolved = resolve_config(config, samples, self._initial, crop_multiple=2)  # A crop is split into 2x2 tiles.
        self.config, self.model = resolved.config, get_functional_model(resolved.config.model)
        self.manifest = resolved.build_manifest(options.data_paths, samples, [], compute_content_digest(samples))
        self.sampler = pretraining_loss.TileSampler(
            build_crop_sampler(self.config, resolved.geometry), self.config.grey
        )
        self.loss_function = pretraining_loss.CountingLoss(
            self.config.margin, platform.get_compute_dtype(self.config.precision)
        )
        self.pixels_per_example = pretraining_loss.IMAGES_PER_EXAMPLE * math.prod(resolved.geometry.crop) // 4
        self._shards = ShardedDataset(samples, resolved.geometry, self.config)

    @property
    def example_count(self) -> int:
        return self._shards.images_per_shard

    def init_weights(self) -> Weights:
        origin, source = self._initial
        if source:  # Its decoder was trained for other outputs.
            source = source._replace(manifest=source.manifest.model_copy(update={"status": "backbone"}))
        return init_ensemble_weights(self.config, origin, source)

    def build_loader(self, trainer: Trainer, weights: Weights) -> tuple[Trainer, DataLoader]:
        self._loader = self._shards.create_loader(trainer.replicate_data)
        return trainer, self._loader

    def log_start(self, preset: str) -> None:
        config, image_count = self.config, self.manifest.training["training_images"]
        log.info("Pretraining %s from %s weights on %d images.", config.backbone, config.init, image_count)

    def finalize_run(self, result: TrainResult) -> TrainResult:
        """Measures each loss term, and keeps the backbones of the members that have not collapsed."""
        trainer = self.build_trainer()  # Without any custom optimizer, which would ignore the learning rate of 0.
        state = trainer.init_state(result.weights)
        terms = {
            name: trainer.run_dry_steps(state, self._loader.data, [name], METRIC_STEPS)[1]
            for name in self.config.loss_weights
        }
        is_collapsed = ~(terms["size"] > COLLAPSE_FRACTION * self.config.margin)
        has_failed = is_collapsed.all()
        if is_collapsed.any() and not has_failed:
            seeds = (self.config.seed + np.flatnonzero(is_collapsed)).tolist()
            log.warning("Seeds %s collapsed to zero, and are dropped.", seeds)
        metrics = {name: values.tolist() for name, values in (terms | {"collapsed": is_collapsed}).items()}
        update = {"status": "failed" if has_failed else "backbone", "metrics": metrics}
        is_kept = ~is_collapsed | has_failed
        backbone = {name: each[is_kept] for name, each in result.weights.items() if name.startswith("backbone.")}
        return replace(result, manifest=result.manifest.model_copy(update=update), weights=backbone)


@enable_progress_logging()
def pretrain_backbone(options: RunOptions) -> PretrainResult:
    """Trains or resumes the backbone in `options.output_directory`."""
    output_directory = options.output_directory
    with (
        hosts.propagate_errors(),
        RunDirectory.lock(output_directory, options.resume or options.overwrite) as directory,
    ):
        result = run_training(PretrainingTask(options), directory, options)
    if result.manifest.status == "failed":
        raise JaxcountError(
            f"{output_directory}: pretraining collapsed: the network counts zero in every image, the trivial solution. "
            "Try a lower --learning-rate, a larger --margin, or more varied images"
        )
    return PretrainResult(output_directory, result.step_count, result.start_step, **result.manifest.metrics)
