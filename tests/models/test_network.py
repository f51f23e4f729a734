from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxcount.config.model import PATCH_SIZE, BackboneName, DecoderName, ModelConfig
from jaxcount.inference.forward import run_forward_pass
from jaxcount.models.backbones import BACKBONES
from jaxcount.models.decoders import DECODERS
from jaxcount.models.functional_model import get_functional_model
from jaxcount.models.layers import ConvNorm


def test_the_settings_name_the_whole_registry():
    assert set(get_args(BackboneName)) == set(BACKBONES)
    assert set(get_args(DecoderName)) == set(DECODERS)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_pair_gives_a_map_that_tiles_the_image(backbone, decoder, monkeypatch):
    monkeypatch.setattr("jaxcount.runtime.platform._on_cpu", lambda: False)  # So that activations are bfloat16.
    model = get_functional_model(ModelConfig(backbone=backbone, decoder=decoder, channels=3))
    weights = {name: jax.ShapeDtypeStruct((2, *shape), jnp.float32) for name, shape in model.shapes.items()}
    height, width = 3 * model.extents.multiple, 5 * model.extents.multiple
    pixels, box = np.zeros((height, width, 3), np.uint8), np.array([(0, height), (0, width)])
    maps, _ = jax.eval_shape(partial(run_forward_pass, model.config, "fast"), weights, pixels, box)
    assert maps.dtype == jnp.float32
    assert maps.shape in [(2, 3, height / stride, width / stride) for stride in (4, 8, 16, PATCH_SIZE)]


@pytest.mark.parametrize(("output", "can_recover"), [("softplus", True), ("zero-inflated", True), ("relu", False)])
def test_only_relu_has_no_gradient_at_zero_density(output, can_recover):
    model = get_functional_model(ModelConfig(backbone="tiny", decoder="baseline", output=output))
    weights = {name: np.zeros(shape, np.float32) for name, shape in model.shapes.items()}
    weights["decoder.out.bias"] -= 20

    def compute_count(weights):
        return model.build_network(weights)(jnp.ones((1, 16, 16, 3))).density.sum()

    total, gradients = jax.jit(jax.value_and_grad(compute_count))(weights)
    assert total >= 0
    assert (gradients["decoder.out.bias"][0] > 0) == can_recover


def test_folding_batch_norm_into_the_kernel_keeps_values_and_gradients(monkeypatch):
    rng = np.random.default_rng(0)
    graph, state = nnx.split(ConvNorm(4, 6, stride=2, rngs=nnx.Rngs(0)))
    state = jax.tree.map(lambda values: values + rng.random(values.shape, np.float32), state)
    x, results = jnp.asarray(rng.standard_normal((2, 7, 9, 4), np.float32)), []
    for folds in (True, False):
        monkeypatch.setattr(ConvNorm, "_is_worth_folding", lambda *_, folds=folds: folds)
        compute_loss = jax.value_and_grad(lambda state, x: jnp.square(nnx.merge(graph, state)(x)).sum(), (0, 1))
        results.append(jax.tree.leaves(jax.jit(compute_loss)(state, x)))
    for folded, unfolded in zip(*results, strict=True):
        np.testing.assert_allclose(folded, unfolded, atol=1e-5 * np.abs(unfolded).max())
