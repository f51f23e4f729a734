"""Trains a decoder on a frozen backbone's features, which are computed once for all members and steps."""

import copy
import dataclasses
import hashlib
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxcount.config.model import Weights
from jaxcount.input_pipeline.packing import PackedDataset
from jaxcount.input_pipeline.sampling import CropSampler, Example
from jaxcount.models.functional_model import FunctionalModel, get_functional_model
from jaxcount.models.network import Network
from jaxcount.progress import track_progress
from jaxcount.runtime import devices, hosts, platform
from jaxcount.training.trainer import LossFunction, LossTerms, Trainer

log = logging.getLogger(__name__)

MAX_MEMORY_FRACTION = 0.25
"""The largest fraction of a device's memory that the features may use."""


class DatasetWithFeatures(NamedTuple):
    dataset: PackedDataset
    features: list[Any]
    """For each backbone level: (images, rows, columns, channels)."""


@dataclass(frozen=True)
class CachedFeatureSampler:
    """Samples an example and its image's features. The image is then unused, so XLA removes its cropping."""

    sampler: CropSampler

    def __call__(self, data: DatasetWithFeatures, index: Array, key: Array) -> tuple[Example, list[Array]]:
        image_index = self.sampler.sample_region(data.dataset, index, key).image_index
        return self.sampler(data.dataset, index, key), [level[image_index] for level in data.features]


@dataclass(frozen=True)
class CachedFeatureLoss:
    """Calls `loss_function` with the backbone replaced by the batch's features."""

    loss_function: LossFunction

    def __call__(self, network: Network, batch: tuple[Example, list[Array]]) -> LossTerms:
        examples, features = batch
        network = copy.copy(network)  # Shares the decoder, whose batch-norm statistics the trainer reads back.
        network.backbone = _ConstantBackbone(features)
        return self.loss_function(network, examples)


class _ConstantBackbone(nnx.Module):
    def __init__(self, features: list[Array]) -> None:
        self.features = nnx.data(features)

    def __call__(self, images: Array) -> list[Array]:
        return self.features


class FeatureCache:
    """Shares features among runs that differ in their decoder, seeds or optimizer. It holds one entry."""

    def __init__(self) -> None:
        self._entries: dict[str, list[np.ndarray]] = {}

    def precompute_features(
        self, trainer: Trainer, dataset: PackedDataset, weights: Weights
    ) -> tuple[Trainer, PackedDataset | DatasetWithFeatures]:
        """Returns an equivalent trainer and data that skip the backbone, or else `trainer` and `dataset`.

        It applies if all members have the same frozen backbone, nothing is augmented, and the features fit in memory.
        """
        config, sampler = trainer.config, trainer.sampler
        backbone = [members for name, members in sorted(weights.items()) if name.startswith("backbone.")]
        if not (
            (config.freeze, config.backbone_norm) == ("backbone", "stored")
            and isinstance(sampler, CropSampler)
            and sampler.is_identity(dataset)
            and all((members == members[:1]).all() for members in backbone)
        ):
            return trainer, dataset

        member = {name: members[0] for name, members in weights.items()}
        apply_backbone = partial(_apply_backbone, get_functional_model(config.model), config.precision)
        levels = jax.eval_shape(apply_backbone, member, _get_padded_image(dataset, 0, sampler.shape))
        byte_count = trainer.example_count * sum(level.size * level.dtype.itemsize for level in levels)
        if byte_count > MAX_MEMORY_FRACTION * min(hosts.all_gather_json(devices.get_memory_limit())):
            log.info("The backbone's features would take %.1f GiB, so they are not cached.", byte_count / 2**30)
            return trainer, dataset

        digest = hashlib.sha256(f"{config.backbone} {config.precision} {sampler.shape}".encode())
        for array in (*(members[0] for members in backbone), dataset.pixels.shapes, dataset.pixels.values):
            digest.update(np.ascontiguousarray(array).data)
        if (key := digest.hexdigest()) not in self._entries:
            self._entries.clear()
            log.info("The backbone is frozen and nothing is augmented, so its features are computed once.")
            self._entries[key] = _compute_features(jax.jit(apply_backbone), member, dataset, sampler.shape, levels)
        trainer = dataclasses.replace(
            trainer, loss_function=CachedFeatureLoss(trainer.loss_function), sampler=CachedFeatureSampler(sampler)
        )
        return trainer, DatasetWithFeatures(dataset, self._entries[key])


def _compute_features(
    apply_backbone: Callable[..., list[Array]],
    member: Weights,
    dataset: PackedDataset,
    size: tuple[int, int],
    levels: list[jax.ShapeDtypeStruct],
) -> list[np.ndarray]:
    shapes = [(dataset.image_count, *level.shape) for level in levels]
    features = [platform.allocate_aligned_zeros(math.prod(shape), levels[0].dtype).reshape(shape) for shape in shapes]
    replicas = [weights for _, weights in devices.replicate_to_workers(member)]

    def write_features(index: int) -> None:
        outputs = apply_backbone(replicas[index % len(replicas)], _get_padded_image(dataset, index, size))
        for level, values in zip(features, outputs, strict=True):
            level[index] = values

    with ThreadPoolExecutor(len(replicas)) as pool:
        list(track_progress(pool.map(write_features, range(dataset.image_count)), dataset.image_count, "features"))
    return features


def _get_padded_image(dataset: PackedDataset, index: int, size: tuple[int, int]) -> np.ndarray:
    pixels = dataset.pixels.get_array(index)[..., None].view(np.uint8)[..., :3]
    return np.pad(pixels, ((0, size[0] - pixels.shape[0]), (0, size[1] - pixels.shape[1]), (0, 0)))


def _apply_backbone(
    model: FunctionalModel, precision: platform.Precision, weights: Weights, pixels: Array
) -> list[Array]:
    dtype = platform.get_compute_dtype(precision)
    with platform.use_lowerings(precision):
        return [level[0] for level in model.build_network(weights).backbone((pixels[None] / 255).astype(dtype))]
