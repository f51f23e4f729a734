"""The training task of one fit: low-rank adapters on a subset of the new images."""

import copy
import fnmatch
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import jax
import numpy as np
import optax

from jaxcount.config.model import Weights
from jaxcount.config.training import AdaptationConfig
from jaxcount.conversion.checkpoints import PretrainedModel
from jaxcount.data import Sample
from jaxcount.errors import JaxcountError
from jaxcount.inference.counter import Counter
from jaxcount.input_pipeline import packing
from jaxcount.input_pipeline.loading import DataLoader, ShardSchedule
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runs.manifest import RunManifest
from jaxcount.tasks.adaptation.data import AdaptationData
from jaxcount.tasks.adaptation.distillation import ControlSampler, DistillationLoss, SubsetWithControls
from jaxcount.tasks.adaptation.lora import LoRAModel
from jaxcount.tasks.components import build_crop_sampler, build_density_loss
from jaxcount.training.evaluator import Evaluator
from jaxcount.training.initialization import ResolvedConfig, init_ensemble_weights, list_class_weights
from jaxcount.training.task import TrainingTask, TrainResult
from jaxcount.training.time_budget import TimeBudget, check_step_memory, estimate_total_steps
from jaxcount.training.trainer import Trainer

LAYER_SELECTION_STEPS = 6


class AdaptationTask(TrainingTask):
    """Trains on all the new images. `select_subset` gives a fold's task, which shares the compiled step."""

    config: AdaptationConfig
    model: LoRAModel

    def __init__(
        self, resolved: ResolvedConfig[AdaptationConfig], manifest: RunManifest, source: Counter, data: AdaptationData
    ) -> None:
        config, geometry = resolved.config, resolved.geometry
        self.config, self.manifest, self.model = config, manifest, _build_lora_model(config, source.manifest)
        control_config = config.model_copy(update={"paste": 0})
        self.sampler = ControlSampler(
            build_crop_sampler(config, geometry), build_crop_sampler(control_config, geometry)
        )
        old_count, new_count = len(source.manifest.classes), len(data.classes) - len(source.manifest.classes)
        self.loss_function = DistillationLoss(
            build_density_loss(config),
            (*(calibration.factor for calibration in source.manifest.calibrations), *[1.0] * new_count),
            (True,) * old_count + (False,) * new_count,
            tuple(name in data.labeled_classes for name in data.classes),
        )
        self.pixels_per_example = 2 * math.prod(geometry.crop)

        self._base_weights = init_ensemble_weights(
            config, config.init, PretrainedModel(source.manifest, source.weights)
        )
        self._merge_adapters = jax.jit(jax.vmap(self.model.merge_adapters))
        self._samples, self._is_training = data.samples, np.ones(len(data.samples), bool)
        self._packed_samples = packing.pack_samples(data.samples, geometry, False, config.class_names)
        # The source's maps of the control images only determine where focused crops are placed.
        get_scale = source.manifest.view.get_resize_scale
        controls = [
            Sample(image, density=source.predict(image, get_scale(image.size)).maps.sum(0))
            for image in data.training_controls
        ]
        self._packed_controls = packing.pack_samples(controls, geometry, False)

    @property
    def example_count(self) -> int:
        return len(self._samples)

    def select_subset(self, is_training: np.ndarray) -> Self:
        """Returns the task that selects its layers and trains only on the samples where `is_training` is true."""
        task = copy.copy(self)
        task._is_training = is_training
        vars(task).pop("layers", None)
        return task

    @cached_property
    def layers(self) -> list[str]:
        """The layers that `config.layers` names, or that many with the largest gradient on the labels."""
        setting, candidates = self.config.layers, list(self.model.layers)
        if isinstance(setting, str):
            patterns = [pattern.strip() for pattern in setting.split(",")]
            if unknown := [pattern for pattern in patterns if not fnmatch.filter(candidates, pattern)]:
                raise JaxcountError(f"no layer is named {unknown[0]}; choose from {', '.join(candidates)}")
            return [layer for layer in candidates if any(fnmatch.fnmatchcase(layer, each) for each in patterns)]
        weights = self._init_adapters(candidates)
        trainer, loader = self.build_loader(self.build_trainer(), weights)
        terms = self.config.loss_weights.keys() - {"locality"}
        state, _ = trainer.run_dry_steps(trainer.init_state(weights), loader.data, terms, LAYER_SELECTION_STEPS)
        second_moments = optax.tree.get(trainer.sharding.gather_members(state.optimiser), "nu")
        return sorted(sorted(candidates, key=lambda layer: -second_moments[f"{layer}.values"].sum())[:setting])

    def init_weights(self) -> Weights:
        return self._init_adapters(self.layers)

    def build_loader(self, trainer: Trainer, weights: Weights) -> tuple[Trainer, DataLoader]:
        subset = SubsetWithControls.from_mask(self._packed_samples, self._packed_controls, self._is_training)
        return trainer, DataLoader(lambda _: trainer.replicate_data(subset), ShardSchedule(self.example_count))

    def finalize_run(self, result: TrainResult) -> TrainResult:
        """Merges the adapters into ordinary weights. The caller decides whether to save them."""
        return replace(result, weights=jax.device_get(self._merge_adapters(result.weights)))

    def interpolate_weights(self, adapted: Weights, strength: float) -> Weights:
        """Returns the source's weights at `strength` 0, and `adapted` at 1."""
        return {name: base + np.float32(strength) * (adapted[name] - base) for name, base in self._base_weights.items()}

    def estimate_budget(self, fold_count: int, start_time: float) -> TimeBudget:
        """Returns the budget of the final fit. `minutes` also covers the folds, which take the rest of it."""
        weights = self._init_adapters(())
        trainer, loader = self.build_loader(self.build_trainer(), weights)
        state = trainer.init_state(weights)
        check_step_memory(trainer, state, loader, self.manifest.training["geometry"]["crop"])
        evaluator = Evaluator(self.config, self.manifest, [], self._samples, self._samples)
        budget = estimate_total_steps(trainer, state, loader, evaluator, start_time)
        return budget._replace(total_steps=max(1, budget.total_steps // (fold_count if self.config.minutes else 1)))

    def _init_adapters(self, layers: Sequence[str]) -> Weights:
        seeds = range(self.config.seed, self.config.seed + self.config.seeds)
        return self.model.init_variables(self._base_weights, seeds, layers)


def _build_lora_model(config: AdaptationConfig, source: RunManifest) -> LoRAModel:
    base, is_new = get_functional_model(config.model), np.arange(len(config.classes)) >= len(source.classes)
    names = list_class_weights(config.model) if is_new.any() else []
    new_columns = {name: np.resize(is_new, base.shapes[name][-1]) for name in names}
    # Early layers that the source kept frozen are general-purpose, and adapting them would double a step's cost.
    was_frozen = source.training.get("recipe", {}).get("freeze", "nothing") != "nothing"
    return LoRAModel(base, config.rank, config.most_shift, new_columns, base.early_layers if was_frozen else ())
