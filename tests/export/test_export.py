import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import jaxcount
from jaxcount.data import synthetic
from jaxcount.export.formats import export_run
from jaxcount.export.onnx_model import build_onnx_model
from jaxcount.runs.manifest import Calibration, PreprocessingConfig
from tests.fixtures import SYNTHETIC_DATASET, build_random_counter

IMAGE = synthetic.generate_flock((1, 0, 0), (150, 201)).train[0].image.read_pixels()
TEST_IMAGE = SYNTHETIC_DATASET.test[0].image
RESIZE_TOLERANCE = 5e-3  # The runtime and Pillow round some resampled pixels differently.


def create_session(model):
    onnx.checker.check_model(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Idle worker threads spin, and slow down concurrent tests.
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same_prediction(session, counter, image, scale=None, tolerance=1e-3):
    counts, density = session.run(["counts", "density"], {"photo": np.ascontiguousarray(image)})
    expected = counter.predict(image, scale).maps
    np.testing.assert_allclose(counts, expected.sum((1, 2)), rtol=tolerance)
    np.testing.assert_allclose(density, expected, atol=10 * tolerance * expected.max())


def test_default_model_matches_prediction_or_rejects_an_ambiguous_size(cli, run, tmp_path):
    cli("export", run, tmp_path / "model.onnx")
    session, counter = create_session(onnx.load(tmp_path / "model.onnx")), jaxcount.load(run)
    for image in (TEST_IMAGE.read_pixels(), IMAGE[:, :150], IMAGE[:3, :5], np.full((48, 64, 3), 90, np.uint8)):
        assert_same_prediction(session, counter, image)
    for size in ((51, 68), (45, 60)):
        assert_same_prediction(session, counter, TEST_IMAGE.read_pixels(size), tolerance=RESIZE_TOLERANCE)
    for image in (
        np.tile(TEST_IMAGE.read_pixels(), (4, 4, 1)),
        TEST_IMAGE.read_pixels((54, 72)),
        TEST_IMAGE.read_pixels((42, 56)),
    ):
        with pytest.raises(InvalidArgument, match="training_size_64x48__export_with_scale_or_resize"):
            session.run(None, {"photo": image})


def test_resize_and_scale_resolve_an_ambiguous_size(run, tmp_path):
    counter = jaxcount.load(run)
    export_run(run, tmp_path / "resize.onnx", resize=True)
    session = create_session(onnx.load(tmp_path / "resize.onnx"))
    for size in ((240, 320), (36, 48)):
        assert_same_prediction(session, counter, TEST_IMAGE.read_pixels(size), 48 / size[0], RESIZE_TOLERANCE)
    export_run(run, tmp_path / "scale.onnx", scale=1)
    session = create_session(onnx.load(tmp_path / "scale.onnx"))
    assert_same_prediction(session, counter, np.tile(TEST_IMAGE.read_pixels(), (4, 4, 1)), scale=1)


@pytest.mark.parametrize(
    ("backbone", "decoder", "output"),
    [
        ("mobilenetv4", "pyramid", "softplus"),
        ("resnet18", "patch", "zero-inflated"),
        ("contest", "unet", "softplus"),
        ("dinov2-small", "upsample", "softplus"),
    ],
)
def test_every_layer_type_matches_prediction(backbone, decoder, output):
    counter = build_random_counter(backbone, decoder, output)
    assert_same_prediction(create_session(build_onnx_model(counter.manifest, counter.weights)), counter, IMAGE[:90])


def test_tiles_classes_and_thresholds_match_prediction():
    settings = {"channels": 2, "classes": ("hen", "duck"), "view": PreprocessingConfig(flip=True)}
    image, uncalibrated = np.tile(IMAGE[:100], (1, 21, 1)), build_random_counter("tiny", "dilated", **settings)
    median_block_count = float(np.median(next(uncalibrated.predict_raw([image])).block_counts[0, 0]))
    calibrations = Calibration(threshold=median_block_count * 0.999, factor=2), Calibration(factor=0.5)
    counter = build_random_counter("tiny", "dilated", **settings, class_calibrations=calibrations)
    assert 0.1 < (counter.predict(image).maps[0] == 0).mean() < 0.9
    assert_same_prediction(create_session(build_onnx_model(counter.manifest, counter.weights)), counter, image)


def test_invalid_exports_are_rejected_and_write_nothing(cli, run, tmp_path):
    (tmp_path / "existing.onnx").write_text("existing")
    assert "already exists" in cli("export", run, tmp_path / "existing.onnx", fails=True)
    assert "only the contest's models" in cli("export", run, tmp_path / "model.pth", fails=True)
    assert "must end in" in cli("export", run, tmp_path / "model.tflite", fails=True)
    assert "no member 2" in cli("export", run, tmp_path / "model.onnx", "--member", 2, fails=True)
    for name, scale in (("model.onnx", 1), ("model.pth", None)):
        with pytest.raises(jaxcount.JaxcountError, match="--resize requires"):
            export_run(run, tmp_path / name, scale, resize=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]
