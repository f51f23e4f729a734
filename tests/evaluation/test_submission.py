import shutil

import numpy as np
import pytest

import jaxcount
from jaxcount import data
from jaxcount.evaluation.submission import write_submission
from tests.fixtures import SYNTHETIC_DATASET, write_points


def test_submit_score_and_evaluate_agree(cli, run, contest, tmp_path):
    cli("submit", run, "--data", contest, "--out", tmp_path / "s.npz")
    assert "not the contest's 100x1x180x320" in cli.err
    with np.load(tmp_path / "s.npz", allow_pickle=False) as file:
        assert {key: file[key].shape for key in file} == {"pred_a": (12, 1, 12, 16), "pred_b": (6, 1, 12, 16)}
    scores = cli("score", tmp_path / "s.npz", "--data", contest)
    for key, split in (("pred_a", ["--split", "a"]), ("pred_b", [])):
        errors = cli("evaluate", run, contest, *split)
        assert 0 <= errors.pop("coverage") <= 1
        assert scores[key] == pytest.approx({name: errors[name] for name in scores[key]}, rel=1e-5)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda maps: maps[:, 0], "has the shape"),
        (lambda maps: maps - 1, "negative"),
        (lambda maps: maps * np.nan, "not finite"),
        (lambda maps: maps + 0j, "not real"),
        (lambda maps: maps.astype(object), "cannot be read"),
    ],
)
def test_score_rejects_invalid_maps(cli, contest, tmp_path, corrupt, message):
    a, b = (np.stack([s.density[None] for s in data.read_dataset(contest).get_split(split)]) for split in "ab")
    np.savez(tmp_path / "s.npz", pred_a=a, pred_b=0.9 * b)
    assert cli("score", tmp_path / "s.npz", "--data", contest)["pred_b"]["score"] == pytest.approx(np.exp(-0.1))
    np.savez(tmp_path / "s.npz", pred_a=a, pred_b=corrupt(b))
    assert message in cli("score", tmp_path / "s.npz", "--data", contest, fails=True)


def test_invalid_maps_do_not_replace_an_existing_submission(run, contest, tmp_path):
    counter = jaxcount.load(run)
    broken = type(counter)(counter.manifest, {name: array * np.nan for name, array in counter.weights.items()})
    np.savez(tmp_path / "s.npz", pred_a=[1], pred_b=[2])
    with pytest.raises(jaxcount.JaxcountError, match="not finite"):
        write_submission(broken, data.read_dataset(contest), tmp_path / "s.npz")
    assert np.load(tmp_path / "s.npz")["pred_b"] == [2]


def test_only_a_submission_is_replaced(run, contest, tmp_path):
    (tmp_path / "labels.csv").write_text("image,x,y")
    np.savez(tmp_path / "maps.npz", pred_a=[1], density=[2])
    for path in (tmp_path / "labels.csv", tmp_path / "maps.npz"):
        content = path.read_bytes()
        with pytest.raises(jaxcount.JaxcountError, match="is not a submission"):
            write_submission(jaxcount.load(run), data.read_dataset(contest), path)
        assert path.read_bytes() == content


@pytest.mark.parametrize("train_format", [None, "csv", "arrow"])
def test_image_directories_are_submitted_in_natural_order(cli, run, contest, tmp_path, train_format):
    root, names = tmp_path / "data", ["1.jpg", "2.jpg", "10.jpg"]
    for directory in (root / "test_a", root / "test_b", root / "val"):
        directory.mkdir(parents=True)
        for name, sample in zip(names, SYNTHETIC_DATASET.test, strict=False):
            sample.image.source.save(directory / name)
    if train_format == "csv":
        write_points(root / "train", SYNTHETIC_DATASET.train[:2])
    elif train_format == "arrow":
        shutil.copytree(contest / "train", root / "train")
    expected = np.stack(list(jaxcount.load(run).densities(root / "test_a" / name for name in names)))[:, None]

    for is_partly_labeled in (False, True):
        if is_partly_labeled:
            for split in ("test_a", "test_b"):
                (root / split / "points.csv").write_text("image,x,y\n10.jpg,5,5")
        cli("submit", run, "--data", root, "--out", tmp_path / "s.npz")
        with np.load(tmp_path / "s.npz") as submission:
            for key in ("pred_a", "pred_b"):
                np.testing.assert_allclose(submission[key], expected, atol=1e-6)
    errors = cli("score", tmp_path / "s.npz", "--data", root)["pred_b"]
    assert (errors["n"], errors["mae"]) == pytest.approx((1, abs(expected[2].sum() - 1)), rel=1e-4)


def test_submit_applies_scale(cli, run, tmp_path):
    image = SYNTHETIC_DATASET.test[0].image.source
    for split in ("test_a", "test_b"):
        (tmp_path / split).mkdir()
        image.resize((2 * image.width, 2 * image.height)).save(tmp_path / split / "1.png")
    counter, densities = jaxcount.load(run), []
    for scale in (0.5, 1):
        cli("submit", run, "--data", tmp_path, "--out", tmp_path / "s.npz", "--scale", scale)
        with np.load(tmp_path / "s.npz") as submission:
            densities.append(submission["pred_b"][0, 0])
        np.testing.assert_allclose(densities[-1], counter.density(tmp_path / "test_b/1.png", scale), atol=1e-6)
    assert not np.allclose(*densities)
