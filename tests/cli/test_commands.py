import json
import os
import subprocess
import sys

import numpy as np
import pytest

import jaxcount
from jaxcount.cli import main
from jaxcount.config.presets import read_config_file
from jaxcount.conversion.checkpoints import import_checkpoint
from jaxcount.runs.transaction import load_weights
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET, format_flags, write_contest, write_points

# In this interpreter, importing torch fails as if it were not installed.
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('jaxcount.train', run_name='__main__')"
)
# Prints the names of the global settings that training and counting changed or added.
LIBRARY_PROGRAM = """
import json, logging, os, sys, jax, numpy as np

def read_settings():
    logger = logging.getLogger("jaxcount")
    environment = {name: value for name, value in os.environ.items() if name.startswith(("JAX", "XLA", "PJRT"))}
    return environment | {"logger": (logger.level, logger.propagate, list(logger.handlers))}

settings, jax_options = read_settings(), dict(jax.config.values)
import jaxcount

images = np.random.default_rng(0).integers(0, 255, (4, 32, 32, 3), np.uint8)
samples = [(image, [[5, 5]]) for image in images]
options = dict(backbone="tiny", decoder="baseline", optimizer="adam", steps=1, resolution=1, zoom=1, colour=0, paste=0)
jaxcount.fit(samples, sys.argv[1], flip_average=False, **options).count(images[0])
changed = [name for name, value in read_settings().items() if settings.get(name) != value]
print(json.dumps(changed + [name for name, value in jax_options.items() if jax.config.values[name] != value]))
"""


def test_demo_needs_no_data_network_or_torch(tmp_path):
    command = sys.executable, "-c", WITHOUT_TORCH, "--json", *format_flags(steps=300, seeds=1, evaluations=1)
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    summary = json.loads(result.stdout)
    assert summary["score"] == summary["test"]["score"] >= 0.85
    assert b"synthetic" in result.stderr
    names = {path.name for path in (tmp_path / "runs/demo").iterdir()}
    assert names == {"run.json", "weights", "metrics.jsonl", "preview.png", "report.html", "submission.npz"}


def test_version_prints_the_package_version(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--version"])
    assert (exit_info.value.code, capsys.readouterr().out) == (0, f"jaxcount {jaxcount.__version__}\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_config_file_is_decoded(tmp_path, encoding):
    (tmp_path / "config.toml").write_text('classes = ["Küken"]', encoding=encoding)
    assert read_config_file(tmp_path / "config.toml") == {"classes": ["Küken"]}


def test_help_imports_no_jax():
    code = (
        "import contextlib, sys; from jaxcount.cli import main\n"
        "for command in 'train', 'pretrain', 'adapt', 'sweep':\n"
        "    with contextlib.suppress(SystemExit): main([command, '--help'])\n"
        "assert not {'jax', 'flax', 'optax'} & sys.modules.keys()"
    )
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert all(option in output for option in ("--tensorboard", "--primitives", "--locality-weight", "--also"))


def test_fit_shows_progress_and_changes_no_global_setting(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "PJRT"))}
    command = sys.executable, "-c", LIBRARY_PROGRAM, tmp_path
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == []
    assert sum(line.startswith("Step 1/1: loss") for line in result.stderr.splitlines()) == 1


def test_contest_preset_finds_base_pth_and_holds_out_validation(cli, tmp_path):
    data = write_contest(tmp_path / "data", labels=None)
    cli("train", "--data", data, "--preset", "baseline", "--steps", 1, "--out", tmp_path / "run")
    assert "2 of its 16 training images are held out" in cli.err
    trained, base = load_weights(tmp_path / "run"), import_checkpoint(data / "base.pth").weights
    assert 0 < np.abs(trained["backbone.conv2.kernel"] - base["backbone.conv2.kernel"]).max() < 1.1e-4
    assert "test split has no labels" in cli("evaluate", tmp_path / "run", data, fails=True)


def test_predict_matches_python(cli, run, tmp_path):
    directory = write_points(tmp_path, SYNTHETIC_DATASET.test[:3])
    images = cli("predict", run, directory, directory / "00.png", directory / "*.png")["images"]
    assert [image["name"] for image in images] == [str(directory / f"0{i}.png") for i in range(3)]
    for image in images:
        assert image["count"] == pytest.approx(jaxcount.load(run).count(image["name"]))
        assert image["low"] < image["count"] < image["high"]
    assert [image["count"] for image in cli("inspect", directory)["images"]] == [
        s.count for s in SYNTHETIC_DATASET.test[:3]
    ]


def test_training_combines_datasets_and_a_config_file(cli, run, tmp_path):
    sets = [write_points(tmp_path / name, SYNTHETIC_DATASET.get_split(name)) for name in ("train", "test")]
    (tmp_path / "config.toml").write_text("epochs = 50\nlearning_rate = 1e-6\n")
    settings = [*format_flags(**SMALL_CONFIG), "--init", run, "--config", tmp_path / "config.toml"]
    summary = cli("train", "--data", sets[0], "--data", sets[1], *settings, "--out", tmp_path / "run")
    counter = jaxcount.load(tmp_path / "run")
    assert (summary["steps"], counter.manifest.training["training_images"]) == (60, 14 + 5)
    np.testing.assert_allclose(
        counter.weights["decoder.out.kernel"], load_weights(run)["decoder.out.kernel"], atol=1e-4
    )
    assert cli("predict", tmp_path / "run", sets[1])["images"][0]["low"] is None
    assert "needs 9 held-out images" in cli.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "--data", "nowhere"], "nowhere: no such file or directory"),
        (["train", "--data", "."], "found no labels"),
        (["train", "--steps", "0"], "steps: input should be greater than 0"),
        (["train", "--steps", "5", "--epochs", "2"], "give one length"),
        (["train", "--config", "typo.toml"], "typo.toml: there is no setting named stepz"),
        (["train", "--init", "absent.pth"], "absent.pth: no such file"),
        (["predict", ".", "broken.jpg"], "is not a run"),
        (["predict", "RUN", "broken.jpg"], "broken.jpg: cannot be read as an image"),
        (["convert", "broken.jpg", "out"], "broken.jpg"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(cli, run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("stepz = 3")
    (tmp_path / "broken.jpg").write_text("not an image")
    assert cause in cli(*(run if word == "RUN" else word for word in arguments), fails=True)
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"typo.toml", "broken.jpg"}


def test_evaluate_warns_about_images_that_the_run_has_seen(cli, run, contest):
    cli("evaluate", run, contest, "--split", "train")
    assert "16 of these 16 images trained or calibrated the run" in cli.err
    cli("evaluate", run, contest)
    assert "trained or calibrated" not in cli.err
