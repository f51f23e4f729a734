import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import ImageDraw, ImageOps

import jaxcount
from jaxcount.config.options import RunOptions
from jaxcount.data import ImageSource, Sample, sources, synthetic
from jaxcount.input_pipeline import packing
from jaxcount.input_pipeline.geometry import TrainGeometry
from jaxcount.input_pipeline.pasting import PasteSampler
from jaxcount.input_pipeline.sampling import CropSampler
from jaxcount.runs.transaction import load_weights
from jaxcount.tasks import pretraining_loss
from jaxcount.tasks.adaptation import cross_validation
from jaxcount.tasks.adaptation.distillation import ControlSampler, SubsetWithControls
from jaxcount.tasks.pretraining import PretrainingTask
from jaxcount.training import initialization
from tests.fixtures import IMAGE_SIZE, SYNTHETIC_DATASET, format_flags, write_points
from tests.trees import read_tree

PRETRAIN = {"backbone": "tiny", "steps": 400, "crop": 32, "primitives": 64, "learning_rate": 0.005, "evaluations": 1}
ADAPT_STEPS = 60


@pytest.fixture(scope="module")
def unlabeled_directory(tmp_path_factory):
    directory = write_points(
        tmp_path_factory.mktemp("unlabeled"), synthetic.generate_flock((40, 0, 0), IMAGE_SIZE, seed=3).train
    )
    (directory / "points.csv").unlink()
    return directory


def test_pretext_loss_matches_the_paper():
    tiles = [[1.0, 0], [0, 2], [1, 0], [0, 0]]
    terms = pretraining_loss.compute_counting_terms(
        jnp.array([[*tiles, [3, 0], [2, 4]], [*tiles, [2, 2], [9, 9]]]), margin=10
    )
    assert (terms["agreement"].tolist(), terms["contrast"].tolist()) == ([5, 0], [6, 0])


def test_pretext_sampler_tiles_downsamples_and_converts_to_gray():
    packed = jax.device_put(packing.pack_samples(SYNTHETIC_DATASET.train[:2], TrainGeometry(1, IMAGE_SIZE, 2), False))
    sample_batch = jax.jit(
        jax.vmap(lambda key: pretraining_loss.TileSampler(CropSampler(IMAGE_SIZE), 0.67)(packed, 0, key))
    )
    images = np.array(sample_batch(jax.random.split(jax.random.key(0), 200)))
    is_gray = np.ptp(images, axis=-1).max((2, 3)) < 1e-5
    assert (is_gray == is_gray[:, :1]).all()
    assert is_gray.mean() == pytest.approx(0.67, abs=0.1)
    colored, (first, other) = (
        images[~is_gray[:, 0]],
        (sample.image.read_pixels() / 255 for sample in SYNTHETIC_DATASET.train[:2]),
    )
    np.testing.assert_allclose(colored[0, 1], first[:24, 32:], atol=1e-6)
    assert len(np.unique(colored[:, 4].round(4), axis=0)) == 4
    for half, whole in ((colored[0, 4], first), (colored[0, 5], other)):
        assert np.abs(half - whole.reshape(24, 2, 32, 2, 3).mean((1, 3))).mean() < 0.015


def test_test_split_is_excluded_from_unlabeled_training_images(tmp_path, contest):
    for split in ("train", "Test"):
        (write_points(tmp_path / split, SYNTHETIC_DATASET.train[:2]) / "points.csv").unlink()
    assert [image.source.parent.name for image in sources.read_training_images(str(tmp_path))] == ["train"] * 2
    assert len(sources.read_training_images(str(contest))) == len(SYNTHETIC_DATASET.train)


def test_pretraining_saves_a_backbone_and_reports_a_collapse(unlabeled_directory, tmp_path, cli, monkeypatch):
    result = jaxcount.pretrain(unlabeled_directory, tmp_path / "run", **PRETRAIN)
    # Counting zero everywhere would cost the margin, 10.
    assert max(np.add(result.agreement, result.contrast)) < 9.7
    command = "pretrain", "--data", unlabeled_directory, *format_flags(**PRETRAIN), "--out"
    assert cli(*command, result.run, "--resume") == result.to_json() | {"resumed_from": PRETRAIN["steps"]}
    config, initial = initialization.load_pretrained(RunOptions.from_arguments("x", "y", {"init": result.run}, {}))
    assert config.backbone == "tiny"
    np.testing.assert_array_equal(
        initialization.init_ensemble_weights(config, *initial)["backbone.conv3.kernel"],
        load_weights(result.run)["backbone.conv3.kernel"],
    )
    assert "only a backbone" in cli("predict", result.run, unlabeled_directory, fails=True)

    init_weights, bias = PretrainingTask.init_weights, np.full((1, 64), -50, np.float32)
    monkeypatch.setattr(PretrainingTask, "init_weights", lambda task: init_weights(task) | {"decoder.out.bias": bias})
    assert "collapsed" in cli(*command, tmp_path / "failed", "--steps=1", fails=True)
    assert "failed run" in cli("train", "--init", tmp_path / "failed", "--out", tmp_path / "more", fails=True)


