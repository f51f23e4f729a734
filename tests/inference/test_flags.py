"""Flagged images, the choice of scale, and masked pixels."""

from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageFilter

import jaxcount
from jaxcount.data import ImageSource
from jaxcount.evaluation.familiarity import fit_detector
from jaxcount.inference.counter import Counter, Estimate
from jaxcount.inference.scale_selection import prefers_native_size
from jaxcount.outputs import ImageResult
from jaxcount.outputs.video import smooth_counts
from jaxcount.runs.manifest import Calibration, OutOfDistributionDetector
from tests.fixtures import SYNTHETIC_DATASET, write_points

SCENES = [sample.image.source for sample in SYNTHETIC_DATASET.test]
IMAGE = SCENES[0]
MOSAIC = np.concatenate([np.concatenate([SCENES[(row + column) % 6] for column in range(4)], 1) for row in range(4)])


@pytest.fixture(scope="module")
def counter(run):
    return jaxcount.load(run)


@pytest.mark.parametrize("level", [0, 120, 250])
def test_blank_frame_counts_zero_with_no_interval(counter, level):
    frame = (level + np.random.default_rng(0).integers(5, size=(48, 64, 3))).astype(np.uint8)
    assert counter.estimate(frame) == Estimate(0, None, None, "blank")


