import csv
import shutil
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

import jaxcount
from jaxcount import data
from jaxcount.config.model import ModelConfig
from jaxcount.models import functional_model
from jaxcount.models.functional_model import get_functional_model
from jaxcount.sweeps.config import SweepConfig
from jaxcount.sweeps.scoring import EvaluationPlan
from jaxcount.tasks.supervised import JointTask
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET, assert_same_weights, write_points

SHARED = "".join(f"{name} = {value!r}\n" for name, value in SMALL_CONFIG.items())
PLUGIN_SOURCE = """
from flax import nnx

class Linear(nnx.Module):
    def __init__(self, levels, outputs, rngs):
        self.out = nnx.Linear(levels[-1].channels, outputs, rngs=rngs)

    def __call__(self, features):
        return self.out(features[-1])

class Wide(Linear):
    def __call__(self, features):
        return features[-1]

def triple_target(predicted, target):
    return ((predicted - 3 * target) ** 2).sum((1, 2, 3))
"""


def test_hyperparameter_variants_train_jointly_like_separate_runs_and_are_reused(
    contest, run, tmp_path, cli, monkeypatch
):
    (file := tmp_path / "rates.toml").write_text(SHARED + "[grid]\nlearning_rate = [1e-6, 3e-3]\ncount_weight = [0, 1]")
    group_sizes, split_result = [], JointTask.split_result
    monkeypatch.setattr(
        JointTask,
        "split_result",
        lambda task, result: group_sizes.append(len(task.member_configs)) or split_result(task, result),
    )
    command = "sweep", file, "--data", contest, "--out", tmp_path / "out", "--split", "test"
    control, _, default, with_count_loss = (summary := cli(*command))["variants"]
    assert group_sizes == [4]
    assert default["name"] == "learning_rate=0.003, count_weight=0"
    assert_same_weights(jaxcount.load(default["runs"][0]).weights, jaxcount.load(run).weights, 1e-2)
    assert default["mae"] != with_count_loss["mae"]
    assert default["ensemble"]["mae"] == pytest.approx(cli("evaluate", default["runs"][0], contest)["mae"])
    assert default["mae_low"] < default["mae"] < default["mae_high"]
    assert default["difference"] == pytest.approx(default["mae"] - control["mae"])
    with (tmp_path / "out/sweep.csv").open(encoding="utf-8-sig") as table:
        assert [float(row["mae"]) for row in csv.DictReader(table)] == [round(v["mae"], 4) for v in summary["variants"]]
    assert cli(*command) == summary
    assert group_sizes == [4]


def test_stored_results_are_not_reused_for_other_images_with_the_same_labels(cli, tmp_path):
    original = write_points(tmp_path / "original", SYNTHETIC_DATASET.train)
    inverted = shutil.copytree(original, tmp_path / "inverted")
    for path in inverted.glob("*.png"):
        ImageOps.invert(Image.open(path)).save(path)
    (file := tmp_path / "sweep.toml").write_text(SHARED)
    command = "sweep", file, "--out", tmp_path / "out", "--data"
    (first,) = cli(*command, original, "--also", original, "--also", inverted)["variants"]
    _, original_errors, inverted_errors = first["sets"].values()
    assert inverted_errors["mae"] != original_errors["mae"]
    (second,) = cli(*command, inverted)["variants"]
    assert second["runs"] != first["runs"]


def test_plugins_are_swept_and_loaded_only_with_allow_code(contest, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "plugins.py").write_text(PLUGIN_SOURCE)
    (file := tmp_path / "plugins.toml").write_text(
        SHARED + '[variants."<b>"]\ndecoder = "plugins:Linear"\nloss = "plugins:triple_target"\n'
        '[variants.wide]\ndecoder = "plugins:Wide"\n[variants.absent]\ndecoder = "no_such_module:Decoder"'
    )
    sweep_command = "sweep", file, "--data", contest, "--out", tmp_path / "out"
    custom, wide, absent = cli(*sweep_command, "--allow-code")["variants"]
    (run,) = custom["runs"]
    counter = jaxcount.load(run, allow_code=True)
    assert counter.weights["decoder.out.kernel"].ndim == 3  # (members, inputs, outputs), unlike a convolution's.
    errors = [abs(counter.count(sample.image) - sample.count) for sample in SYNTHETIC_DATASET.validation]
    assert custom["ensemble"]["mae"] == pytest.approx(np.mean(errors), rel=1e-3)
    # The loss is least at three times the target, so the fitted factor shows that it was the one minimized.
    assert counter.manifest.calibration.factor == pytest.approx(1 / 3, rel=0.4)
    assert "not 1 channels" in wide["error"]
    assert "found no module no_such_module" in absent["error"]
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<td><b>" not in page

    for command in (
        ("evaluate", run, contest),
        ("export", run, tmp_path / "run.onnx"),
        ("train", "--data", contest, "--init", run, "--out", tmp_path / "more"),
    ):
        assert "needs plugin code (plugins:Linear)" in cli(*command, fails=True)
    assert cli("evaluate", run, contest, "--split", "a", "--allow-code")["mae"] == pytest.approx(
        custom["ensemble"]["mae"]
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[grid]\ndecodr = ['patch']", "no setting named decodr"),
        ("[grid]\ndecoder = 'patch'", "should be a valid list"),
        ("[grid]\nzoom = [2, 2]", "a value twice"),
        ("control = 'x'\n[grid]\nzoom = [1, 2]", "none of its variants"),
        ("[grid]\nzoom = [0.5]", "no variant could be trained"),
    ],
)
def test_invalid_file_is_refused(contest, tmp_path, cli, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    assert cause in cli("sweep", tmp_path / "bad.toml", "--data", contest, "--out", tmp_path / "out", fails=True)


def test_evaluation_sets_exclude_training_images_and_the_test_split(contest):
    dataset = data.read_dataset(contest)
    (fold,) = EvaluationPlan.from_config(SweepConfig(), dataset, None, {}).folds
    assert (fold.evaluation_sets["validation"].samples, fold.dataset.validation) == (dataset.validation, [])
    folds = EvaluationPlan.from_config(SweepConfig(folds=3), dataset, None, {}).folds
    scored = [fold.evaluation_sets[next(iter(fold.evaluation_sets))].samples for fold in folds]
    assert sorted(id(s) for part in scored for s in part) == sorted(map(id, dataset.train + dataset.validation))
    assert not any(set(part) & set(fold.dataset.train) for part, fold in zip(scored, folds, strict=True))


def test_flop_count_matches_the_formula():
    model = get_functional_model(ModelConfig(backbone="contest", decoder="baseline"))
    products = 9 * (3 * 64 + 64 * 64 + (64 * 128 + 128 * 128) / 4 + 128 / 16)
    assert functional_model.count_flops(model, (32, 48)) == 2 * 32 * 48 * products
