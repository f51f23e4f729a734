"""Converts a run length in epochs or minutes to steps, and checks that a step fits in device memory."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxcount.errors import JaxcountError
from jaxcount.evaluation.calibration import MIN_CALIBRATION_IMAGES
from jaxcount.input_pipeline.loading import DataLoader
from jaxcount.outputs.report import WORST_IMAGE_COUNT
from jaxcount.runtime import devices, hosts
from jaxcount.training.evaluator import REFERENCE_IMAGE_COUNT, Evaluator
from jaxcount.training.preview import PREVIEW_IMAGE_COUNT
from jaxcount.training.trainer import Trainer, TrainState

log = logging.getLogger(__name__)

PLANNED_TIME_FRACTION = 0.97
"""The fraction of the remaining time that is planned, since a machine's speed drifts."""
MAX_EVALUATION_TIME_FRACTION, MAX_CALIBRATION_TIME_FRACTION = 0.01, 0.15
EXIT_SECONDS = 5.0
"""Reserved for writing the weights and reports, and for the interpreter's exit."""
TIMING_REPEATS = 5
"""The step time is the median of this many measurements, since a process's first steps are its slowest."""
MAX_COMPILED_SHAPES = 4
"""The number of additional compilations that is budgeted for images of mixed sizes."""
MIN_CHECKED_CROP_PIXELS, MAX_MEMORY_FRACTION = 2**20, 0.85


class Timings(NamedTuple):
    """Seconds for one training step, for predicting one image, and for compiling prediction for one more shape."""

    step: float
    image: float = 0
    compilation: float = 0


class TimeBudget(NamedTuple):
    """The deadlines are `time.monotonic` values."""

    total_steps: int
    training_deadline: float = math.inf
    calibration_deadline: float = math.inf
    max_monitored_samples: int | None = None


def estimate_total_steps(
    trainer: Trainer, state: TrainState, loader: DataLoader, evaluator: Evaluator | None, start_time: float
) -> TimeBudget:
    """Returns the budget for the shortest of the config's run lengths. `minutes` is measured from `start_time`."""
    config = trainer.config
    steps_per_epoch = loader.schedule.example_count / config.batch_size
    lengths = [config.steps, config.epochs and math.ceil(round(config.epochs * steps_per_epoch, 6))]
    max_steps = min((max(1, int(each)) for each in lengths if each is not None), default=2**31 // config.batch_size)
    if not config.minutes:
        return TimeBudget(max_steps)

    total_seconds = 60 * config.minutes
    step, image, compilation = measure_timings(trainer, state, loader.data, evaluator, total_seconds)
    if loader.schedule.shard_count > 1:  # Loading the next shard competes with the steps for cores.
        step += loader.load_seconds / loader.schedule.amortization_steps
    monitored_count, calibration_count, shape_count = 0, 0, 1
    if evaluator:
        monitored_count, calibration_count = len(evaluator.monitored_samples), len(evaluator.calibration_samples)
        shape_count = len({sample.image.size for sample in evaluator.factor_samples})
    if config.keep != "validation":  # Otherwise the selected weights would depend on the machine's speed.
        affordable_count = int(MAX_EVALUATION_TIME_FRACTION * total_seconds / max(image, 1e-6))
        monitored_count = min(monitored_count, max(2, affordable_count))
    # A forward pass takes about a third of a step.
    training_loss_seconds = steps_per_epoch * step / 3 if config.keep == "training-loss" else 0
    evaluation_seconds = monitored_count * image + training_loss_seconds + 0.5
    compilation_seconds = min(shape_count - 1, MAX_COMPILED_SHAPES) * compilation
    min_calibration_seconds = MIN_CALIBRATION_IMAGES * image
    calibration_seconds = min(
        compilation_seconds + max(calibration_count, REFERENCE_IMAGE_COUNT) * image,
        max(min_calibration_seconds, MAX_CALIBRATION_TIME_FRACTION * total_seconds),
    )

    # An image in a report is decoded again, and predicted on a single device.
    calibration_deadline = (
        start_time + total_seconds - EXIT_SECONDS - 3 * (PREVIEW_IMAGE_COUNT + WORST_IMAGE_COUNT) * image
    )
    remaining_seconds = calibration_deadline - calibration_seconds - evaluation_seconds - time.monotonic()
    # If the machine slows down, the schedule may finish at the expense of half the calibration images.
    reserved = min(calibration_seconds, max(min_calibration_seconds + compilation_seconds, calibration_seconds / 2))
    if config.evaluations == "epoch":
        affordable_steps = remaining_seconds / (step + evaluation_seconds / max(1, steps_per_epoch))
    else:
        affordable_steps = (remaining_seconds - (config.evaluations - 1) * evaluation_seconds) / step
    if affordable_steps < 1:
        log.warning("%g minutes do not cover start-up and validation, so there is one step.", config.minutes)
    total_steps = hosts.broadcast_json(min(max_steps, max(1, int(PLANNED_TIME_FRACTION * affordable_steps))))
    training_deadline = calibration_deadline - reserved - evaluation_seconds
    return TimeBudget(total_steps, training_deadline, calibration_deadline, monitored_count)


def check_step_memory(trainer: Trainer, state: TrainState, loader: DataLoader, crop: tuple[int, int]) -> None:
    """Refuses a `crop` that does not fit a device even in a microbatch of one."""
    if math.prod(crop) < MIN_CHECKED_CROP_PIXELS:
        return
    required_bytes = trainer.measure_scratch_bytes(state, loader.data)
    available_bytes = devices.get_memory_per_device(len(trainer.sharding.mesh.local_devices))
    if required_bytes > MAX_MEMORY_FRACTION * available_bytes:
        raise JaxcountError(
            f"a step on {crop[1]}x{crop[0]} pixels needs {required_bytes / 2**30:.1f} GiB, and each device has "
            f"{available_bytes / 2**30:.1f}. Train on crops with --crop 512, or downscale with --resolution"
        )


def measure_timings(
    trainer: Trainer, state: TrainState, data: Any, evaluator: Evaluator | None, total_seconds: float
) -> Timings:
    """Times some steps and predictions, and discards their results."""

    def time_steps(step_count: int) -> float:
        return _time_call(lambda: trainer.run_steps(state, data, 0, step_count, 10**6)) / step_count

    time_steps(1)  # Compiles.
    step = time_steps(1)
    if (step_count := hosts.broadcast_json(int(min(total_seconds / 50, 8) / step))) > 1:
        repeats = min(step_count, TIMING_REPEATS)
        step = statistics.median(time_steps(step_count // repeats) for _ in range(repeats))
    if not evaluator:
        return Timings(step)
    weights, samples = jax.device_get(state.weights), evaluator.calibration_samples[:1] * 2 * jax.local_device_count()
    cold, warm = (_time_call(lambda: evaluator.count_samples(weights, samples)) for _ in range(2))
    return Timings(step, warm / max(1, len(samples)), max(0, cold - warm))


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.monotonic()
    jax.block_until_ready(function())
    return time.monotonic() - start_time
