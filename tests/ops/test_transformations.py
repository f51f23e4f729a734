"""By default, every operation and model supports every JAX transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxcount import ops
from jaxcount.config.model import ModelConfig
from jaxcount.models.backbones import BACKBONES
from jaxcount.models.decoders import DECODERS
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runtime import platform


def run_layers(x, kernel):
    return ops.max_pool(ops.conv(x, kernel, dilation=2, relu=True, pool=True))


def run_reference_layers(x, kernel):
    y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, (2, 2), ("NHWC", "HWIO", "NHWC"))
    return jax.nn.relu(y).reshape(1, 2, 4, 2, 4, -1).max((2, 4))


def compute_derivatives(function, *inputs):
    """Returns the first and second derivatives of a cubic loss, in each mode, with respect to both inputs."""

    def compute_loss(*inputs):
        return (function(*inputs) ** 3).sum()

    def compute_gradient_norm(*inputs):
        return sum(jnp.square(gradient).sum() for gradient in compute_gradients(*inputs))

    compute_gradients = jax.grad(compute_loss, (0, 1))
    return {
        "vmap": jax.vmap(function)(*(jnp.stack([x, -x]) for x in inputs)),
        "jvp": jax.jvp(function, inputs, tuple(map(jnp.cos, inputs))),
        "jvp of grad": jax.jvp(compute_gradients, inputs, tuple(map(jnp.cos, inputs))),
        "grad of grad": jax.grad(compute_gradient_norm, (0, 1))(*inputs),
        "hessian": jax.hessian(compute_loss, (0, 1))(*inputs),
    }


def test_derivatives_of_every_mode_match_lax():
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in ((1, 8, 8, 2), (3, 3, 2, 3))]
    actual, expected = (jax.jit(partial(compute_derivatives, f))(*inputs) for f in (run_layers, run_reference_layers))
    for mode in expected:
        for result, reference in zip(*map(jax.tree.leaves, (actual[mode], expected[mode])), strict=True):
            assert np.abs(reference).max() > 0
            np.testing.assert_allclose(result, reference, atol=1e-5 * np.abs(reference).max(), err_msg=mode)


def test_jit_cache_is_keyed_on_the_lowering_context():
    jitted, inputs = jax.jit(run_layers), (jnp.ones((1, 8, 8, 2)), jnp.ones((3, 3, 2, 3)))

    def is_tuned():
        return "custom_vjp" in str(jitted.trace(*inputs).jaxpr)

    assert not is_tuned()
    with platform.use_lowerings():
        assert is_tuned()
        with platform.use_lowerings(tuned=False):
            assert not is_tuned()
    assert not is_tuned()


@pytest.mark.parametrize(
    ("backbone", "decoder"),
    [*((name, "baseline") for name in BACKBONES), *(("tiny", name) for name in DECODERS if name != "baseline")],
)
def test_models_trace_with_forward_over_reverse_mode(backbone, decoder, monkeypatch):
    monkeypatch.setattr("jaxcount.ops.bands.PIXELS_PER_BAND", 200)
    model = get_functional_model(ModelConfig(backbone=backbone, decoder=decoder))
    variables = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in model.shapes.items()}
    inputs = variables, jax.ShapeDtypeStruct((1, 64, 32, 3), jnp.float32)
    compute_gradients = jax.grad(lambda variables, images: model.build_network(variables)(images).density.sum(), (0, 1))
    _, tangents = jax.eval_shape(lambda *inputs: jax.jvp(compute_gradients, inputs, inputs), *inputs)
    assert jax.tree.map(jnp.shape, tangents) == jax.tree.map(jnp.shape, inputs)
