"""`jaxcount.fit` and the other training functions, as a Python program calls them."""

import json
import struct
from functools import partial

import numpy as np
import optax
import pytest
from flax import nnx

import jaxcount
from jaxcount.config.options import RunOptions
from jaxcount.data import Dataset
from jaxcount.tasks.supervised import build_supervised_task
from tests.fixtures import SMALL_CONFIG, SYNTHETIC_DATASET

SAMPLES = [(sample.image.read_pixels(), sample.points) for sample in SYNTHETIC_DATASET.train]


class LinearDecoder(nnx.Module):
    def __init__(self, levels, outputs, rngs):
        self.linear = nnx.Linear(levels[-1].channels, outputs, bias_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, features):
        return self.linear(features[-1])


def compute_squared_error(predicted, target):
    return ((predicted - target) ** 2).sum((1, 2, 3))


def interrupt(record):
    raise KeyboardInterrupt


def test_custom_decoder_loss_and_optimizer_train_on_arrays_and_resume(tmp_path):
    settings = SMALL_CONFIG | {
        "decoder": LinearDecoder,
        "loss": compute_squared_error,
        "seeds": 1,
        "steps": 2,
        "averaging": 0,
    }
    fit, records = partial(jaxcount.fit, SAMPLES, tmp_path, resume=True, flip_average=False, **settings), []
    optimizer = optax.sign_sgd(0.125)
    with pytest.raises(KeyboardInterrupt):
        fit(optimizer=optimizer, callbacks=[interrupt])
    # One step of sign descent moves a zero bias by exactly the learning rate.
    assert np.abs(jaxcount.load(tmp_path, allow_code=True).weights["decoder.linear.bias"]).tolist() == [[0.125]]
    for other in (None, optax.sign_sgd(0.25)):
        with pytest.raises(jaxcount.JaxcountError, match=r"cannot be resumed.*custom optimizer"):
            fit(optimizer=other)

    counter = fit(optimizer=optimizer, callbacks=[records.append])
    (record,) = records
    assert (record.step, record.learning_rate) == (2, None)
    assert record.loss_terms == {f"{compute_squared_error.__module__}:compute_squared_error": record.member_loss}
    assert counter.manifest.status == "finished"
    assert fit(optimizer=optax.sign_sgd(0.125)).manifest == counter.manifest  # An equal optimizer, built again.


def test_an_error_in_a_loss_names_its_line_and_leaves_no_run(tmp_path):
    def compute_faulty_loss(predicted, target):
        return predicted.total

    line_number = compute_faulty_loss.__code__.co_firstlineno + 1
    with pytest.raises(jaxcount.JaxcountError, match=rf"AttributeError.*test_fit\.py, line {line_number}\)"):
        jaxcount.fit(SAMPLES, tmp_path / "run", **SMALL_CONFIG | {"loss": compute_faulty_loss, "steps": 2})
    assert not (tmp_path / "run").exists()


def read_tensorboard_scalars(directory):
    """Parses TFRecord framing: an 8-byte length, its checksum, the event, and its checksum."""
    from tensorboardX.proto.event_pb2 import Event

    (path,), scalars, offset = directory.iterdir(), {}, 0
    contents = path.read_bytes()
    while offset < len(contents):
        (length,) = struct.unpack_from("<Q", contents, offset)
        event = Event.FromString(contents[offset + 12 : offset + 12 + length])
        scalars |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
        offset += length + 16
    return scalars


def test_callbacks_metrics_file_and_tensorboard_get_the_same_records(contest, tmp_path, caplog):
    caplog.set_level("INFO")
    records, fit = [], partial(jaxcount.fit, contest, tmp_path, **SMALL_CONFIG)
    counter = fit(callbacks=[records.append], tensorboard=True)
    rows = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert rows == [record.to_json() for record in records]
    assert [record.step for record in records if record.validation] == [15, 30, 45, 60]
    assert np.all(np.diff([0, *(record.elapsed_seconds for record in records)]) > 0)

    last = records[-1]
    assert records[0].learning_rate == pytest.approx(3e-3 * 0.5 / (0.05 * 60))  # The middle of the first warmup step.
    assert last.member_loss == pytest.approx(np.add(last.loss_terms["poisson"], last.loss_terms["blocks"]), rel=1e-5)
    expected = counter.manifest.metrics["validation_before_factor"]
    assert last.validation["member_mae"] == pytest.approx(expected["member_mae"], rel=1e-4)
    assert np.mean(last.validation["member_bias"]) == pytest.approx(expected["bias"], abs=1e-4)
    assert f"uncalibrated MAE {expected['mae']:.2f} on 12 validation images" in caplog.text

    scalars = {(record.step, name): value for record in records for name, value in record.to_scalars().items()}
    assert scalars[60, "train/poisson/1"] == last.loss_terms["poisson"][1]
    assert read_tensorboard_scalars(tmp_path / "tensorboard") == pytest.approx(scalars, rel=1e-6)
    with pytest.raises(jaxcount.JaxcountError, match="was the built-in muon, not a custom one"):
        fit(resume=True, optimizer=optax.sgd(0.1))
    fit(overwrite=True, steps=1)
    assert not (tmp_path / "tensorboard").exists()


def test_resolved_config_has_no_auto_setting(tmp_path):
    options = RunOptions.from_arguments(SAMPLES, tmp_path, {"backbone": "tiny"}, {})
    task = build_supervised_task(options, [Dataset("data", SYNTHETIC_DATASET.train, SYNTHETIC_DATASET.validation)])
    assert [name for name, value in task.config if value == "auto"] == []
    assert (task.config.resolution, task.config.kernel_width) == (task.geometry.resolution, task.geometry.kernel_width)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (jaxcount.fit, {"data": 3}, "data"),
        (jaxcount.fit, {"data": []}, "data is empty"),
        (jaxcount.fit, {"out": 3}, "out must be a path"),
        (jaxcount.fit, {"config": {"steps": 3}}, "config must be a path"),
        (jaxcount.fit, {"overwrite": "no"}, "overwrite must be True or False"),
        (jaxcount.fit, {"callbacks": print}, "callbacks must be a list"),
        (jaxcount.fit, {"decoder": 3}, "decoder"),
        (jaxcount.fit, {"seeds": [0, 1]}, "seeds"),
        (jaxcount.fit, {"optimizer": optax.lion}, "optimizer must be a name or an Optax optimizer"),
        (jaxcount.fit, {"optimizer": optax.lion(1e-4), "learning_rate": 1}, "learning_rate has no effect"),
        (jaxcount.pretrain, {"data": None}, "data must be a path"),
        (jaxcount.pretrain, {"data": "x", "decoder": "unet"}, "decoder is not a setting of pretrain"),
        (jaxcount.adapt, {"run": "x", "data": "x", "control": []}, "control must be one or more paths"),
        (jaxcount.adapt, {"run": "x", "data": "x", "control": "x", "new_class": 1}, "new_class must be a string"),
        (jaxcount.sweep, {"config": 3}, "config must be a path"),
        (jaxcount.sweep, {"config": {"grid": {"zoom": 2}}}, "grid.zoom"),
        (jaxcount.sweep, {"config": {"stepz": 2}}, "no setting named stepz"),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(tmp_path, function, arguments, cause):
    with pytest.raises(jaxcount.JaxcountError, match=cause):
        function(**{"out": tmp_path / "out"} | arguments)
    assert not list(tmp_path.iterdir())
