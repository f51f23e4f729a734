"""The samplers and loss functions that a config selects."""

import math
from typing import cast

from jaxcount.config.training import TrainConfig
from jaxcount.input_pipeline.geometry import TrainGeometry
from jaxcount.input_pipeline.pasting import PasteSampler
from jaxcount.input_pipeline.sampling import CropSampler, FrameWindowSampler
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runtime import platform
from jaxcount.tasks.supervised_loss import SupervisedLoss, TwoViewLoss, TwoViewSampler
from jaxcount.training.sharding import plan_sharding
from jaxcount.training.trainer import LossFunction, Sampler, Trainer


def build_crop_sampler(config: TrainConfig, geometry: TrainGeometry) -> Sampler:
    """Returns the sampler of augmented crops."""
    sampler = CropSampler(
        geometry.crop, config.flip, config.zoom, config.brightness, config.contrast, config.colour, config.focus
    )
    return PasteSampler(sampler, config.paste) if config.paste and config.paste != "auto" else sampler


def build_density_loss(config: TrainConfig) -> SupervisedLoss:
    """Returns the loss function of the terms that compare a prediction with its labels."""
    names = tuple(name for name in config.loss_weights if name not in ("consistency", "locality"))
    return SupervisedLoss(names, platform.get_compute_dtype(config.precision))


def build_supervised_components(config: TrainConfig, geometry: TrainGeometry) -> tuple[Sampler, LossFunction, int]:
    """Returns the sampler, the loss function, and the number of input pixels of one example."""
    sampler, density_loss = build_crop_sampler(config, geometry), build_density_loss(config)
    pixel_count = math.prod(geometry.crop) * config.frames
    if config.frames > 1:
        sampler = FrameWindowSampler(sampler, config.frames, config.frame_stride, config.reverse)
    if config.two_views:
        return TwoViewSampler(sampler), TwoViewLoss(density_loss, "consistency" in config.loss_weights), 2 * pixel_count
    return sampler, cast(LossFunction, density_loss), pixel_count


def build_supervised_trainer(config: TrainConfig, geometry: TrainGeometry, example_count: int) -> Trainer:
    """Returns the supervised task's trainer, for benchmarks and tests that run steps without a run directory."""
    sampler, loss_function, pixel_count = build_supervised_components(config, geometry)
    sharding = plan_sharding(config.seeds, config.batch_size, pixel_count)
    return Trainer(config, get_functional_model(config.model), loss_function, sampler, example_count, sharding)
