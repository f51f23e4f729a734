import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcount
from jaxcount import JaxcountError, functional
from jaxcount.data import synthetic
from jaxcount.models.layers import Level

EXAMPLE = Path(__file__).parents[1] / "examples/training_loop.py"
STORED = Path(__file__).parent / "stored/format1/finished"
KEY, SGD = jax.random.key(0), optax.sgd(0.01)
IMAGES = np.random.default_rng(0).random((2, 3, 8, 16, 3), np.float32)
TARGETS = np.random.default_rng(1).random((2, 3, 2, 4, 1), np.float32)


class PoolingBackbone(nnx.Module):
    def __init__(self, rngs):
        self.levels = (Level(3, 4),)

    def __call__(self, images):
        return [images[:, ::4, ::4]]


class LinearDecoder(nnx.Module):
    def __init__(self, levels, outputs, rngs):
        self.out = nnx.Linear(3, outputs, rngs=rngs)

    def __call__(self, features):
        return self.out(features[-1])


class DropoutDecoder(LinearDecoder):
    def __init__(self, levels, outputs, rngs):
        super().__init__(levels, outputs, rngs)
        self.dropout, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(3, momentum=0, rngs=rngs)

    def __call__(self, features):
        return self.out(self.dropout(self.norm(features[-1])))


def compute_cubic_loss(predicted, target):
    return (jnp.abs(predicted - target) ** 3).sum((1, 2, 3))


def test_the_example_is_short_and_learns():
    assert len(EXAMPLE.read_text().splitlines()) < 50
    example = runpy.run_path(str(EXAMPLE))
    counts = np.array([sample.count for sample in synthetic.generate_flock((0, 16, 0)).validation])
    best_constant_error = np.abs(counts - np.median(counts)).mean()
    assert (example["main"]()["mae"] < 0.7 * best_constant_error).all()


def test_train_step_is_gradient_descent_on_each_members_batch():
    model = functional.create_model(PoolingBackbone, LinearDecoder)
    state, loss = functional.init(model, SGD, seeds=[3, 4]), {compute_cubic_loss: 2, "count": 0.5}
    updated, losses = functional.train_step(model, SGD, state, KEY, IMAGES, TARGETS, loss)

    def compute_expected_loss(weights, images, targets):
        logits = images[:, ::4, ::4] @ weights["decoder.out.kernel"] + weights["decoder.out.bias"][0]
        error = jax.nn.softplus(logits - 3) / 4 - targets
        return 2 * (jnp.abs(error) ** 3).sum() + 0.5 * jnp.abs(error.sum((1, 2, 3))).sum()

    total, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_expected_loss)))(state.parameters, IMAGES, TARGETS)
    np.testing.assert_allclose(losses.total, total / 3, rtol=1e-5)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(updated.parameters[name] - state.parameters[name], -0.01 * gradient, rtol=1e-3)
    evaluated = functional.eval_step(model, state, IMAGES, TARGETS, loss).losses
    jax.tree.map(lambda *values: np.testing.assert_allclose(*values, rtol=1e-5), evaluated, losses)


def test_dropout_and_batch_norm_are_active_only_in_train_step():
    model = functional.create_model(PoolingBackbone, DropoutDecoder)
    state = functional.init(model, SGD, seeds=[0, 0])
    updated, losses = functional.train_step(model, SGD, state, KEY, IMAGES[0], TARGETS[0])
    assert losses.total[0] != losses.total[1]
    np.testing.assert_allclose(updated.statistics["decoder.norm.mean"][0], IMAGES[0, :, ::4, ::4].mean((0, 1, 2)), 1e-5)
    np.testing.assert_array_equal(*functional.eval_step(model, state, IMAGES[0]).density)


def test_init_cycles_loaded_weights_over_the_members():
    model, weights = functional.create_model("tiny", "baseline"), functional.load_weights(STORED)
    state, pixels = functional.init(model, SGD, 2, weights), (IMAGES[0, 0] * 255).astype(np.uint8)
    counts = functional.eval_step(model, state, pixels[None] / np.float32(255)).counts
    stored = jaxcount.load(STORED).weights
    network = model.build_network({name: members[0] for name, members in stored.items()})
    expected = jax.jit(lambda images: network(images / 255).density.sum())(pixels[None])
    np.testing.assert_allclose(counts, np.full((2, 1, 1), expected), rtol=1e-4)


def test_render_density_sums_to_the_count_and_takes_x_before_y():
    density = functional.render_density([(42, 10)], (30, 61), kernel_width=2)
    assert np.unravel_index(density.argmax(), density.shape) == (2, 10, 0)
    assert density.shape == (8, 16, 1)
    assert functional.render_density([(-9, 3), (61, 30), (500, 9)], (30, 61)).sum() == pytest.approx(3)
    assert not functional.render_density([], (30, 61)).any()