@pytest.mark.parametrize(
    ("image", "expected_flag"),
    [
        (IMAGE.point(lambda level: level // 6), "low contrast"),
        (IMAGE.filter(ImageFilter.GaussianBlur(2)), "blurred"),
        (IMAGE.filter(ImageFilter.BoxBlur((0, 4))), "blurred"),
        (np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8), "unfamiliar scene"),
    ],
)
def test_flagged_image_has_a_reason_and_no_interval(counter, image, expected_flag):
    estimate = counter.estimate(image)
    assert (estimate.flag, estimate.low, estimate.high) == (expected_flag, None, None)
    assert counter.predict(image).unfamiliar


def test_images_of_the_training_kind_keep_their_interval(counter):
    assert sum(counter.estimate(scene).low is not None for scene in SCENES) >= len(SCENES) - 1


def test_detector_separates_a_shifted_distribution_from_a_multimodal_one():
    rng = np.random.default_rng(0)
    modes = rng.normal(size=(4, 48))
    training, familiar = (modes[rng.integers(4, size=count)] + rng.normal(0, 0.1, (count, 48)) for count in (100, 400))
    detector = fit_detector(training)
    assert np.mean([detector.compute_distance(features) > detector.limit for features in familiar]) < 0.1
    assert all(detector.compute_distance(features) > detector.limit for features in rng.normal(0, 0.4, (100, 48)))


def test_detector_of_a_fixed_camera_tolerates_a_one_percent_change():
    detector = fit_detector(np.random.default_rng(0).normal(1, 1e-4, (30, 48)))
    assert detector.compute_distance(np.full(48, 1.01)) < detector.limit < detector.compute_distance(np.full(48, 1.1))


def test_same_view_is_resized_and_a_mosaic_is_not(counter):
    doubled = IMAGE.resize((128, 96))
    assert counter.estimate(doubled) == counter.estimate(doubled, scale=0.5)
    assert counter.estimate(MOSAIC) == counter.estimate(MOSAIC, scale=1)
    assert counter.count(MOSAIC) > 5 * counter.count(MOSAIC, scale=0.25)
    assert [prediction.scale for prediction in counter.predict_clip([MOSAIC, MOSAIC, doubled])] == [1, 1, 0.5]


@pytest.mark.parametrize(
    ("native", "resized", "expected"),
    [(0.4, 0.9, True), (0.9, 0.4, False), (1.2, 3, False), (0.95, 1.05, True), (0.6, 0.65, None)],
)
def test_scale_follows_the_clearly_smaller_distance(counter, native, resized, expected):
    manifest = counter.manifest.model_copy(
        update={"familiar": OutOfDistributionDetector(centre=[0], axes=[[0]], limit=1)}
    )
    decide = partial(
        prefers_native_size, manifest, ImageSource.from_any(MOSAIC), np.array([resized]), lambda _: np.array([native])
    )
    assert decide() == expected


def test_smaller_image_is_not_kept_at_its_size_for_being_sharper(counter):
    detector = OutOfDistributionDetector(centre=[0], axes=[[0]], limit=1)
    manifest, image = counter.manifest.model_copy(update={"familiar": detector}), IMAGE.crop((0, 0, 48, 36))
    decisions = [
        prefers_native_size(manifest, ImageSource.from_any(image), np.array([resized]), lambda _: np.array([0.4]))
        for resized in (0.9, 1.1)
    ]
    assert decisions == [None, True]


def test_undecided_scale_matters_only_if_the_counts_differ(counter, monkeypatch):
    monkeypatch.setattr("jaxcount.inference.counter.prefers_native_size", lambda *_: None)
    counter = Counter(counter.manifest.model_copy(update={"familiar": None, "min_sharpness": 0}), counter.weights)
    with pytest.raises(jaxcount.JaxcountError, match="cannot infer the scale"):
        counter.estimate(MOSAIC)
    crop = IMAGE.crop((0, 0, 32, 24))
    assert counter.estimate(crop) == Estimate(counter.count(crop, scale=2), None, None, "ambiguous scale", 2)
    with pytest.raises(jaxcount.JaxcountError, match="cannot infer the scale"):
        counter.select_scale(crop)
    monkeypatch.setattr("jaxcount.inference.scale_selection.MAX_COUNT_RATIO", 100)
    assert counter.estimate(crop) == counter.estimate(crop, scale=2)


def test_blank_frames_do_not_decide_the_scale_of_a_clip(counter):
    predictions = list(counter.predict_clip([0 * MOSAIC, MOSAIC // 20, MOSAIC, MOSAIC]))
    assert [(bool(each.flag), each.scale) for each in predictions[:2]] == [(True, 0.25)] * 2
    assert [prediction.scale for prediction in predictions[2:]] == [1, 1]


def test_a_hole_in_a_mosaic_does_not_decide_its_scale(counter):
    mosaic = np.dstack([MOSAIC, np.full(MOSAIC.shape[:2], 255, np.uint8)])
    mosaic[49:95, 65:127, 3] = 0
    assert counter.select_scale(mosaic) == 1


def test_one_blurred_cell_does_not_decide_the_scale_of_a_mosaic(counter):
    mosaic = MOSAIC.copy()
    mosaic[48:96, 64:128] = np.asarray(IMAGE.filter(ImageFilter.GaussianBlur(2)))
    assert counter.select_scale(mosaic) == 1


def test_a_method_that_returns_no_flag_logs_it_once(counter, caplog):
    counter = Counter(counter.manifest, counter.weights)
    assert counter.count(0 * MOSAIC) == counter.density(0 * MOSAIC).sum() == 0
    assert caplog.text.count("is flagged (blank)") == 1


def test_ambiguous_scale_is_refused_by_a_run_with_no_detector(counter):
    counter = Counter(counter.manifest.model_copy(update={"familiar": None}), counter.weights)
    with pytest.raises(jaxcount.JaxcountError, match=r"--scale 0\.25 if it shows the same view, or --scale 1"):
        counter.count(MOSAIC)
    assert counter.estimate(MOSAIC, scale=1).scale == counter.estimate(MOSAIC[:48]).scale == 1


def test_transparent_and_ignored_pixels_count_zero(counter):
    mask = np.zeros((48, 64), bool)
    mask[:, 32:] = True
    transparent = Image.fromarray(np.dstack([IMAGE, 255 * ~mask]).astype(np.uint8))
    for image in (transparent, ImageSource("masked", IMAGE, ignored=lambda: mask)):
        prediction = counter.predict(image)
        assert prediction.maps[..., 8:].sum() == 0 < prediction.maps.sum()
        assert prediction.members.mean() == pytest.approx(prediction.maps.sum(), rel=1e-5)


def test_smoothing_excludes_flagged_frames():
    frames = [ImageResult("v", 4.0, time=0), ImageResult("v", 0.0, flag="blank", time=1), ImageResult("v", 6.0, time=2)]
    results = smooth_counts(frames, seconds=10, calibration=Calibration(radius=0.5))
    assert [(result.count, result.low is None) for result in results] == [(5, False), (0, True), (5, False)]


def test_commands_report_flagged_images(cli, run, tmp_path):
    directory = write_points(tmp_path / "images", SYNTHETIC_DATASET.test[:2])
    Image.new("RGB", IMAGE.size).save(directory / "01.png")
    predicted, evaluated = cli("predict", run, directory), cli("evaluate", run, directory)
    first, blank = predicted["images"]
    assert (predicted["flagged"], evaluated["flagged"], blank["flag"], blank["high"]) == (1, 1, "blank", None)
    assert evaluated["coverage"] == (first["low"] <= SYNTHETIC_DATASET.test[0].count <= first["high"])
