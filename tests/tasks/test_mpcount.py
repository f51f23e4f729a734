import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcount
from jaxcount.config.presets import load_config
from jaxcount.models import mpcount
from jaxcount.tasks import supervised_loss
from jaxcount.training import losses
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET


def test_memory_replaces_features_with_their_softmax_weighted_sum():
    head, x = mpcount.MemoryHead(256, 12, 1, nnx.Rngs(0)), jax.random.normal(jax.random.key(0), (1, 3, 4, 256))
    memory = head.memory[...]
    weights = jax.nn.softmax(x @ memory.T / 16)
    logits, attention = head(x)
    np.testing.assert_allclose(attention, weights, atol=1e-6)
    np.testing.assert_allclose(logits, head.out(weights @ memory), atol=1e-6)


def test_mask_ignores_affine_changes_and_marks_content_changes():
    x = jax.random.normal(jax.random.key(0), (1, 16, 16, 2))
    mask = supervised_loss.compute_content_mask(x, (3 * x + 1).at[0, 5, 6, 1].add(4))
    assert np.argwhere(~mask).tolist() == [[0, 5, 6, 1]]


def test_second_view_is_photometric_only():
    image = jnp.zeros((17, 17, 3)).at[8, 5].set(jnp.array([0.6, 0.4, 0.2]))
    augmented = np.array(
        jax.vmap(lambda key: supervised_loss.sample_second_view(image, key))(jax.random.split(jax.random.key(0), 40))
    )
    assert set(augmented.sum(-1).reshape(40, -1).argmax(1)) == {8 * 17 + 5}
    assert 0.1 < (augmented[:, 8, 4].sum(-1) > 0.01).mean() < 0.5  # Blurred, and not sharpened.
    assert np.ptp(augmented[:, 8, 5, 2] / augmented[:, 8, 5, 0]) > 0.2


@pytest.mark.parametrize(("cells", "expected"), [(4, 4), (2, 1), (1, 1)])
def test_gate_applies_at_any_stride(cells, expected):
    is_open = jnp.array([[False, True], [False, False]]).reshape(1, 2, 2, 1)
    density = mpcount.apply_patch_gate(jnp.ones((1, cells, cells, 1)), is_open)
    assert (density.sum(), density[0, 0, -1, 0]) == (expected, 1)


def test_pixel_mse_is_independent_of_stride():
    assert losses.pixel_mse_loss(jnp.full((1, 2, 2, 1), 64 * 0.003), jnp.zeros((1, 2, 2, 1)), 8) == pytest.approx(9)


def test_disabled_component_has_no_loss_term():
    assert load_config("mpcount").loss_weights == {"pixel_mse": 1, "patch": 10, "consistency": 10}
    assert "consistency" not in load_config("mpcount", ("test", {"memory": 0})).loss_weights
    assert "patch" not in load_config("mpcount", ("test", {"patch_gate": False})).loss_weights


def test_mpcount_learns_to_count_and_exports(contest, tmp_path, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = SMALL_CONFIG | {"seeds": 1, "steps": 150, "memory": 32, "embedding": 32, "learning_rate": 1e-2}
    counter = jaxcount.fit(contest, tmp_path / "run", preset="mpcount", **settings)
    true = np.array([sample.count for sample in SYNTHETIC_DATASET.test])
    assert np.corrcoef([counter.count(sample.image) for sample in SYNTHETIC_DATASET.test], true)[0, 1] > 0.6
    cli("export", tmp_path / "run", tmp_path / "run.onnx")
    pixels = SYNTHETIC_DATASET.test[0].image.read_pixels()
    counts, _ = onnxruntime.InferenceSession(tmp_path / "run.onnx").run(None, {"photo": pixels})
    assert counts.sum() == pytest.approx(counter.count(pixels), rel=1e-3)
