"""What commit 2c9b3ec stored still opens, counts, resumes and is reused."""

import json
import shutil
from pathlib import Path

import pytest

import jaxcount
from tests.fixtures import assert_same_weights, format_flags

FIXTURES = Path(__file__).parent / "format1"
COUNTS = json.loads((FIXTURES / "counts.json").read_bytes())
SETTINGS = {"backbone": "tiny", "decoder": "baseline", "crop": 32, "steps": 400, "seeds": 1}


@pytest.mark.parametrize("name", COUNTS)
def test_stored_run_gives_its_recorded_count(name):
    counter = jaxcount.load(FIXTURES / name, "float32")
    assert counter.count(FIXTURES / "scene.png") == pytest.approx(COUNTS[name], rel=1e-4)


def test_finished_run_keeps_its_interval():
    estimate = jaxcount.load(FIXTURES / "finished").estimate(FIXTURES / "scene.png")
    assert estimate.low < COUNTS["finished"] < estimate.high


def test_unfinished_run_resumes_to_the_finished_weights(cli, tmp_path):
    run = shutil.copytree(FIXTURES / "unfinished", tmp_path / "run")
    summary = cli("train", *format_flags(**SETTINGS), "--out", run, "--resume")
    assert (summary["resumed_from"], summary["steps"]) == (300, 400)
    assert_same_weights(jaxcount.load(run).weights, jaxcount.load(FIXTURES / "finished").weights, tolerance=0.01)


def test_stored_sweep_is_reused_without_training(cli, tmp_path):
    directory = shutil.copytree(FIXTURES / "sweep", tmp_path / "sweep")
    (expected,) = json.loads((directory / "sweep.json").read_bytes())["variants"]
    (variant,) = cli("sweep", FIXTURES / "sweep.toml", "--out", directory)["variants"]
    assert "Training" not in cli.err
    assert Path(variant["runs"][0]).name == Path(expected["runs"][0]).name
    assert variant["mae"] == pytest.approx(expected["mae"])
