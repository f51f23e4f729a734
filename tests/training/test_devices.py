"""Results do not depend on the devices, the hosts, sharded loading or feature caching."""

import json
import os
import shutil
import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

import jaxcount
from jaxcount.config.presets import load_config
from jaxcount.data import ImageSource, Sample
from jaxcount.input_pipeline import geometry, packing
from jaxcount.input_pipeline.loading import ShardedDataset, ShardSchedule
from jaxcount.runs.directory import RunDirectory
from jaxcount.runs.transaction import load_weights
from jaxcount.tasks.components import build_supervised_trainer
from jaxcount.training import feature_cache, initialization
from jaxcount.training.trainer import Trainer
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET, assert_same_weights, format_flags, write_points

SHORT_CONFIG = SMALL_CONFIG | {"seeds": 1, "steps": 8, "evaluations": 2, "batch_size": 4, "zoom": 1, "colour": 0}


def start_process(*arguments, devices):
    command = [sys.executable, "-m", "jaxcount", "train", *map(str, arguments), "--json"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def start_hosts(*commands):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    return [
        start_process(*c, "--coordinator", address, "--hosts", 2, "--host", k, devices=1)
        for k, c in enumerate(commands)
    ]


def test_a_checkpoint_from_two_devices_resumes_alike_on_one_device_and_on_two_hosts(tmp_path, monkeypatch):
    images, save = write_points(tmp_path / "images", SYNTHETIC_DATASET.train), RunDirectory.save_checkpoint

    def save_and_copy(directory, step, *rest):
        save(directory, step, *rest)
        for name in ("one", "hosts") if step == 4 else ():
            shutil.copytree(directory.path, tmp_path / name)

    monkeypatch.setattr(RunDirectory, "save_checkpoint", save_and_copy)
    expected = jaxcount.fit(images, tmp_path / "two", **SHORT_CONFIG).weights
    command = ["--data", images, *format_flags(**SHORT_CONFIG), "--resume", "--out"]
    processes = start_hosts([*command, tmp_path / "hosts"], [*command, tmp_path / "unused"])
    processes.append(start_process(*command, tmp_path / "one", devices=1))
    first, second, single = outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0] * 3, outputs
    assert [json.loads(out)["resumed_from"] for out, _ in (first, single)] == [4, 4]
    assert not second[0]
    assert not (tmp_path / "unused").exists()
    for name in ("one", "hosts"):
        assert_same_weights(load_weights(tmp_path / name), expected, 2e-5)


def test_one_hosts_error_stops_both_with_its_message(tmp_path):
    images = write_points(tmp_path / "images", SYNTHETIC_DATASET.train)
    command = [*format_flags(**SHORT_CONFIG), "--out", tmp_path / "run", "--data"]
    for process in start_hosts([*command, images], [*command, "missing"]):
        _, errors = process.communicate(timeout=300)
        assert process.returncode == 1
        assert "missing: no such file or" in errors
        assert "Traceback" not in errors


def test_the_step_for_a_gpu_computes_in_bfloat16_without_grouped_convolutions_or_host_callbacks(monkeypatch):
    monkeypatch.setattr("jaxcount.runtime.platform._on_cpu", lambda: False)
    config = initialization.resolve_finetuning_settings(
        load_config("fast", ("test", SMALL_CONFIG | {"seeds": 6, "decoder": "dilated"})), False
    )
    resolved = geometry.resolve_geometry(config, SYNTHETIC_DATASET.train, 8)
    trainer = build_supervised_trainer(config, resolved, len(SYNTHETIC_DATASET.train))
    carry = trainer._init_carry(trainer.init_state(initialization.init_ensemble_weights(config, "random", None)))
    data = packing.pack_samples(SYNTHETIC_DATASET.train, resolved, with_points=False)
    exported = jax.export.export(jax.jit(trainer.run_single_step), platforms=["cuda"])(carry, data, 0, 10)

    convolutions = [line for line in exported.mlir_module().splitlines() if "stablehlo.convolution" in line]
    assert trainer.sharding.members_per_microbatch == 3
    assert len(convolutions) >= 8
    assert all("xf32>" not in line and "feature_group_count = 1 " in line for line in convolutions)
    assert "callback" not in exported.mlir_module()
    assert {aval.dtype.name for aval in exported.out_avals} == {"float32", "uint32", "int32"}