def draw_inverted_scenes(count, seed):
    return [
        Sample(ImageSource.from_any(ImageOps.invert(s.image.source)), s.points)
        for s in synthetic.generate_flock((count, 0, 0), IMAGE_SIZE, seed).train
    ]


def compute_mae(counter, samples):
    return np.mean([abs(counter.count(sample.image) - sample.count) for sample in samples])


def build_adapt_command(run, controls, new_directory, samples):
    """Commands with equal image counts share one compiled step."""
    settings = format_flags(crop=32, steps=ADAPT_STEPS, layers=2, rank=2, most_shift=0.1)
    return "adapt", run, "--data", write_points(new_directory, samples), "--control", controls, *settings


def test_adaptation_learns_a_camera_and_limits_drift(run, unlabeled_directory, tmp_path, cli):
    source_files, samples = read_tree(run), draw_inverted_scenes(12, 1)
    command = build_adapt_command(run, unlabeled_directory, tmp_path / "new", samples)
    summary = cli(*command, "--out", tmp_path / "adapted")
    old, new = jaxcount.load(run), jaxcount.load(tmp_path / "adapted")
    assert source_files == read_tree(run)
    assert {path.name for path in (tmp_path / "adapted").iterdir()} == {"run.json", "weights", "metrics.jsonl"}
    assert compute_mae(new, draw_inverted_scenes(12, 2)) < 0.7 * compute_mae(old, draw_inverted_scenes(12, 2))

    assert summary["new_photos"] == new.manifest.calibration.images == 12
    assert new.manifest.calibration.radius >= old.manifest.calibration.radius
    source_errors = [np.abs(old.predict(sample.image).members - sample.count) for sample in samples]
    assert [member["mae_before"] for member in summary["seeds"]] == pytest.approx(np.mean(source_errors, 0), rel=1e-3)

    assert new.weights.keys() == old.weights.keys()
    changes = {name: new.weights[name][0] - before[0] for name, before in old.weights.items()}
    assert {name.rpartition(".")[0] for name, change in changes.items() if change.any()} == set(summary["layers"])
    for layer in summary["layers"]:
        change = changes[f"{layer}.kernel"]
        assert np.linalg.matrix_rank(change.reshape(-1, change.shape[-1]), tol=1e-5) <= 2
        assert 0 < np.linalg.norm(changes[f"{layer}.bias"]) <= 0.1001

    unconstrained = cli(*command, "--out", tmp_path / "loose", "--locality-weight", 0)
    assert [member["seed"] for member in summary["seeds"]] == [0, 1]
    drift, unconstrained_drift = (sum(member["drift"] for member in each["seeds"]) for each in (summary, unconstrained))
    assert drift < unconstrained_drift / 2
    assert "must not equal" in cli(*command, "--out", run, "--overwrite", fails=True)


def test_adaptation_without_a_gain_writes_nothing_and_reports_both_errors(run, unlabeled_directory, tmp_path, cli):
    source, rng = jaxcount.load(run), np.random.default_rng(0)
    # The labels are the source's first counts, rounded, so an edit has only noise to learn.
    samples = [
        Sample(sample.image, rng.uniform(0, (64, 48), (round(source.count(sample.image)), 2)))
        for sample in synthetic.generate_flock((12, 0, 0), IMAGE_SIZE, seed=5).train
    ]
    output_directory = shutil.copytree(run, tmp_path / "existing")
    expected_files = read_tree(output_directory)
    command = build_adapt_command(run, unlabeled_directory, tmp_path / "new", samples)
    message = cli(*command, "--out", output_directory, "--overwrite", fails=True)
    after, before = map(float, re.search(r"cross-validated MAE ([\d.]+), against ([\d.]+) ", message).groups())
    assert after > before == pytest.approx(compute_mae(source, samples), abs=0.01)
    assert read_tree(output_directory) == expected_files


