import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import jaxcount
from jaxcount.cli import main
from jaxcount.config.presets import load_config
from jaxcount.inference.counter import Counter
from jaxcount.runs.directory import RunDirectory
from jaxcount.runs.manifest import RunManifest
from jaxcount.runs.storage import save_arrays
from jaxcount.runs.transaction import REPLACEMENT, list_checkpoints, load_weights
from jaxcount.training.evaluator import Evaluator
from jaxcount.training.runner import BestMembers
from jaxcount.training.time_budget import Timings
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET, assert_same_weights, format_flags, write_points
from tests.trees import read_tree, write_tree

KILLED_FIT = """
import json, os, signal, sys, jaxcount
kill = lambda record: record.step >= 12 and os.kill(os.getpid(), signal.SIGKILL)
jaxcount.fit(*sys.argv[1:3], resume=True, callbacks=[kill], **json.loads(sys.argv[3]))
"""


def test_resume_after_sigint_and_sigkill_matches_an_uninterrupted_run(cli, contest, run, tmp_path, monkeypatch):
    settings = SMALL_CONFIG | {"steps": 18, "evaluations": 3, "keep": "validation"}
    command = ["train", "--data", str(contest), *format_flags(**settings), "--resume", "--out"]
    cli(*command, tmp_path / "uninterrupted")
    # The interrupted run replaces another, which must stay usable throughout.
    out = shutil.copytree(run, tmp_path / "interrupted")

    def assert_interrupted_at(step):
        assert [path.name for path in list_checkpoints(out / REPLACEMENT)] == [str(step)]
        assert RunManifest.read(out) == RunManifest.read(run)
        assert_same_weights(load_weights(out), load_weights(run))

    def save_or_interrupt(path, arrays):
        save_arrays(path, arrays)
        if path.parent.name == "12":  # Between the two writes of a checkpoint.
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setitem(RunDirectory.save_checkpoint.__globals__, "save_arrays", save_or_interrupt)
        assert main([*command, str(out), "--overwrite"]) == 130
    assert_interrupted_at(6)
    process = subprocess.run([sys.executable, "-c", KILLED_FIT, contest, out, json.dumps(settings)], check=False)
    assert process.returncode == -signal.SIGKILL
    assert_interrupted_at(12)
    assert jaxcount.load(out / REPLACEMENT).count(SYNTHETIC_DATASET.test[0].image) > 0

    summary = cli(*command, out, "--overwrite")
    assert (summary["resumed_from"], summary["steps"]) == (12, 18)
    assert_same_weights(load_weights(out), load_weights(tmp_path / "uninterrupted"))
    rows = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    assert (np.diff([[row["step"], row["elapsed_seconds"]] for row in rows], axis=0) > 0).all()
    assert {path.name for path in out.iterdir()} == {
        "run.json",
        "weights",
        "metrics.jsonl",
        "preview.png",
        "report.html",
    }
    assert summary["calibration"]["images"] == 6  # The other six selected the checkpoint.


