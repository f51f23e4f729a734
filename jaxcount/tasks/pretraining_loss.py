"""Self-supervised counting (Noroozi, Pirsiavash and Favaro, 2017).

The counts of visual primitives in a downsampled image must equal the sum of those in its four tiles, and must differ
from those in another image.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcount.input_pipeline.packing import PackedDataset
from jaxcount.input_pipeline.sampling import LUMA_WEIGHTS, Sampler
from jaxcount.models.network import Network
from jaxcount.training.trainer import LossTerms

RESAMPLING_METHODS = ("cubic", "linear", "lanczos3")
IMAGES_PER_EXAMPLE = 6


@dataclass(frozen=True)
class TileSampler:
    """Samples six images of one size: a crop's four tiles, the crop downsampled, and another image's likewise."""

    sampler: Sampler
    gray_fraction: float

    def __call__(self, dataset: PackedDataset, index: Array, key: Array) -> Array:
        other_key, gray_key, crop_key, resampling_key = jax.random.split(key, 4)
        other_index = (index + jax.random.randint(other_key, (), 1, dataset.image_count)) % dataset.image_count
        indices, crop_keys = jnp.stack([index, other_index]), jax.random.split(crop_key)
        crops = jax.vmap(lambda index, key: self.sampler(dataset, index, key).image)(indices, crop_keys)
        # Chromatic aberration, or the artifacts of one resampling method, would distinguish tiles from whole crops.
        is_gray = jax.random.bernoulli(gray_key, self.gray_fraction)
        crops = jnp.where(is_gray, crops @ jnp.array(LUMA_WEIGHTS)[:, None], crops)
        _, height, width, _ = crops.shape
        tiles = crops[0].reshape(2, height // 2, 2, width // 2, 3).swapaxes(1, 2).reshape(4, height // 2, width // 2, 3)
        return jnp.concatenate([tiles, jax.vmap(_downsample_image)(crops, jax.random.split(resampling_key))])


@dataclass(frozen=True)
class CountingLoss:
    """The contrastive counting loss, with activations of `dtype`."""

    margin: float
    dtype: jnp.dtype

    def __call__(self, network: Network, batch: Array) -> LossTerms:
        maps = network(batch.reshape(-1, *batch.shape[2:]).astype(self.dtype)).density
        return compute_counting_terms(maps.mean((1, 2)).reshape(len(batch), IMAGES_PER_EXAMPLE, -1), self.margin)


def compute_counting_terms(counts: Array, margin: float) -> LossTerms:
    """Returns the terms of `counts` (examples, images, primitives). `size` has weight 0, and detects a collapse."""
    tile_sum, whole, other = counts[:, :4].sum(1), counts[:, 4], counts[:, 5]
    return {
        "agreement": jnp.square(whole - tile_sum).sum(1),
        "contrast": jax.nn.relu(margin - jnp.square(other - tile_sum).sum(1)),
        "size": jnp.square(tile_sum).sum(1),
    }


def _downsample_image(image: Array, key: Array) -> Array:
    """Halves both sides by bicubic, bilinear, Lanczos or area resampling, chosen at random."""
    rows, columns = (jax.random.choice(key, _build_resampling_matrices(side)) for side in image.shape[:2])
    return jnp.einsum("rh,hwc,sw->rsc", rows, image, columns).clip(0, 1)


def _build_resampling_matrices(side: int) -> Array:
    matrices = [jax.image.resize(jnp.eye(side), (side // 2, side), method) for method in RESAMPLING_METHODS]
    return jnp.stack([*matrices, jnp.eye(side // 2).repeat(2, 1) / 2])