def test_a_fold_never_samples_or_pastes_a_held_out_image():
    samples = [
        Sample(ImageSource.from_any(np.full((32, 32, 3), 255 * (i % 2), np.uint8)), np.full((1, 2), 16.0))
        for i in range(4)
    ]
    packed, crops = (
        packing.pack_samples(samples, TrainGeometry(1, (32, 32), 2), False),
        CropSampler((32, 32), focus=0.5),
    )
    sample_batch = jax.jit(jax.vmap(ControlSampler(PasteSampler(crops, 1.0), crops), in_axes=(None, 0, 0)))
    for parity in (0, 1):
        data = SubsetWithControls.from_mask(packed, packed, np.arange(4) % 2 == parity)
        batch = sample_batch(data, np.arange(64) % 4, jax.random.split(jax.random.key(0), 64))
        np.testing.assert_allclose(batch.new.image, parity, atol=1e-6)


def test_folds_keep_copies_together_and_video_frames_contiguous():
    frames, _ = synthetic.generate_clip("clip", 0, 9, IMAGE_SIZE, np.random.default_rng(0))
    order = np.random.default_rng(0).permutation(9)
    assert cross_validation.assign_folds([frames[i] for i in order], np.arange(9), 0).tolist() == (order // 3).tolist()

    samples = [
        *SYNTHETIC_DATASET.train[:6],
        *(Sample(ImageSource("copy", sample.image.read_pixels())) for sample in SYNTHETIC_DATASET.train[:3]),
    ]
    folds = cross_validation.assign_folds(samples, cross_validation.group_copies(samples), 0)
    assert folds[6:].tolist() == folds[:3].tolist()
    assert np.bincount(folds[:6]).tolist() == [2, 2, 2]


def test_an_image_is_scored_at_the_strength_that_the_other_folds_select():
    errors = np.array([[9, 0], [1, 2], [1, 2]])
    best_index, image_indices = cross_validation.select_strengths(errors, np.arange(3), np.arange(3))
    assert (best_index, image_indices.tolist()) == (1, [0, 1, 1])


def test_a_gain_within_noise_is_not_significant_however_often_its_images_are_copied():
    gains, groups = np.array([3.0, -2, 2, -1, 1]), np.arange(5)
    assert not cross_validation.is_gain_significant(gains, groups)
    assert not cross_validation.is_gain_significant(np.tile(gains, 20), np.tile(groups, 20))
    assert cross_validation.is_gain_significant(gains + 2, groups)


def test_a_regional_gain_counts_only_if_the_totals_improve_too():
    noisy_gains, groups = np.array([3.0, -2, 2, -1, 1]), np.arange(5)
    assert cross_validation.is_gain_shown(noisy_gains, noisy_gains + 2, groups)
    assert not cross_validation.is_gain_shown(-noisy_gains, noisy_gains + 2, groups)
    assert not cross_validation.is_gain_shown(noisy_gains, noisy_gains, groups)


def draw_buoy_scenes(count, seed):
    """Returns scenes with birds and buoys, of which only the buoys are labeled."""
    rng, samples = np.random.default_rng(seed), []
    for sample in synthetic.generate_flock((count, 0, 0), IMAGE_SIZE, seed).train:
        points, image = rng.uniform(4, (60, 44), (rng.integers(1, 7), 2)), sample.image.source.copy()
        for point in points:
            ImageDraw.Draw(image).circle(tuple(point), 3, "blue")
        samples.append(Sample(ImageSource.from_any(image), points))
    return samples


def test_adaptation_adds_a_class(run, unlabeled_directory, tmp_path):
    records, settings = [], {"new_class": "buoy", "crop": 32, "steps": ADAPT_STEPS}
    samples = draw_buoy_scenes(14, 1)
    result = jaxcount.adapt(
        run, samples, tmp_path / "run", control=unlabeled_directory, callbacks=[records.append], **settings
    )
    assert (list(result.classes), result.seeds[1].seed) == (["object", "buoy"], 1)
    assert [record.step for record in records].count(1) == 1  # Only the final fit calls back.
    old, new = jaxcount.load(run), jaxcount.load(tmp_path / "run")
    assert np.mean([abs(new.counts(s.image)["buoy"] - s.count) for s in draw_buoy_scenes(12, 2)]) < 0.8
    for sample in SYNTHETIC_DATASET.test:
        assert new.counts(sample.image) == pytest.approx({"object": old.count(sample.image), "buoy": 0}, abs=0.6)
