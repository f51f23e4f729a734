import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.sharding import Mesh

from convert.torch_models import build_official_optimizer, run_official_step
from jaxcount.config.plugins import register_plugin
from jaxcount.config.presets import load_config
from jaxcount.conversion.checkpoints import import_checkpoint
from jaxcount.data import synthetic
from jaxcount.input_pipeline.geometry import resolve_geometry
from jaxcount.input_pipeline.packing import pack_samples
from jaxcount.input_pipeline.targets import render_sample_density
from jaxcount.tasks.components import build_supervised_trainer
from jaxcount.training import initialization
from jaxcount.training.sharding import BATCH_AXIS, MEMBER_AXIS, ShardingPlan
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET, assert_same_weights, build_torch_model

NO_AUGMENTATION = {"flip": False, "zoom": 1, "brightness": 0, "contrast": 0, "colour": 0}


class Result(NamedTuple):
    trainer: Any
    initial: dict
    final: dict
    losses: Any
    """Arrays of shape (steps, members)."""


def run_trainer(step_count, settings, preset="fast", samples=SYNTHETIC_DATASET.train, source=None, **trainer_fields):
    config = initialization.resolve_finetuning_settings(
        load_config(preset, ("test", settings)), is_pretrained=source is not None
    )
    geometry = resolve_geometry(config, samples, 8)
    trainer = dataclasses.replace(build_supervised_trainer(config, geometry, len(samples)), **trainer_fields)
    data = trainer.replicate_data(pack_samples(samples, geometry, config.bayes_weight > 0))
    initial = initialization.init_ensemble_weights(config, "test", source)
    state, history = trainer.init_state(initial), []
    for step in range(step_count):
        state, losses = trainer.run_steps(state, data, step, step + 1, step_count)
        history.append(losses)
    return Result(trainer, initial, jax.device_get(state.weights), jax.tree.map(lambda *x: np.stack(x), *history))


def test_member_k_equals_a_single_run_with_its_seed_under_any_sharding():
    settings = SMALL_CONFIG | {"clip": 0.5, "batch_size": 4, "zoom": 1, "colour": 0}
    one_device = ShardingPlan(Mesh(np.array([jax.devices()[:1]]), (MEMBER_AXIS, BATCH_AXIS)), 4, 3)
    ensemble = run_trainer(6, settings | {"seeds": 3, "seed": 5}, sharding=one_device).final
    # By default a single member's batch is sharded over both devices.
    single = run_trainer(6, settings | {"seeds": 1, "seed": 7}).final
    assert_same_weights({name: members[2:] for name, members in ensemble.items()}, single, 2e-5)
    assert np.abs(np.diff(ensemble["decoder.out.kernel"], axis=0)).max((1, 2, 3, 4)).min() > 1e-2


@pytest.mark.parametrize(
    ("preset", "decoder", "scale", "batch_size", "size"),
    [("baseline", "baseline", 100, 8, (32, 40)), ("reference", "unet", 300, 1, (136, 144))],
)
def test_official_presets_match_pytorch(tmp_path, monkeypatch, preset, decoder, scale, batch_size, size):
    model, samples = build_torch_model(decoder).train(), synthetic.generate_flock((batch_size, 0, 0), size).train
    monkeypatch.setattr("jaxcount.runtime.platform.CPU_MICROBATCH_PIXELS", 3000)  # Forces gradient accumulation.
    torch.save(model.state_dict(), tmp_path / "initial.pth")
    result = run_trainer(4, {"kernel_width": 4}, preset, samples, import_checkpoint(tmp_path / "initial.pth"))

    images = torch.tensor(np.stack([sample.image.read_pixels() for sample in samples])).permute(0, 3, 1, 2) / 255
    targets = scale * torch.tensor(np.stack([render_sample_density(sample, size, 4)[None] for sample in samples]))
    optimizer = build_official_optimizer(model)
    expected_losses = [run_official_step(model, optimizer, images, targets) for _ in range(4)]
    np.testing.assert_allclose(batch_size * result.losses.total[:, 0], expected_losses, rtol=2e-3)

    torch.save(model.state_dict(), tmp_path / "final.pth")
    # Adam amplifies rounding errors in gradients near zero, so norms are compared, not elements.
    for name, expected in import_checkpoint(tmp_path / "final.pth").weights.items():
        error, update = (np.linalg.norm(weights[name] - expected) for weights in (result.final, result.initial))
        assert error < (0.2 if decoder == "unet" else 0.01) * update, name


def test_a_frozen_backbone_is_unchanged_and_every_loss_term_is_reported():
    names = ("l1", "mse", "poisson", "count", "blocks", "zip", "bayes")
    loss_weights = {name: 0.1 * rank for rank, name in enumerate(names, 1)}
    settings = SMALL_CONFIG | NO_AUGMENTATION | {"decoder": "upsample", "output": "zero-inflated", "freeze": "backbone"}
    settings |= {"optimizer": "adamw", "seeds": 1, "batch_size": 1}
    trainer, initial, final, losses = run_trainer(10, settings | {f"{k}_weight": v for k, v in loss_weights.items()})
    assert {name.partition(".")[0] for name in initial if (initial[name] != final[name]).any()} == {"decoder"}
    assert np.isfinite(losses.total).all()
    assert all(losses.terms[name].min() > 0 for name in names)
    np.testing.assert_allclose(losses.total, sum(loss_weights[name] * losses.terms[name] for name in names), rtol=1e-5)
    assert trainer.get_learning_rate(2, 100) == pytest.approx(3e-3 * 2.5 / 5)


class StatefulDecoder(nnx.Module):
    def __init__(self, levels, outputs, rngs):
        self.dropout, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(1, momentum=0, rngs=rngs)
        self.layer_norm, self.out = nnx.LayerNorm(levels[-1].channels, rngs=rngs), nnx.Linear(1, outputs, rngs=rngs)

    def __call__(self, features):
        """The batch norm's mean becomes twice the fraction of elements that the dropout kept."""
        assert self.layer_norm.axis_name is None
        return self.out(self.norm(self.dropout(jax.numpy.ones_like(self.layer_norm(features[-1])[..., :1]))))


def test_custom_optimizer_with_dropout_and_batch_norm():
    settings = SMALL_CONFIG | NO_AUGMENTATION | {"decoder": register_plugin(StatefulDecoder), "averaging": 0}
    settings |= {"crop": "whole", "batch_size": 1}
    add_one = optax.stateless(lambda gradients, _: optax.tree.ones_like(gradients))
    first, repeated, longer = (
        run_trainer(count, settings, samples=SYNTHETIC_DATASET.train[:1], optimizer=add_one) for count in (1, 1, 3)
    )
    assert first.trainer.get_learning_rate(0, 1) is None
    assert not any("rng" in name or "dropout" in name for name in first.final)
    np.testing.assert_allclose(longer.final["decoder.out.kernel"], longer.initial["decoder.out.kernel"] + 3, rtol=1e-6)
    assert_same_weights(first.final, repeated.final)
    means, variances = (
        np.array([run.final[f"decoder.norm.{name}"] for run in (first, longer)]) for name in ("mean", "var")
    )
    np.testing.assert_allclose(variances, means * (2 - means), atol=1e-5)  # Of values that are 0 or 2.
    assert (variances > 0.8).all()
    assert (means[:, 0] != means[:, 1]).any()  # The mask depends on the seed,
    assert (means[0] != means[1]).any()  # and on the step.