@pytest.mark.parametrize("zoom", [1, 1.3])
def test_augment_moves_each_target_with_its_image(zoom):
    images, targets = np.zeros((12, 40, 48, 3), np.float32), np.zeros((12, 10, 12, 2), np.float32)
    for index in range(12):
        images[index, 16:20, 20:24, index % 2], targets[index, 4, 5, index % 2] = 1, 1
    images, targets = jax.device_get(functional.augment(KEY, images, targets, (32, 40), zoom=zoom))
    np.testing.assert_allclose(targets.sum((1, 2)), np.eye(2)[np.arange(12) % 2], atol=1e-5)
    pooled = images[..., :2].reshape(12, 8, 4, 10, 4, 2).sum((2, 4))
    np.testing.assert_allclose(pooled / pooled.sum((1, 2, 3), keepdims=True), targets, atol=0.12 * (zoom > 1) + 1e-6)
    assert len({target.sum(-1).argmax() for target in targets}) > 2


def test_augment_does_not_clip_an_image_in_0_to_255_to_white():
    images, _ = functional.augment(KEY, IMAGES[0] * np.float32([1, 255, 1])[:, None, None, None], TARGETS[0])
    assert np.isnan(images).mean((1, 2, 3)).tolist() == [0, 1, 0]


def test_compute_metrics_scores_each_member():
    metrics = functional.compute_metrics(np.array([[1.0, 4], [2, 1]]), np.array([2.0, 1]))
    assert (metrics["mae"].tolist(), metrics["bias"].tolist()) == ([2, 0], [1, 0])


def test_bad_arguments_raise_jaxcount_error():
    model = functional.create_model(PoolingBackbone, LinearDecoder)
    state, images, targets = functional.init(model, SGD, 2), IMAGES[0], TARGETS[0]
    calls = {
        "decoder: should be one of": lambda: functional.create_model(decoder="piramid"),
        "no setting named chanels": lambda: functional.create_model(chanels=2),
        "seeds must be": lambda: functional.init(model, SGD, 0),
        "optimizer must be": lambda: functional.init(model, optax.sgd),
        "no such weight": lambda: functional.init(model, SGD, 1, {"decoder.in.bias": np.zeros((1, 1))}),
        "divide them by 255": lambda: functional.eval_step(model, state, images.astype(np.uint8)),
        "multiples of 4": lambda: functional.eval_step(model, state, images[:, :7]),
        "targets must have": lambda: functional.train_step(model, SGD, state, KEY, images, targets[..., 0]),
        "loss must use": lambda: functional.train_step(model, SGD, state, KEY, images, targets, "zip"),
        "one value for each image": lambda: functional.train_step(model, SGD, state, KEY, images, targets, jnp.add),
        "source must be": lambda: functional.load_weights(None),
        "model must be": lambda: functional.init("tiny", SGD),
        "seeds must be.*'5'": lambda: functional.init(model, SGD, "5"),
        "weights must be": lambda: functional.init(model, SGD, weights="mobilenetv4"),
        "key must be": lambda: functional.train_step(model, SGD, state, 0, images, targets),
        "targets must be an array": lambda: functional.train_step(model, SGD, state, KEY, images, None),
        "loss must be": lambda: functional.train_step(model, SGD, state, KEY, images, targets, ["l1"]),
        "state must be": lambda: functional.eval_step(model, state.weights, images),
        "weights of this model": lambda: functional.eval_step(model, state._replace(parameters={}), images),
        "state has 2 members": lambda: functional.eval_step(model, state, IMAGES[:1]),
        "or uint8, not int32": lambda: functional.augment(KEY, (255 * images).astype(np.int32), targets),
        r"crop must be.*8\.0": lambda: functional.augment(KEY, images, targets, 8.0),
        "points must be an array": lambda: functional.render_density([[1, 2], [3]], (8, 8)),
        "image_size must be": lambda: functional.render_density([], 8),
        "counts must be an array": lambda: functional.compute_metrics(None, None),
        "crop must be": lambda: functional.augment(KEY, images, targets, 6),
        "zoom: ": lambda: functional.augment(KEY, images, targets, zoom=9),
        r"shape \(n, 2\)": lambda: functional.render_density([1, 2], (8, 8)),
        "must be .members": lambda: functional.compute_metrics(np.ones((2, 3, 1)), np.ones(3)),
    }
    for message, call in calls.items():
        with pytest.raises(JaxcountError, match=message):
            call()
