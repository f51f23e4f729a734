from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxcount import ops
from jaxcount.ops import convolution
from jaxcount.ops.convolution.options import ConvOptions
from jaxcount.runtime import platform


@pytest.fixture(autouse=True)
def _use_tuned_lowerings():
    with platform.use_lowerings():
        yield


def reference_conv(x, kernel, bias, stride=1, dilation=1, relu=False):
    padding = [(dilation * (len(kernel) // 2),) * 2] * 2
    layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // kernel.shape[2]
    y = lax.conv_general_dilated(
        x, kernel, (stride,) * 2, padding, None, (dilation,) * 2, layout, groups, precision="highest"
    )
    y += bias.reshape(1, 1, 1, -1)
    return jax.nn.relu(y) if relu else y


def generate_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]


def with_gradients(function):
    def evaluate(*inputs):
        y, pullback = jax.vjp(function, *inputs)
        return y, *pullback(y)  # This cotangent is zero at the ReLU's kink, where rounding could select either side.

    return evaluate


def assert_close(actual, expected):
    for result, target in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, target, atol=3e-5 * np.abs(target).max(), rtol=0)


@pytest.mark.parametrize(
    ("lowering", "input_shape", "kernel_shape", "options"),
    [
        ("winograd", (2, 37, 45, 32), (3, 3, 32, 40), {"dilation": 2, "relu": True}),
        ("winograd", (5, 7, 67, 33), (3, 3, 33, 32), {}),
        ("winograd", (1, 9, 509, 32), (3, 3, 32, 32), {"dilation": 2, "relu": True}),
        ("winograd", (1, 700, 3, 32), (3, 3, 32, 32), {"dilation": 3}),
        ("patches", (2, 13, 17, 3), (3, 3, 3, 8), {"dilation": 2, "relu": True}),
        ("patches", (2, 8, 11, 6), (3, 3, 6, 2), {"dilation": 2}),
        ("patches", (2, 8, 11, 16), (3, 3, 16, 5), {"relu": True}),
        ("patches", (1, 1, 1, 4), (3, 3, 4, 1), {}),
        ("patches", (2, 13, 18, 5), (3, 3, 5, 6), {"stride": 2}),
        ("patches", (2, 13, 17, 3), (3, 3, 3, 6), {"stride": 2}),
        ("patches", (1, 15, 12, 3), (7, 7, 3, 4), {"stride": 2, "relu": True}),
        ("patches", (2, 9, 10, 6), (1, 1, 6, 4), {"stride": 2}),
        ("patches", (2, 9, 10, 6), (1, 1, 6, 4), {"relu": True}),
        ("depthwise", (2, 11, 14, 6), (5, 5, 1, 6), {"stride": 2, "relu": True}),
        ("depthwise", (3, 7, 9, 6), (3, 3, 1, 6), {"dilation": 2}),
    ],
)
def test_values_and_gradients_match_lax(lowering, input_shape, kernel_shape, options):
    inputs = generate_arrays(input_shape, kernel_shape, kernel_shape[-1:])
    conv_options = ConvOptions(options.get("stride", 1), options.get("dilation", 1))
    assert convolution._select_cpu_lowering(conv_options, *inputs[:2]).__name__.endswith(lowering)
    actual, expected = (jax.jit(with_gradients(partial(f, **options)))(*inputs) for f in (ops.conv, reference_conv))
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("axes", "member_count", "input_shape"),
    [
        ((0, 0, 0), 3, (1, 9, 11, 4)),
        ((None, 0, 0), 2, (1, 9, 11, 4)),
        ((0, None, None), 1, (1, 9, 11, 4)),
        ((0, 0, 0), 2, (1, 5, 1021, 32)),  # Winograd, with two strips per band.
    ],
)
def test_vmap_matches_lax(axes, member_count, input_shape):
    channels = input_shape[-1]
    shapes = input_shape, (3, 3, channels, channels + 1), (channels + 1,)
    inputs = generate_arrays(
        *(shape if axis is None else (member_count, *shape) for shape, axis in zip(shapes, axes, strict=True))
    )
    actual, expected = (
        jax.jit(jax.vmap(with_gradients(partial(f, relu=True)), axes))(*inputs) for f in (ops.conv, reference_conv)
    )
    assert_close(actual, expected)


