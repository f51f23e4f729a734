import json
from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

import jaxcount
from jaxcount import data
from jaxcount.config.model import ModelConfig
from jaxcount.config.options import RunOptions
from jaxcount.config.presets import load_config
from jaxcount.data import Dataset, ImageSource, Sample, clips, motion, synthetic
from jaxcount.data.splitting import split_train_validation
from jaxcount.inference import engine
from jaxcount.inference.forward import encode_frame
from jaxcount.input_pipeline import packing
from jaxcount.input_pipeline.geometry import TrainGeometry
from jaxcount.input_pipeline.loading import ShardedDataset
from jaxcount.input_pipeline.sampling import CropSampler, FrameWindowSampler
from jaxcount.models.functional_model import get_functional_model
from jaxcount.outputs import contact_sheet
from jaxcount.training import initialization
from tests.fixtures import IMAGE_SIZE, SMALL_CONFIG, SYNTHETIC_DATASET, format_flags


def draw_clip(name, camera=0, frames=6, shape=IMAGE_SIZE):
    return synthetic.generate_clip(name, camera, frames, shape, np.random.default_rng(list(name.encode())))[0]


def list_frame_numbers(image):
    return [clips.parse_frame_position(frame).number for frame in image.window]


@pytest.fixture(autouse=True)
def _isolate_flow_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")


@pytest.fixture(scope="module")
def fdst(tmp_path_factory):
    """One directory per clip, and a VIA file of head boxes beside each frame."""
    root = tmp_path_factory.mktemp("fdst")
    for index, name in enumerate(["train_data/1", "train_data/2", "train_data/3", "train_data/6", "test_data/4"]):
        (root / name).mkdir(parents=True)
        for sample in draw_clip(name, index):
            sample.image.source.save(path := root / f"{sample.image.name}.png")
            boxes = [
                {"name": "rect", "x": x - 2, "y": y - 2, "width": 4, "height": 4} for x, y in sample.points.tolist()
            ]
            entry = {"filename": path.name, "regions": [{"shape_attributes": box} for box in boxes]}
            path.with_suffix(".json").write_text(json.dumps({f"{path.name}1234": entry}))
    return root


