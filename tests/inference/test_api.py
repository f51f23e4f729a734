"""The Python functions of the commands that do not train."""

import json

import numpy as np
import pytest

import jaxcount
from jaxcount.outputs import count_video
from tests.fixtures import SYNTHETIC_DATASET, write_points

IMAGE = np.asarray(SYNTHETIC_DATASET.test[0].image.source)


@pytest.fixture(scope="module")
def counter(run):
    return jaxcount.load(run)


def test_results_have_the_json_of_the_commands(cli, counter, run, tmp_path):
    directory = write_points(tmp_path / "images", SYNTHETIC_DATASET.test[:2])
    predicted, evaluated = jaxcount.predict(counter, directory), jaxcount.evaluate(counter, directory)
    inspected = jaxcount.inspect_data(directory)
    errors = [
        abs(image.count - labels["count"]) for image, labels in zip(predicted.images, inspected.images, strict=True)
    ]
    assert evaluated.errors["mae"] == pytest.approx(np.mean(errors))
    assert cli("predict", run, directory) == predicted.to_json()
    assert cli("evaluate", run, directory) == json.loads(json.dumps(evaluated.to_json()))
    assert cli("inspect", directory) == inspected.to_json()


def test_submit_does_not_modify_the_counter(counter, contest, tmp_path):
    result = jaxcount.submit(counter, contest, tmp_path / "submission.npz", flip_average=False)
    assert counter.manifest.view.flip
    unflipped = np.load(result.submission)["pred_b"].sum((1, 2, 3))
    assert unflipped[0] != pytest.approx(counter.count(IMAGE), rel=1e-5)
    expected_bias = np.mean(unflipped - [sample.count for sample in SYNTHETIC_DATASET.test])
    assert jaxcount.score(result.submission, contest).pred_b["bias"] == pytest.approx(expected_bias, abs=1e-3)


@pytest.mark.parametrize(
    ("call", "parameter"),
    [
        (lambda _: jaxcount.load(None), "run"),
        (lambda _: jaxcount.load("run", precision=["fast"]), "precision"),
        (lambda _: jaxcount.load("run", allow_code="no"), "allow_code"),
        (lambda _: jaxcount.predict(3, __file__), "run"),
        (lambda counter: jaxcount.predict(counter, None), "inputs"),
        (lambda counter: jaxcount.predict(counter, []), "inputs"),
        (lambda counter: jaxcount.predict(counter, __file__, csv=3), "csv"),
        (lambda counter: jaxcount.predict(counter, __file__, regions=3), "regions"),
        (lambda counter: jaxcount.predict(counter, __file__, step=0.5), "step"),
        (lambda counter: jaxcount.evaluate(counter, [3]), "data"),
        (lambda counter: jaxcount.evaluate(counter, "data", split=1), "split"),
        (lambda counter: jaxcount.evaluate(counter, "data", scales=2), "scales"),
        (lambda _: jaxcount.inspect_data("a\0b"), "data"),
        (lambda _: jaxcount.export_run("run", "a.onnx", member="0"), "member"),
        (lambda _: jaxcount.convert_weights("a.pth", None), "out"),
        (lambda counter: jaxcount.submit(counter, None), "data"),
        (lambda _: jaxcount.score(3, "data"), "file"),
        (lambda counter: counter.count(None), "image"),
        (lambda counter: counter.density(3), "image"),
        (lambda counter: counter.estimate(IMAGE, scale="2"), "scale"),
        (lambda counter: counter.counts(IMAGE, scale=0), "scale"),
        (lambda counter: counter.densities("a.png"), "images"),
        (lambda counter: counter.densities(IMAGE), "images"),
        (lambda counter: counter.predict_clip(None), "images"),
        (lambda _: count_video("run", "a.mp4"), "counter"),
    ],
)
def test_an_invalid_argument_is_named(counter, call, parameter):
    with pytest.raises(jaxcount.JaxcountError, match=f"^{parameter} must "):
        call(counter)
