"""Equivalent workloads for jaxcount and PyTorch. A workload is a callable that does the work once."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn import functional as F  # noqa: N812

from experiments.speed.timing import Workload
from experiments.speed.torch_networks import TorchNetwork
from jaxcount.config.model import Weights
from jaxcount.config.presets import load_config
from jaxcount.config.training import TrainConfig
from jaxcount.data import ImageSource, Sample
from jaxcount.inference.counter import Counter
from jaxcount.input_pipeline import geometry, packing
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runs.manifest import PreprocessingConfig, RunManifest
from jaxcount.tasks.components import build_supervised_trainer
from jaxcount.training import initialization
from jaxcount.training.feature_cache import FeatureCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAIN_SETTINGS = {
    **dict.fromkeys(("zoom", "resolution"), 1),
    **dict.fromkeys(("focus", "paste", "brightness", "contrast", "colour", "averaging", "blocks_weight"), 0),
    "crop": "whole",
    "flip": False,
    "optimizer": "adamw",
    "learning_rate": 1e-5,
}
"""Settings that both frameworks implement: whole images without augmentation, the Poisson loss and AdamW."""


class TorchOptions(NamedTuple):
    bf16: bool
    compiled: bool
    channels_first: bool = False
    """PyTorch's default memory format, which the contest's notebook uses."""


def enable_cudnn_autotuning() -> AbstractContextManager:
    """Lets cuDNN benchmark its algorithms, and disables TensorFloat-32 for float32, as jaxcount does."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)


def generate_images(count: int, size: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)


def generate_densities(pixels: np.ndarray) -> np.ndarray:
    count, height, width, _ = pixels.shape
    return np.random.default_rng(1).random((count, -(-height // 4), -(-width // 4)), np.float32) / 1000


def build_config(backbone: str, decoder: str, **settings: Any) -> TrainConfig:
    config = load_config("fast", ("benchmark", PLAIN_SETTINGS | {"backbone": backbone, "decoder": decoder} | settings))
    return initialization.resolve_finetuning_settings(config, is_pretrained=True)


def build_jaxcount_training(
    config: TrainConfig, pixels: np.ndarray, steps: int, features: FeatureCache | None = None
) -> Workload:
    samples = [
        Sample(ImageSource.from_any(image), density=density)
        for image, density in zip(pixels, generate_densities(pixels), strict=True)
    ]
    train_geometry = geometry.resolve_geometry(config, samples, get_functional_model(config.model).extents.multiple)
    trainer = build_supervised_trainer(config, train_geometry, len(samples))
    weights, packed = _init_weights(config), packing.pack_samples(samples, train_geometry, with_points=False)
    trainer, dataset = (features or FeatureCache()).precompute_features(trainer, packed, weights)
    state, data = trainer.init_state(weights), trainer.replicate_data(dataset)
    return lambda: jax.block_until_ready(trainer.run_steps(state, data, 0, steps, 1000))


def build_jaxcount_prediction(config: TrainConfig, pixels: np.ndarray) -> Workload:
    manifest = RunManifest(
        status="finished", model=config.model, view=PreprocessingConfig(photo_size=pixels.shape[1:3])
    )
    counter = Counter(manifest, _init_weights(config), config.precision)
    return lambda: list(counter.densities(pixels))


def build_torch_training(config: TrainConfig, pixels: np.ndarray, steps: int, options: TorchOptions) -> Workload:
    layout = torch.contiguous_format if options.channels_first else torch.channels_last
    model = TorchNetwork(config.backbone, config.decoder, layout).to(DEVICE)
    if config.freeze == "backbone":
        model.backbone.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    images = _pad_to_multiple(config, pixels).to(DEVICE)
    targets = torch.from_numpy(generate_densities(pixels)[:, None]).to(DEVICE)
    with torch.no_grad():
        targets = F.interpolate(targets, model(images[:1]).shape[2:])

    def compute_loss(images: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=options.bf16):
            return F.poisson_nll_loss(model(images), targets, log_input=False, reduction="sum")

    loss_function = torch.compile(compute_loss, dynamic=False) if options.compiled else compute_loss

    def run_workload() -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := loss_function(images, targets)).backward()
            optimizer.step()
        return loss.item()

    return run_workload


def build_torch_prediction(config: TrainConfig, pixels: np.ndarray, options: TorchOptions) -> Workload:
    model = TorchNetwork(config.backbone, config.decoder).to(DEVICE).eval().requires_grad_(False)
    # Freezing folds the batch norms, prepacks the kernels and fuses the ReLUs.
    forward = torch.compile(model, dynamic=False, options={"freezing": True}) if options.compiled else model
    # Batches that stay in a CPU's cache, or that fill a GPU.
    batch_size = max(1, 2 ** (18 if DEVICE == "cpu" else 23) // pixels[0, ..., 0].size)
    batches = _pad_to_multiple(config, pixels).split(batch_size)

    def run_workload() -> list[torch.Tensor]:
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, enabled=options.bf16):
            return [forward(batch.to(DEVICE)).cpu() for batch in batches]

    return run_workload


def _init_weights(config: TrainConfig) -> Weights:
    """Returns random weights whose backbone is shared by all members, like a pretrained one."""
    return {
        name: members[:1].repeat(len(members), 0) if name.startswith("backbone.") else members
        for name, members in initialization.init_ensemble_weights(config, "random", None).items()
    }


def _pad_to_multiple(config: TrainConfig, pixels: np.ndarray) -> torch.Tensor:
    height, width = (-side % get_functional_model(config.model).extents.multiple for side in pixels.shape[1:3])
    return F.pad(torch.from_numpy(pixels), (0, 0, 0, width, 0, height))
