import dataclasses

import numpy as np
import pytest

import jaxcount
from jaxcount.config.training import TrainConfig
from jaxcount.conversion.checkpoints import PretrainedModel
from jaxcount.data import Dataset, ImageSource, Sample
from jaxcount.evaluation.evaluate import evaluate_samples
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runs.manifest import RunManifest
from jaxcount.tasks.class_selection import resolve_classes
from jaxcount.training import initialization
from tests.fixtures import IMAGE_SIZE, SMALL_CONFIG

COLORS = {"red": (230, 40, 40), "blue": (40, 40, 230), "green": (40, 230, 40)}


def draw_scene(rng, **counts):
    """Draws colored squares on a grid, so that none occludes another."""
    names = tuple(name for name, count in counts.items() for _ in range(count))
    points = rng.permutation(np.mgrid[6:60:10, 6:44:10].reshape(2, -1).T)[: len(names)]
    pixels = rng.integers(90, 110, (*IMAGE_SIZE, 3), np.uint8)
    for (x, y), name in zip(points, names, strict=True):
        pixels[y - 3 : y + 3, x - 3 : x + 3] = COLORS[name]
    return Sample(ImageSource.from_any(pixels), points=points.astype(float), classes=names)


def draw_scenes(scene_count, seed):
    rng = np.random.default_rng(seed)
    return [draw_scene(rng, red=rng.integers(13), blue=rng.integers(7)) for _ in range(scene_count)]


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    dataset, settings = (
        Dataset("squares", draw_scenes(24, 0), draw_scenes(12, 1)),
        {"steps": 200, "seeds": 1, "colour": 0, "zoom": 1},
    )
    return jaxcount.fit(dataset, tmp_path_factory.mktemp("run"), **SMALL_CONFIG | settings)


def test_class_counts_are_separate_and_sum_to_the_total(counter):
    image = draw_scene(np.random.default_rng(2), red=2, blue=6).image
    counts = counter.counts(image)
    assert counts == pytest.approx({"blue": 6, "red": 2}, abs=1)
    assert sum(counts.values()) == pytest.approx(counter.count(image), rel=1e-5)
    np.testing.assert_allclose(counter.predict(image).maps.sum(0), counter.density(image))
    assert all(calibration.radius > 0 for calibration in counter.manifest.class_calibrations)


def test_stored_validation_errors_match_evaluate(counter):
    reported, evaluated = counter.manifest.metrics["validation"], evaluate_samples(counter, draw_scenes(12, 1))
    assert evaluated["mae"] == pytest.approx(reported["mae"], abs=1e-4)
    for name in ("blue", "red"):
        assert evaluated["classes"][name]["mae"] == pytest.approx(reported["classes"][name]["mae"], abs=1e-4)


def test_evaluate_includes_unknown_classes_unless_the_run_is_selective(counter, caplog, monkeypatch):
    sample = draw_scene(np.random.default_rng(3), red=3, green=4)
    predicted = counter.count(sample.image)
    assert evaluate_samples(counter, [sample])["bias"] == pytest.approx(predicted - 7, abs=1e-4)
    assert "was not trained on 'green'" in caplog.text
    assert "classes" not in evaluate_samples(counter, [dataclasses.replace(sample, classes=None)])
    monkeypatch.setattr(counter, "manifest", counter.manifest.model_copy(update={"selective": True}))
    assert evaluate_samples(counter, [sample])["bias"] == pytest.approx(predicted - 3, abs=1e-4)


def build_sample(*names):
    return Sample(
        ImageSource.from_any(np.zeros((8, 8))), points=np.ones((len(names), 2)), classes=names if any(names) else None
    )


def resolve_for_samples(training, validation=(), **settings):
    return resolve_classes(
        TrainConfig(**settings), [Dataset(str(i), [s]) for i, s in enumerate(training)], training, validation
    )


@pytest.mark.parametrize(
    ("training", "settings", "expected"),
    [
        ([build_sample(None)], {}, ("object",)),
        ([build_sample("hen"), build_sample()], {}, ("hen",)),
        ([build_sample("hen"), build_sample(None)], {}, ("object",)),
        ([build_sample("hen", "Duck"), build_sample("HEN "), build_sample()], {}, ("Duck", "hen")),
        ([build_sample("hen", "duck"), build_sample(None)], {"classes": "merged"}, ("object",)),
        ([build_sample("hen", "duck", "fox")], {"classes": "Hen, duck,hen"}, ("hen", "duck")),
    ],
)
def test_classes_are_resolved_from_the_labels(training, settings, expected):
    assert resolve_for_samples(training, **settings) == expected


@pytest.mark.parametrize(
    ("training", "settings", "cause"),
    [
        ([build_sample("hen", "duck"), build_sample(None)], {}, "objects of no class"),
        ([build_sample("hen", "duck", "")], {}, "objects of no class"),
        ([build_sample(*map(str, range(33)))], {}, "33 classes"),
        ([build_sample("hen")], {"classes": "fox"}, "no training image has the class 'fox'"),
    ],
)
def test_invalid_classes_are_refused(training, settings, cause):
    with pytest.raises(jaxcount.JaxcountError, match=cause):
        resolve_for_samples(training, **settings)


def test_class_missing_from_a_split_or_dataset_is_logged(caplog):
    assert resolve_for_samples([build_sample("hen"), build_sample("duck", "hen")], [build_sample("fox")]) == (
        "duck",
        "hen",
    )
    assert "Only validation images have 'fox'" in caplog.text
    assert "0 labels no 'duck'" in caplog.text


def test_fine_tuning_matches_classes_by_name():
    old = TrainConfig(backbone="tiny", decoder="baseline", output="zero-inflated", classes="duck,hen")
    new = old.model_copy(update={"classes": ("Hen", "ant", "duck")})
    weights = {name: np.ones((1, *shape), np.float32) for name, shape in get_functional_model(old.model).shapes.items()}
    weights["decoder.out.bias"] = np.float32([[1, 2, 3, 4]])
    source = PretrainedModel(RunManifest(status="finished", model=old.model, classes=old.classes), weights)
    initial = initialization.init_ensemble_weights(new, "old", source)
    assert initial["decoder.out.bias"].tolist() == [[2, 0, 1, 4, 0, 3]]
    assert (initial["decoder.out.kernel"] == 1).all((0, 1, 2, 3)).tolist() == [True, False, True] * 2