def test_window_stops_at_gaps_clip_boundaries_and_cuts():
    first, second = ([sample.image for sample in draw_clip(name)] for name in ("a", "b"))
    cut = ImageSource("a/007", SYNTHETIC_DATASET.train[0].image.source)
    result = clips.attach_windows([cut, *first[3:], *first[:2], second[2]], 3)
    assert list(map(list_frame_numbers, result)) == [
        [7, 7, 7],
        [4, 4, 5],
        [4, 5, 6],
        [5, 6, 6],
        [1, 1, 2],
        [1, 2, 2],
        [3, 3, 3],
    ]
    assert list_frame_numbers(*clips.attach_windows([first[2]], 5, context_frames=first[:2] + first[3:])) == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_splits_are_by_camera_then_clip_then_time_and_no_window_crosses_them(fdst):
    cameras = Dataset("", [frame for index, name in enumerate("abcdef") for frame in draw_clip(name, index // 2)])
    training, validation = split_train_validation([cameras], 0)
    assert not {s.camera for s in training} & {s.camera for s in validation}
    training, validation = split_train_validation([data.read_dataset(fdst)], 0)
    assert (len(training), len({clips.parse_frame_position(s.image).clip for s in validation})) == (18, 1)
    # With only two cameras, the split is by time.
    training, validation = split_train_validation([Dataset("", draw_clip("a", 0) + draw_clip("b", 1))], 0)
    assert sorted(s.image.name for s in validation) == ["a/006", "b/006"]
    training, validation = split_train_validation(
        [Dataset("", [*draw_clip("a", frames=20), SYNTHETIC_DATASET.train[0]])], 0, span=5
    )
    training.remove(next(s for s in training if s.image.name == SYNTHETIC_DATASET.train[0].image.name))
    assert {n for s in training for n in list_frame_numbers(s.image)} == set(range(1, 18))
    assert {n for s in validation for n in list_frame_numbers(s.image)} == {18, 19, 20}


def test_optical_flow_matches_known_motion(tmp_path, monkeypatch):
    frames, true = synthetic.generate_clip("a", 0, 5, (192, 256), np.random.default_rng(0))
    frames = clips.attach_sample_windows(frames, 3)
    result, speeds = np.array(list(map(motion.compute_point_velocities, frames))), np.linalg.norm(true, axis=2)
    # An occluded object has the occluder's flow.
    speeds[np.array([KDTree(frame.points).query(frame.points, 2)[0][:, 1] < 10 for frame in frames])] = np.nan
    errors = np.linalg.norm(result - true, axis=2)
    assert np.median(errors[speeds > 0]) < 0.5
    assert np.median(errors[speeds == 0]) < 0.2
    assert (np.linalg.norm(result, axis=2)[speeds > 1.5] < 0.5).mean() < 0.05
    monkeypatch.setattr(motion, "_compute_displacements", None)
    np.testing.assert_array_equal(motion.compute_point_velocities(frames[2]), result[2])


def test_contact_sheet_has_arrows_only_for_video(tmp_path):
    for name, samples in (("video", draw_clip("a")), ("images", SYNTHETIC_DATASET.train)):
        contact_sheet.write_contact_sheet(tmp_path / f"{name}.png", Dataset(name, samples))
        has_arrows = (np.asarray(Image.open(tmp_path / f"{name}.png")) == (0x39, 0xFF, 0x39)).all(-1).any()
        assert has_arrows == (name == "video")


def test_flow_target_follows_flip_zoom_stride_and_reversal(monkeypatch):
    monkeypatch.setattr(motion, "compute_point_velocities", lambda sample: np.array([[3.0, -2.0]]))
    frames = []
    for t in range(5):
        pixels, (x, y) = np.zeros((96, 96, 3), np.uint8), (42 + 3 * t, 52 - 2 * t)
        pixels[y - 2 : y + 2, x - 2 : x + 2] = 255
        frames.append(ImageSource.from_any(pixels))
    sample = Sample(ImageSource("center", frames[2].source, window=tuple(frames)), points=np.array([[48.0, 48]]))
    packed = jax.device_put(packing.pack_samples([sample], TrainGeometry(1, (80, 80), 2), False, with_motion=True))
    sample_window = partial(
        FrameWindowSampler(CropSampler((80, 80), flip=True, zoom=1.3), 3, max_stride=2, reverse=True), packed, 0
    )
    examples = jax.device_get(jax.jit(jax.vmap(sample_window))(jax.random.split(jax.random.key(0), 48)))

    mass = examples.image[..., 0]
    centers = np.einsum("ntyx,ayx->nta", mass, np.indices((80, 80))) / mass.sum((2, 3))[..., None]
    targets = examples.weighted_flow.sum((1, 2))
    np.testing.assert_allclose(targets, (centers[:, 2] - centers[:, 0]) / 2, atol=0.15)
    assert {(0, 0), (-2, 3), (2, -3), (-2, -3), (4, -6)} <= set(map(tuple, targets.round(2)))


def test_video_shards_have_one_shape_and_include_context_frames(monkeypatch):
    monkeypatch.setattr("jaxcount.input_pipeline.loading.MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr("jaxcount.input_pipeline.loading.SHARD_BYTES", 200_000)
    config = load_config("fast", ("test", {"temporal": "conv", "flow_weight": 1}))
    shards = ShardedDataset(
        clips.attach_sample_windows(draw_clip("a", frames=9), config.frame_span), TrainGeometry(1, (16, 16), 2), config
    )
    packs = [shards.pack_shard(load_index) for load_index in range(shards.schedule.shard_count)]
    assert len(packs) > 1 == len({str(jax.tree.map(np.shape, pack)) for pack in packs})
    expected = shards.get_shard_samples(1)[1].image.window[4].read_pixels()[..., 0]
    np.testing.assert_array_equal(packs[1].select_frame(4).pixels.get_array(1) & 255, expected)


@pytest.mark.parametrize("temporal", ["conv", "conv3d"])
def test_learned_fusion_is_initialized_to_the_single_frame_model(run, temporal):
    settings = {"init": run, "temporal": temporal, "flow_weight": 1}
    config, (origin, source) = initialization.load_pretrained(RunOptions.from_arguments("x", "y", settings, {}))
    window = np.stack([sample.image.read_pixels() for sample in draw_clip("a", frames=3)]).astype(np.float32) / 255

    @partial(jax.jit, static_argnums=0)
    def predict_density(model, weights, images):
        network = get_functional_model(model).build_network({name: members[0] for name, members in weights.items()})
        return network.decode(network.encode(images[None])).density

    fused = predict_density(config.model, initialization.init_ensemble_weights(config, origin, source), window)
    np.testing.assert_allclose(fused, predict_density(source.manifest.model, source.weights, window[1]), atol=1e-7)


def test_temporal_run_streams_like_training_and_encodes_each_frame_once(fdst, contest, tmp_path, cli, monkeypatch):
    settings = format_flags(**SMALL_CONFIG | {"seeds": 1, "steps": 20, "temporal": "conv3d", "flow_weight": 1})
    assert "holds no video" in cli("train", "--data", contest, "--out", tmp_path / "run", *settings, fails=True)
    cli("train", "--data", fdst, "--out", tmp_path / "run", *settings, "--no-flip-average", "--no-count-factor")
    counter, frames = (
        jaxcount.load(tmp_path / "run"),
        [sample.image.read_pixels() for sample in draw_clip("test_data/4", 4)],
    )
    stages, get_program = [], engine.get_program
    monkeypatch.setattr(engine, "get_program", lambda stage, *rest: stages.append(stage) or get_program(stage, *rest))
    counts = [prediction.maps.sum() for prediction in counter.predict_clip(frames)]
    assert sorted(stages) == ["decode"] * 6 + ["encode"] * 6

    network = get_functional_model(counter.manifest.model).build_network(
        {name: each[0] for name, each in counter.weights.items()}
    )
    count_window = jax.jit(lambda window: network.decode(network.encode(window[None] / 255)).density.sum())
    assert counts[2] == pytest.approx(float(count_window(np.stack(frames[1:4]))), rel=2e-3)
    assert counts[2] != pytest.approx(counter.count(frames[2]), rel=2e-3)
    images = cli("predict", tmp_path / "run", fdst / "test_data")["images"]
    assert [image["count"] for image in images] == pytest.approx(counts, rel=1e-5)


@pytest.mark.parametrize(("decoder", "expected"), [("pyramid", [False, True, True]), ("unet", [True, False, True])])
def test_encoded_frame_keeps_only_the_used_levels(decoder, expected):
    model = ModelConfig(decoder=decoder, temporal="conv")
    weights = {
        name: jax.ShapeDtypeStruct((1, *shape), np.float32)
        for name, shape in get_functional_model(model).shapes.items()
    }
    levels = jax.eval_shape(partial(encode_frame, model, "float32"), weights, np.zeros((64, 64, 3), np.uint8))
    assert [level is not None for level in levels] == expected