def test_run_is_replaced_only_with_overwrite(cli, contest, run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    user_files = dict.fromkeys(["notes.txt", "weights/best.pt", "checkpoints/10.pt", "checkpoints/7/last.pt"], b"mine")
    write_tree(out, user_files)
    command = ["train", "--data", contest, *format_flags(**SMALL_CONFIG), "--out", out]
    assert "already holds a run" in cli(*command, fails=True)
    assert "seed was 0, not 1" in cli(*command, "--resume", "--seed", 1, fails=True)
    assert "the data differ" in cli(*command, "--resume", "--data", "synthetic", fails=True)
    assert "is not a run" in cli(*command[:-1], tmp_path, "--overwrite", fails=True)
    with RunDirectory.lock(out, may_exist=True):
        assert "another process" in cli(*command, "--overwrite", fails=True)
    assert cli(*command, "--resume")["resumed_from"] == 60

    assert cli(*command, "--overwrite")["resumed_from"] == 0
    assert_same_weights(load_weights(out), load_weights(run))  # The same seed gives the same result.
    assert read_tree(out).items() >= user_files.items()
    assert ".partial" not in (out / "report.html").read_text()


def test_damaged_validation_image_fails_before_training(cli, tmp_path):
    write_points(tmp_path / "data/train", SYNTHETIC_DATASET.train)
    last = write_points(tmp_path / "data/val", SYNTHETIC_DATASET.validation) / "11.png"
    last.write_bytes(last.read_bytes()[:200])
    assert "11.png" in cli(
        "train", "--data", tmp_path / "data", *format_flags(**SMALL_CONFIG), "--out", tmp_path / "run", fails=True
    )
    assert not (tmp_path / "run").exists()


def test_non_finite_loss_fails_and_keeps_the_last_checkpoint(cli, contest, run, tmp_path):
    error = cli(
        "train", "--data", contest, *format_flags(**SMALL_CONFIG, learning_rate=1e12), "--out", tmp_path, fails=True
    )
    assert "loss stopped being finite" in error
    assert str(list_checkpoints(tmp_path)[-1]) in error
    assert all(np.isfinite(array).all() for array in load_weights(tmp_path).values())

    out = shutil.copytree(run, tmp_path / "existing")
    cli(
        "train",
        "--data",
        contest,
        *format_flags(**SMALL_CONFIG, learning_rate=1e12),
        "--out",
        out,
        "--overwrite",
        fails=True,
    )
    assert read_tree(out).items() >= read_tree(run).items()


def test_collapsed_model_fails_and_replaces_no_run(cli, contest, run, tmp_path):
    settings = format_flags(
        **SMALL_CONFIG, output="relu", learning_rate=1, l1_weight=1, poisson_weight=0, blocks_weight=0
    )
    command = "train", "--data", contest, *settings, "--out"
    assert "counts zero everywhere" in cli(*command, tmp_path / "new", fails=True)
    assert "failed run" in cli("submit", tmp_path / "new", "--data", contest, fails=True)

    out = shutil.copytree(run, tmp_path / "existing")
    assert "counts zero everywhere" in cli(*command, out, "--overwrite", fails=True)
    assert read_tree(out) == read_tree(run)


def test_collapsed_member_is_dropped(run):
    weights = load_weights(run)
    weights["decoder.out.bias"][0] = -1e4
    evaluator = Evaluator.from_splits(
        load_config("fast", ("test", SMALL_CONFIG)),
        RunManifest.read(run),
        SYNTHETIC_DATASET.train,
        SYNTHETIC_DATASET.validation,
    )
    manifest, kept, _ = evaluator.calibrate_ensemble(weights, epochs=1)
    assert manifest.status == "finished"
    assert_same_weights(kept, {name: members[1:] for name, members in weights.items()})


def test_best_weights_are_selected_per_member():
    best = BestMembers({"w": np.zeros((2, 3))}, np.array([1.0, 1.0])).update(
        {"w": np.ones((2, 3))}, np.array([2.0, 0.5])
    )
    assert (best.weights["w"][:, 0].tolist(), best.errors.tolist()) == ([0, 1], [1, 0.5])


def test_minutes_resolve_to_a_reproducible_step_count(contest, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcount.training.time_budget.measure_timings", lambda *_: Timings(step=50))
    settings = {name: value for name, value in SMALL_CONFIG.items() if name != "steps"}
    timed = jaxcount.fit(contest, tmp_path / "timed", minutes=10, **settings)
    assert timed.manifest.training["steps"] == pytest.approx(11, abs=1)
    repeated = jaxcount.fit(contest, tmp_path / "repeated", steps=timed.manifest.training["steps"], **settings)
    assert_same_weights(repeated.weights, timed.weights)


def test_whole_image_exceeding_memory_is_refused_and_its_crops_train(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcount.runtime.devices.get_memory_limit", lambda: 2**25)
    for index, sample in enumerate(SYNTHETIC_DATASET.train[:2]):
        sample.image.source.resize((1280, 832)).save(tmp_path / f"{index}.jpg")
    (tmp_path / "points.csv").write_text("image,x,y\n0.jpg,1279,831\n1.jpg,5,5")
    command = [
        "train",
        "--data",
        tmp_path,
        *format_flags(**SMALL_CONFIG | {"steps": 1, "seeds": 1}),
        "--out",
        tmp_path / "run",
    ]
    assert "--crop 512" in cli(*command, "--crop", "whole", fails=True)
    assert cli(*command, "--no-flip-average")["steps"] == 1


def test_training_images_fit_the_factor_with_few_validation_images(run):
    weights = load_weights(run)
    weights["decoder.out.bias"] += 1
    evaluator = Evaluator.from_splits(
        load_config("fast", ("test", SMALL_CONFIG)),
        RunManifest.read(run),
        SYNTHETIC_DATASET.train,
        SYNTHETIC_DATASET.validation[:1],
    )
    manifest, _, counts = evaluator.calibrate_ensemble(weights, epochs=1)
    assert (len(counts), manifest.calibration.images, manifest.calibration.radius) == (1, 1, None)
    assert manifest.calibration.factor < 0.7
    predicted = [Counter(manifest, weights).count(sample.image) for sample in SYNTHETIC_DATASET.test]
    assert sum(predicted) == pytest.approx(sum(sample.count for sample in SYNTHETIC_DATASET.test), rel=0.25)
