"""Replacing a run or an output file loses nothing, whatever fails."""

import json
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxcount import data, files
from jaxcount.outputs import video
from jaxcount.runs.directory import RunDirectory
from jaxcount.runs.manifest import COMMITTED, Calibration, PreprocessingConfig, RunManifest
from jaxcount.runs.provenance import compute_content_digest
from jaxcount.runs.transaction import load_weights
from tests.fixtures import (
    SMALL_CONFIG,
    SYNTHETIC_DATASET,
    assert_same_weights,
    build_random_counter,
    format_flags,
    write_points,
)
from tests.trees import read_tree, write_tree

USER_FILES = {"weights/best.pt": b"best", "checkpoints/10/model.pt": b"ten"}


@contextmanager
def limit_file_size(byte_count):
    """As `ulimit -f` does."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@pytest.mark.parametrize("manifest", [b'{"epochs": 3}', b'{"format_version": 1}', b"[]", b""])
def test_foreign_directory_is_refused_unmodified(cli, contest, run, tmp_path, manifest):
    tree = USER_FILES | {"run.json": manifest, "sweep.json": manifest, "report.html": b"", ".lock": b"theirs"}
    out = write_tree(tmp_path / "out", tree)
    (tmp_path / "sweep.toml").write_text("steps = 1")
    for command in (
        ("train", "--overwrite", "--out"),
        ("train", "--resume", "--out"),
        ("pretrain", "--data", contest, "--overwrite", "--out"),
        ("adapt", run, "--data", contest, "--control", contest, "--overwrite", "--out"),
        ("convert", "--overwrite", contest / "base.pth"),
        ("sweep", tmp_path / "sweep.toml", "--data", contest, "--out"),
    ):
        assert f"{out}: already exists and is not a" in cli(*command, out, fails=True)
        assert read_tree(out) == tree


def test_every_intermediate_state_of_a_commit_is_wholly_old_or_wholly_new(run, tmp_path, monkeypatch):
    old = RunManifest.read(run).model_copy(update={"calibration": Calibration(factor=1)})
    new = old.model_copy(update={"calibration": Calibration(factor=2)})
    out, snapshots = tmp_path / "run", []
    with RunDirectory.lock(out, may_exist=False) as directory:
        directory.save_run(old, {"factor": np.ones(1)})
    write_tree(out, USER_FILES)

    def snapshot_before(function):
        """A snapshot is what a kill before that call would leave."""

        def wrapper(*args, **kwargs):
            tree = {name: contents for name, contents in read_tree(out).items() if ".partial-" not in name}
            if tree not in snapshots:
                snapshots.append(tree)
            return function(*args, **kwargs)

        return wrapper

    with RunDirectory.lock(out, may_exist=True) as directory, monkeypatch.context() as patch:
        directory.start_run(new)
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(Path, name, snapshot_before(getattr(Path, name)))
        patch.setattr(files, "sync_path", snapshot_before(files.sync_path))
        directory.save_run(new, {"factor": np.full(1, 2.0)})

    factors = []
    for index, tree in enumerate(snapshots):
        copy = write_tree(tmp_path / str(index), tree)
        factors.append(RunManifest.read(copy).calibration.factor)
        assert load_weights(copy)["factor"] == factors[-1]
        with RunDirectory.lock(copy, may_exist=True):  # It completes the commit.
            assert not (copy / COMMITTED).exists()
        assert load_weights(copy)["factor"] == RunManifest.read(copy).calibration.factor == factors[-1]
        assert tree.items() >= USER_FILES.items() <= read_tree(copy).items()
    assert (factors[0], factors[-1], len(factors) > 10) == (1, 2, True)
    assert factors == sorted(factors)


def test_atomic_write_syncs_contents_before_the_rename_and_the_parent_after(tmp_path, monkeypatch):
    destination, synced = tmp_path / "new/tree", set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add((os.fstat(descriptor).st_ino, destination.exists())))
    with files.write_atomically(destination) as staging:
        write_tree(staging, {"a/b": b"b"})
    before = {(path.stat().st_ino, False) for path in (tmp_path, destination, destination / "a", destination / "a/b")}
    assert synced == before | {(destination.parent.stat().st_ino, True)}


@pytest.mark.parametrize("command_name", ["train", "convert"])
def test_failed_write_keeps_the_run_and_names_the_file(cli, contest, run, tmp_path, caplog, command_name):
    out = shutil.copytree(run, tmp_path / "run")
    arguments = (
        ["--data", contest, *format_flags(**SMALL_CONFIG), "--out"]
        if command_name == "train"
        else [contest / "base.pth"]
    )
    with limit_file_size(20_000):
        error = cli(command_name, *arguments, out, "--overwrite", fails=True)
    name = ".replacement/checkpoints/1/weights" if command_name == "train" else "weights"
    assert error == f"error: {out / name}: cannot be written (File too large)"
    assert "Traceback" not in cli.err
    assert not [record for record in caplog.records if record.name == "absl" and record.levelname == "ERROR"]
    assert read_tree(out) == read_tree(run)


def test_failed_save_of_a_resumed_run_keeps_its_weights(run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    with (
        RunDirectory.lock(out, may_exist=True) as directory,
        limit_file_size(20_000),
        pytest.raises(files.WriteError, match=f"{out}/weights: cannot be written"),
    ):
        directory.save_run(RunManifest.read(run), load_weights(run))
    assert_same_weights(load_weights(out), load_weights(run))


@pytest.mark.parametrize(("byte_count", "name"), [(30, "counts.csv"), (1000, "maps.npz")])
def test_failed_write_keeps_the_previous_predictions(cli, run, tmp_path, byte_count, name):
    images, out = write_points(tmp_path / "images", SYNTHETIC_DATASET.test[:2]), tmp_path / "out"
    command = ["predict", run, images, "--overwrite", "--csv", out / "counts.csv"]
    command += ["--npz", out / name] if name == "maps.npz" else []
    cli(*command)
    expected = read_tree(out)
    with limit_file_size(byte_count):
        assert cli(*command, fails=True) == f"error: {out / name}: cannot be written (File too large)"
    assert read_tree(out) == expected


def test_pth_export_of_a_run_that_resizes_needs_an_explicit_scale(cli, tmp_path):
    counter = build_random_counter("contest", "baseline", "relu", view=PreprocessingConfig(scale=0.5))
    RunDirectory(tmp_path / "run").save_run(counter.manifest, counter.weights)
    command = "export", tmp_path / "run", tmp_path / "model.pth"
    assert "resizes images by 0.5" in cli(*command, fails=True)
    cli(*command, "--scale", 1)
    expected = (tmp_path / "model.pth").read_bytes()
    with limit_file_size(20_000):
        assert "model.pth: cannot be written (File too large)" in cli(*command, "--scale", 1, "--overwrite", fails=True)
    assert (tmp_path / "model.pth").read_bytes() == expected


def test_failed_video_write_names_the_destination(tmp_path):
    def write_video():
        with video.open_video_writer(tmp_path / "overlay.mp4") as add_frame:
            for index, sample in enumerate(SYNTHETIC_DATASET.train):
                add_frame(sample.image.source, index)

    with limit_file_size(300), pytest.raises(files.WriteError, match=f"^{tmp_path}/overlay.mp4: cannot be written"):
        write_video()
    assert not list(tmp_path.iterdir())


def test_run_does_not_record_its_own_path(run):
    assert not [name for name, contents in read_tree(run).items() if os.fsencode(run.parent) in contents]


def test_resume_refuses_other_images_with_the_same_names_and_labels(cli, run, contest, tmp_path):
    images = write_points(tmp_path / "images", SYNTHETIC_DATASET.train[:2])
    original = compute_content_digest(data.read_dataset(images).train)
    assert compute_content_digest(data.read_dataset(shutil.copytree(images, tmp_path / "moved")).train) == original
    Image.open(images / "00.png").point(lambda value: value // 2).save(images / "00.png")
    modified = compute_content_digest(data.read_dataset(images).train)
    assert modified != original

    out = shutil.copytree(run, tmp_path / "run")
    stored = json.loads((out / "run.json").read_bytes())
    stored["training"]["content_digest"] = modified
    (out / "run.json").write_text(json.dumps(stored))
    assert "image files" in cli(
        "train", "--data", contest, *format_flags(**SMALL_CONFIG), "--out", out, "--resume", fails=True
    )
