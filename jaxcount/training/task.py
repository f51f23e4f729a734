"""The interface between a training method and `run_training`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import optax

from jaxcount.config.model import Weights
from jaxcount.config.training import TrainConfig
from jaxcount.input_pipeline.loading import DataLoader
from jaxcount.runs.manifest import RunManifest
from jaxcount.training.evaluator import Evaluator
from jaxcount.training.gradients import TrainableModel
from jaxcount.training.sharding import plan_sharding
from jaxcount.training.trainer import LossFunction, Sampler, Trainer


@dataclass(frozen=True)
class TrainResult:
    """The outcome of `run_training`."""

    manifest: RunManifest
    weights: Weights
    """With a leading ensemble axis. Empty if the run was already complete."""
    start_step: int
    metrics: Sequence[dict[str, Any]] = ()
    """The rows of `metrics.jsonl`."""
    calibration_deadline: float = np.inf
    """A `time.monotonic` value."""
    validation_counts: Sequence[float] = ()
    """The calibrated totals of the first calibration samples, for the report."""

    @property
    def step_count(self) -> int:
        """The steps taken, which are fewer than planned if `minutes` ran out."""
        return self.manifest.training["steps_taken"]


class TrainingTask(ABC):
    """A training method applied to data. Constructing one is cheap: weights and batches are created on demand."""

    config: TrainConfig
    """Resolved: no setting is "auto"."""
    manifest: RunManifest
    """The run before training. A stored run is resumed only if it matches."""
    model: TrainableModel
    sampler: Sampler
    loss_function: LossFunction
    pixels_per_example: int
    """The network's input pixels for one example, which determine the microbatch size."""
    member_configs: Sequence[TrainConfig] = ()
    """Configs that differ only in hyperparameters, whose seeds form one ensemble. Empty for `config` alone."""

    @property
    @abstractmethod
    def example_count(self) -> int:
        """The number of examples in one shard of the loader."""

    @cached_property
    def evaluator(self) -> Evaluator | None:
        return None

    @abstractmethod
    def init_weights(self) -> Weights:
        """Returns the initial weights, with a leading ensemble axis."""

    @abstractmethod
    def build_loader(self, trainer: Trainer, weights: Weights) -> tuple[Trainer, DataLoader]:
        """Returns the trainer, or a faster equivalent for `weights`, and the loader of its data."""

    @abstractmethod
    def finalize_run(self, result: TrainResult) -> TrainResult:
        """Returns the final manifest and weights. They are saved unless the manifest's status is still "training"."""

    def log_start(self, preset: str) -> None:  # noqa: B027
        """Logs what is about to be trained."""

    def write_reports(self, result: TrainResult, run_name: str, directory: Path) -> None:  # noqa: B027
        """Writes any files that are saved together with the finalized `result`."""

    def build_trainer(self, optimizer: optax.GradientTransformation | None = None) -> Trainer:
        sharding = plan_sharding(self.config.seeds, self.config.batch_size, self.pixels_per_example)
        return Trainer(
            self.config, self.model, self.loss_function, self.sampler, self.example_count, sharding, optimizer
        )