def test_cached_features_train_the_same_decoder(monkeypatch):
    no_augmentation = {"crop": "whole", "flip": False, "zoom": 1, "brightness": 0, "contrast": 0, "colour": 0}
    config = initialization.resolve_finetuning_settings(
        load_config("fast", ("test", SMALL_CONFIG | no_augmentation | {"freeze": "backbone", "optimizer": "adamw"})),
        True,
    )
    resolved = geometry.resolve_geometry(config, SYNTHETIC_DATASET.train, 8)
    packed, trainer = (
        packing.pack_samples(SYNTHETIC_DATASET.train, resolved, False),
        build_supervised_trainer(config, resolved, len(SYNTHETIC_DATASET.train)),
    )
    weights, cache = initialization.init_ensemble_weights(config, "random", None), feature_cache.FeatureCache()
    assert cache.precompute_features(trainer, packed, weights)[0] is trainer  # The members' backbones differ.

    weights |= {name: members[[0, 0]] for name, members in weights.items() if name.startswith("backbone")}
    cached_trainer, cached_data = cache.precompute_features(trainer, packed, weights)
    assert cache.precompute_features(trainer, packed, weights)[1].features is cached_data.features
    uncached_state, _ = trainer.run_steps(trainer.init_state(weights), trainer.replicate_data(packed), 0, 5, 5)
    cached_state, _ = cached_trainer.run_steps(
        cached_trainer.init_state(weights), cached_trainer.replicate_data(cached_data), 0, 5, 5
    )
    assert_same_weights(*jax.device_get((cached_state.weights, uncached_state.weights)), 1e-5)


def test_shards_of_one_shape_hold_every_image_in_each_cycle(monkeypatch):
    monkeypatch.setattr("jaxcount.input_pipeline.loading.MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr("jaxcount.input_pipeline.loading.SHARD_BYTES", 20_000)
    samples = [Sample(ImageSource.from_any(np.zeros((10 + 3 * n, 40))), points=np.ones((n, 2))) for n in range(11)]
    shards = ShardedDataset(
        samples, geometry.TrainGeometry(1, (16, 16), 2), load_config("fast", ("test", {"bayes_weight": 1}))
    )
    assert shards.schedule.shard_count == 3
    for load_indices in (range(3), range(3, 6)):
        assert {sample for load_index in load_indices for sample in shards.get_shard_samples(load_index)} == set(
            samples
        )
    packs = [shards.pack_shard(load_index) for load_index in range(6)]
    assert len({str(jax.tree.map(np.shape, pack)) for pack in packs}) == 1
    assert packs[4].densities.values.sum() == pytest.approx(sum(sample.count for sample in shards.get_shard_samples(4)))


def test_shard_loads_cover_the_run_in_whole_cycles():
    locate_step = partial(ShardSchedule(100, 3, 4, 16).locate_step, total_steps=100)
    assert sorted({locate_step(step) for step in range(100)}) == list(enumerate([17, 34, 50, 67, 84, 100]))


def test_a_dataset_that_is_too_large_is_streamed(contest, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcount.input_pipeline.loading.MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr("jaxcount.input_pipeline.loading.SHARD_BYTES", 60_000)
    packed, pack_shard = {}, ShardedDataset.pack_shard
    monkeypatch.setattr(
        ShardedDataset, "pack_shard", lambda shards, index: packed.setdefault(index, pack_shard(shards, index))
    )
    run_steps, checksums = Trainer.run_steps, []

    def record_shard(trainer, state, data, *steps):
        checksums.append(np.asarray(data.pixels.values).sum())
        return run_steps(trainer, state, data, *steps)

    monkeypatch.setattr(Trainer, "run_steps", record_shard)
    jaxcount.fit(contest, tmp_path, **SHORT_CONFIG | {"steps": 24, "evaluations": 1})
    assert len(packed) >= 4
    assert list(packed) == list(range(len(packed)))
    expected = [shard.pixels.values.sum() for shard in packed.values()]
    assert list(dict.fromkeys(checksums)) == expected
