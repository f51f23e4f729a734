"""Reports training progress to the console, to TensorBoard and to callbacks."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from jaxcount import files
from jaxcount.progress import ConsoleHandler, console

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30
"""The maximum time between progress lines where there is no progress bar, as in a notebook or a log file."""


@dataclass(frozen=True)
class StepRecord:
    """What a callback receives, about every two seconds and at each evaluation.

    Losses are per-example means over the steps since the previous record. A list has one value per ensemble member.

    Attributes:
        step: The number of completed steps.
        elapsed_seconds: Wall time in the training loop, including that before a resume.
        learning_rate: The decoder's rate in the last step, or None with a custom optimizer.
        loss: The mean of `member_loss`.
        member_loss: The weighted sum of the loss terms.
        loss_terms: Each unweighted loss term, by name.
        validation: Empty except at an evaluation. Errors of the uncalibrated counts of `n` validation images:
            the ensemble's `mae`, `rmse`, `bias` and `score`, and `member_mae`, `member_rmse` and `member_bias`.
    """

    step: int
    total_steps: int
    elapsed_seconds: float
    learning_rate: float | None
    loss: float
    member_loss: list[float]
    loss_terms: dict[str, list[float]]
    validation: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        """Returns the row of `metrics.jsonl`, in which the keys of `validation` are at the top level."""
        row = asdict(self)
        validation = row.pop("validation")
        return row | validation

    def to_scalars(self) -> dict[str, float]:
        """Returns the values by flat names such as "train/poisson/0" (member 0), as experiment trackers take them."""
        values: dict[str, Any] = {"elapsed_seconds": self.elapsed_seconds, "learning_rate": self.learning_rate}
        training: dict[str, Any] = values | {"loss": self.loss, "member_loss": self.member_loss} | self.loss_terms
        scalars: dict[str, float] = {}
        for group, metrics in (("train", training), ("validation", self.validation)):
            for name, value in metrics.items():
                if isinstance(value, list):
                    scalars |= {f"{group}/{name}/{member}": each for member, each in enumerate(value)}
                elif value is not None:
                    scalars[f"{group}/{name}"] = value
        return scalars


type Callback = Callable[[StepRecord], object]


class _ProgressHandler(ConsoleHandler):
    """Passes on the records that the root logger would show, and prints the others."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers and logging.root.isEnabledFor(record.levelno):
            logging.root.handle(record)
        else:
            super().emit(record)


@contextmanager
def enable_progress_logging() -> Iterator[None]:
    """Shows the INFO messages of the "jaxcount" logger, unless the program has configured that logger."""
    logger, handler = logging.getLogger("jaxcount"), _ProgressHandler()
    if logger.level != logging.NOTSET or logger.handlers or not logger.propagate:
        yield
        return
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)
        logger.handlers, logger.propagate = [], True


@contextmanager
def open_monitor(
    start_step: int,
    total_steps: int,
    callbacks: Sequence[Callback],
    tensorboard_directory: Path | None,
    variant_count: int,
) -> Iterator[Callable[[StepRecord, float, bool], None]]:
    """Yields a function of (record, seconds per step, whether the step was an evaluation) that reports one record.

    Args:
        variant_count: The number of sweep variants whose members the ensemble pools, for the label of the MAE.
    """
    has_bar = console.is_terminal and log.isEnabledFor(logging.INFO)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, disable=not has_bar)
    bar_id = bar.add_task("compiling", total=total_steps, completed=start_step)
    step_durations: deque[float] = deque(maxlen=30)
    validation_text, log_time = "", time.monotonic()

    def report_step(record: StepRecord, seconds_per_step: float, is_evaluation: bool) -> None:
        nonlocal validation_text, log_time
        step_durations.append(seconds_per_step)
        if "mae" in (metrics := record.validation):
            validation_text = f", uncalibrated MAE {metrics['mae']:.2f} on {metrics['n']} validation images"
            validation_text += f" ({variant_count} variants pooled)" if variant_count > 1 else ""
        minutes, seconds = divmod(round(median(step_durations) * (total_steps - record.step)), 60)
        text = f"loss {record.loss:.4g}{validation_text}"
        if len(step_durations) > 2:  # The first duration includes compilation.
            text += f", {minutes}:{seconds:02} left"
        bar.update(bar_id, completed=record.step, description=text)
        if not has_bar and (is_evaluation or time.monotonic() > log_time + LOG_INTERVAL_SECONDS):
            log.info("Step %d/%d: %s", record.step, total_steps, text)
            log_time = time.monotonic()
        for callback in callbacks:
            callback(record)

    with ExitStack() as stack:
        if has_bar:
            stack.enter_context(bar)
        if tensorboard_directory:
            callbacks = [stack.enter_context(_open_tensorboard(tensorboard_directory, start_step)), *callbacks]
        yield report_step


@contextmanager
def _open_tensorboard(directory: Path, start_step: int) -> Iterator[Callback]:
    from tensorboardX import SummaryWriter

    def write_record(record: StepRecord) -> None:
        for name, value in record.to_scalars().items():
            writer.add_scalar(name, value, record.step)
        writer.flush()

    with files.wrap_write_errors(directory):
        # `purge_step` hides the events that an interrupted run wrote after its last checkpoint. The path is absolute,
        # because tensorboardX takes a prefix such as "s3:" for a remote file system.
        writer = SummaryWriter(
            str(directory.absolute()), purge_step=start_step + 1, filename_suffix=f".jaxcount-{start_step}"
        )
    with writer:
        yield write_record
