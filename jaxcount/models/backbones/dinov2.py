"""DINOv2-small (Oquab et al., 2023), a vision transformer."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxcount import ops
from jaxcount.models.layers import FeatureMap, Level, normalize_imagenet
from jaxcount.ops.resize import Dimension

WIDTH, HEAD_COUNT, DEPTH, PATCH_SIZE, GRID_SIZE = 384, 6, 12, 14, 37
STRIDE = 16


class Dense(nnx.Module):
    """A linear layer that computes in its input's dtype."""

    def __init__(self, in_features: int, out_features: int, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(0.02 * jax.random.normal(rngs.params(), (in_features, out_features)))
        self.bias = nnx.Param(jnp.zeros(out_features))

    def __call__(self, x: Array) -> Array:
        return ops.conv(x[:, None], self.kernel[None, None], self.bias[...]).squeeze(1)


class TransformerBlock(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-6, rngs=rngs) for _ in range(2))
        self.query, self.key, self.value, self.output = (Dense(WIDTH, WIDTH, rngs) for _ in range(4))
        self.fc1, self.fc2 = Dense(WIDTH, 4 * WIDTH, rngs), Dense(4 * WIDTH, WIDTH, rngs)
        self.layer_scale1, self.layer_scale2 = nnx.Param(jnp.ones(WIDTH)), nnx.Param(jnp.ones(WIDTH))

    def __call__(self, tokens: Array, dtype: np.dtype) -> Array:
        x = self.norm1(tokens).astype(dtype)
        heads = [layer(x).reshape(*x.shape[:2], HEAD_COUNT, -1) for layer in (self.query, self.key, self.value)]
        attended = jax.nn.dot_product_attention(*heads).reshape(x.shape)
        tokens += self.layer_scale1[None, None] * self.output(attended)
        hidden = jax.nn.gelu(self.fc1(self.norm2(tokens).astype(dtype)), approximate=False)
        return tokens + self.layer_scale2[None, None] * self.fc2(hidden)


class DinoV2Small(nnx.Module):
    """Resizes images by 14/16, so that the 14-pixel patches have a stride of 16, a multiple of the density stride."""

    levels = (Level(WIDTH, STRIDE),)
    early = (
        "patch_kernel",
        "patch_bias",
        "cls_token",
        "position_embeddings",
        *(f"blocks.{i}" for i in range(8)),
    )
    # The cost of attention is quadratic in the area, so larger images are tiled.
    largest_side = tile_side = 512

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.patch_kernel = nnx.Param(0.02 * jax.random.normal(rngs.params(), (PATCH_SIZE, PATCH_SIZE, 3, WIDTH)))
        self.patch_bias = nnx.Param(jnp.zeros(WIDTH))
        self.cls_token = nnx.Param(jnp.zeros((1, 1, WIDTH)))
        self.position_embeddings = nnx.Param(0.02 * jax.random.normal(rngs.params(), (1, 1 + GRID_SIZE**2, WIDTH)))
        self.blocks = nnx.List([TransformerBlock(rngs) for _ in range(DEPTH)])
        self.layernorm = nnx.LayerNorm(WIDTH, epsilon=1e-6, rngs=rngs)

    def __call__(self, images: FeatureMap) -> list[FeatureMap]:
        n, height, width, _ = images.shape
        resized = jax.image.resize(
            images, (n, height // STRIDE * PATCH_SIZE, width // STRIDE * PATCH_SIZE, 3), "bilinear"
        )
        return [self.encode(normalize_imagenet(resized))]

    def encode(self, x: FeatureMap) -> FeatureMap:
        """Applies the original network to normalized pixels, and returns the patch tokens as a feature map."""
        n, rows, columns = len(x), x.shape[1] // PATCH_SIZE, x.shape[2] // PATCH_SIZE
        patches = x.reshape(n, rows, PATCH_SIZE, columns, -1).swapaxes(2, 3).reshape(n, rows * columns, -1)
        tokens = patches @ self.patch_kernel[...].reshape(-1, WIDTH).astype(x.dtype) + self.patch_bias[None, None]
        grid = self.position_embeddings[0, 1:].reshape(GRID_SIZE, GRID_SIZE, WIDTH)
        positions = jnp.einsum("ri,ijw,cj->rcw", _compute_bicubic_matrix(rows), grid, _compute_bicubic_matrix(columns))
        tokens += positions.reshape(1, -1, WIDTH)
        cls_token = jnp.broadcast_to(self.cls_token[...] + self.position_embeddings[:, :1], (n, 1, WIDTH))
        tokens = jnp.concatenate([cls_token, tokens], axis=1)
        for block in self.blocks:
            tokens = block(tokens, x.dtype)
        return self.layernorm(tokens)[:, 1:].reshape(n, rows, columns, WIDTH).astype(x.dtype)


def _compute_bicubic_matrix(length: Dimension) -> Array:
    """Returns PyTorch's bicubic resize as a (length, GRID_SIZE) matrix. Its `a` is -0.75, whereas JAX's is -0.5."""
    a, taps = -0.75, np.arange(-2, GRID_SIZE + 2)
    source = (jax.lax.iota(jnp.float32, length) + 0.5) * GRID_SIZE / jnp.array(length) - 0.5
    distance = jnp.minimum(jnp.abs(taps[None] - source[:, None]), 2)
    weights = jnp.where(
        distance <= 1,
        ((a + 2) * distance - (a + 3)) * distance * distance + 1,
        a * (((distance - 5) * distance + 8) * distance - 4),
    )
    return weights @ np.eye(GRID_SIZE, dtype=np.float32)[taps.clip(0, GRID_SIZE - 1)]