def test_vmap_on_gpu_lowers_to_ungrouped_convolutions():
    inputs = generate_arrays((3, 1, 64, 64, 32), (3, 3, 3, 32, 32), (3, 32))

    def lower_for_cuda(function):
        step = jax.jit(jax.vmap(with_gradients(partial(function, dilation=2))))
        return jax.export.export(step, platforms=["cuda"])(*inputs).mlir_module()

    assert "feature_group_count = 3" in lower_for_cuda(reference_conv)
    module = lower_for_cuda(ops.conv)
    assert module.count("stablehlo.convolution") >= 3
    assert "group_count = 3" not in module
    assert "dot_general" not in module


def test_mismatched_kernel_is_rejected():
    with pytest.raises(ValueError, match="does not fit"):
        ops.conv(jnp.zeros((1, 8, 8, 6)), jnp.zeros((3, 3, 3, 6)))


@pytest.mark.parametrize("shape", [(2, 9, 507, 32), (1, 9, 10, 3)])
def test_fused_pool_matches_separate_pool(shape):
    inputs = generate_arrays(shape, (3, 3, shape[-1], 32), (32,))
    fused = partial(ops.conv, dilation=2, relu=True, pool=True)
    expected = jax.jit(with_gradients(lambda *a: ops.max_pool(reference_conv(*a, dilation=2, relu=True))))(*inputs)
    assert_close([fused(*inputs), *jax.jit(with_gradients(fused))(*inputs)], [expected[0], *expected])


@pytest.mark.parametrize(
    ("input_shape", "kernel_shape", "stride", "min_error", "max_error"),
    [
        ((1, 6, 6, 64), (1, 1, 64, 192), 1, 1e-4, 5e-3),
        ((2, 9, 12, 32), (3, 3, 32, 96), 2, 1e-4, 5e-3),
        ((1, 5, 6, 48), (3, 3, 48, 48), 1, 1e-4, 5e-3),
        ((1, 9, 12, 128), (3, 3, 128, 16), 1, 1e-4, 5e-3),
        ((1, 32, 40, 32), (3, 3, 32, 32), 1, 1e-4, 2e-2),
        ((2, 9, 12, 32), (3, 3, 32, 32), 2, 0, 1e-5),
    ],
    ids=["pointwise", "strided", "few pixels", "few outputs", "winograd", "small kernel"],
)
def test_fast_precision_error_is_bounded(monkeypatch, input_shape, kernel_shape, stride, min_error, max_error):
    monkeypatch.setattr("jaxcount.runtime.platform._cpu_has_bfloat16", lambda: True)
    inputs = generate_arrays(input_shape, kernel_shape, kernel_shape[-1:])
    with platform.use_lowerings("fast"):
        rounded = jax.jit(with_gradients(partial(ops.conv, stride=stride)))(*inputs)
    exact = jax.jit(with_gradients(partial(reference_conv, stride=stride)))(*inputs)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(rounded, exact, strict=True)]
    assert min_error <= errors[0] <= max(errors) < max_error


def test_xla_does_not_fuse_across_a_barrier_on_a_cpu():
    program = jax.jit(lambda x: lax.optimization_barrier(2 * x + 1) * x).lower(jnp.ones((64, 64))).compile()
    assert program.as_text().partition("ENTRY")[2].count(" fusion(") == 2


def test_banded_evaluation_matches_full_image(monkeypatch):
    monkeypatch.setattr("jaxcount.ops.bands.PIXELS_PER_BAND", 200)
    x, first_kernel, second_kernel, bias = generate_arrays((2, 116, 12, 3), (3, 3, 3, 4), (3, 3, 4, 4), (4,))

    def apply_layers(kernel, x):
        return reference_conv(reference_conv(x, kernel, bias, stride=2, relu=True), second_kernel, bias, stride=2)

    def apply_banded(kernel, x):
        return ops.apply_in_bands(partial(apply_layers, kernel), x, 4)

    assert "scan" in str(jax.make_jaxpr(apply_banded)(first_kernel, x))
    assert_close(*(jax.jit(with_gradients(function))(first_kernel, x) for function in (apply_banded, apply_layers)))


def test_a_bfloat16_input_stays_bfloat16_at_fast_precision(monkeypatch):
    monkeypatch.setattr("jaxcount.runtime.platform._cpu_has_bfloat16", lambda: True)
    x, kernel = generate_arrays((1, 8, 8, 192), (1, 1, 192, 64))
    with platform.use_lowerings("fast"):
        assert jax.eval_shape(ops.conv, x.astype(jnp.bfloat16), kernel).dtype == jnp.bfloat16
