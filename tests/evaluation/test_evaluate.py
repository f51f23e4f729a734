import json

import numpy as np
import pytest

import jaxcount
from jaxcount.config.model import ModelConfig
from jaxcount.data import ImageSource, Sample
from jaxcount.evaluation.counts import CountResults
from jaxcount.evaluation.domain_shift import compute_matched_errors
from jaxcount.evaluation.evaluate import evaluate_run
from jaxcount.evaluation.metrics import compute_contest_score, compute_game
from jaxcount.runs.manifest import RunManifest
from tests.fixtures import SYNTHETIC_DATASET, write_points


def test_game_detects_a_correct_count_at_the_wrong_location():
    sample, density = (
        Sample(ImageSource.from_any(np.zeros((64, 64))), points=np.array([[2.0, 3], [60, 70]])),
        np.zeros((16, 16)),
    )
    density[0, 5] = density[15, 15] = 1
    assert compute_game(density, sample) == pytest.approx([0, 2, 2])


def test_contest_score_counts_an_empty_image_as_an_error_of_one():
    assert compute_contest_score([9, 3, 0], [10, 0, 0]) == pytest.approx(np.exp(-2.1 / 3))


def test_matching_weights_images_to_the_source_count_distribution():
    source = {"held_out": {"true": [10, 10, 10, 100, 5000], "predicted": [11, 11, 11, 105, 0]}}
    manifest = RunManifest(status="finished", model=ModelConfig(), metrics=source)
    true = np.array([10.0, 100, 100, 1000])
    errors = compute_matched_errors(
        manifest, CountResults(true, (true + np.array([2, 10, 10, 500]))[:, None], *np.zeros((5, 4, 3)))
    )
    assert (errors["n"], errors["mae"], errors["source_mae"]) == (3, 4, 2)


def test_evaluate_run_defaults_to_the_test_split(run, contest, caplog):
    counter = jaxcount.load(run)
    result = evaluate_run(counter, contest, match=True, scales=np.array([1.0]))
    errors = [counter.count(sample.image) - sample.count for sample in jaxcount.data.read_dataset(contest).test]
    assert result.sets == {"test": result.errors}
    assert (result.errors["n"], result.errors["mae"]) == pytest.approx((6, np.abs(errors).mean()), rel=1e-4)
    assert json.loads(json.dumps(result.to_json())) == result.errors
    assert result.errors["scales"]["errors"] == [{"scale": 1, "mae": pytest.approx(result.errors["matched"]["mae"])}]
    assert "selected on the test split" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "size"}, "by must be one of"),
        ({"scales": 2}, "scales must be"),
        ({"scales": [1, 0]}, "scales must be"),
        ({"scales": "12"}, "scales must be"),
    ],
)
def test_evaluate_run_rejects_invalid_arguments(run, contest, arguments, message):
    with pytest.raises(jaxcount.JaxcountError, match=message):
        evaluate_run(jaxcount.load(run), contest, **arguments)


def test_scale_search_detects_enlarged_objects(run, tmp_path, cli):
    # Half of each image has another aspect ratio than the training images, so it is not resized automatically.
    halves = [
        (s.image.source.crop((0, 0, 32, 48)), s.points[s.points[:, 0] < 32]) for s in SYNTHETIC_DATASET.validation
    ]
    sources = tmp_path / "enlarged", tmp_path / "original"
    write_points(
        sources[0], [Sample(ImageSource.from_any(image.resize((128, 192))), 4 * points) for image, points in halves]
    )
    write_points(sources[1], SYNTHETIC_DATASET.test)
    pooled = cli("evaluate", run, *sources, "--scales", 0.25, 1, "--plot", tmp_path / "scales.png")
    enlarged, original = pooled["sets"].values()
    assert pooled["n"] == enlarged["n"] + original["n"] == sum(part["n"] for part in pooled["by_count"].values())
    assert (enlarged["scales"]["best_scale"], original["scales"]["best_scale"]) == (0.25, 1)
    assert enlarged["scales"]["scale_share"] > 0.7
    assert enlarged["mae"] <= enlarged["game1"] <= enlarged["game2"] <= enlarged["game3"]
    assert (tmp_path / "scales.png").exists()
    assert evaluate_run(jaxcount.load(run), sources, scales=[0.25, 1]).to_json() == pooled
