"""The schema of `run.json`, whose field names are stored, and the file names of a run directory."""

import json
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError, model_validator

from jaxcount import files
from jaxcount.config import UNNAMED
from jaxcount.config.model import ModelConfig, Settings, format_validation_error
from jaxcount.errors import JaxcountError, wrap_read_errors

FORMAT_VERSION = 1
MANIFEST, WEIGHTS, CHECKPOINTS = "run.json", "weights", "checkpoints"
COMMITTED, TENSORBOARD = ".committed", "tensorboard"
METRICS, PREVIEW, REPORT, SUBMISSION = "metrics.jsonl", "preview.png", "report.html", "submission.npz"
COVERAGE = 0.9


def scale_size(size: tuple[int, int], scale: float) -> tuple[int, int]:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


class PreprocessingConfig(Settings):
    """How an image is resized, flipped and padded for the network."""

    scale: PositiveFloat = 1.0
    photo_size: tuple[PositiveInt, PositiveInt] | None = None
    """The height and width of the training images, if they all had one size."""
    flip: bool = False
    """Average the predictions for the image and its horizontal flip."""
    exact: bool = False
    """Pad only to the network's size multiple, as a converted model's source did. Each size is then compiled."""

    @property
    def working_size(self) -> tuple[int, int] | None:
        """The size of the training images after resizing, if they all had one size."""
        return self.photo_size and scale_size(self.photo_size, self.scale)

    def get_resize_scale(self, size: tuple[int, int]) -> float:
        """Returns the factor from `size` to `photo_size` if their aspect ratios agree within 2%, and else 1."""
        if self.photo_size is None:
            return 1.0
        by_height, by_width = self.photo_size[0] / size[0], self.photo_size[1] / size[1]
        return by_height if abs(by_height / by_width - 1) < 0.02 else 1.0

    def get_working_scale(self, size: tuple[int, int]) -> float:
        """Returns the factor from `size` to the working resolution, for an image of the training images' view."""
        return self.scale * self.get_resize_scale(size)


class Calibration(Settings):
    """The correction of a class's counts, and their conformal interval."""

    threshold: NonNegativeFloat = 0.0
    """A block of the ensemble's mean map is zeroed unless its count, before `factor`, exceeds this."""
    factor: PositiveFloat = 1.0
    """Multiplies every density."""
    radius: NonNegativeFloat | None = None
    """Half the interval's width, in units of the error scale."""
    images: int = 0
    why_no_interval: str | None = "the run has not been calibrated on held-out images"

    @staticmethod
    def compute_error_scale(count: Any) -> Any:
        """Returns the scale of the error at `count`, between that of independent (power 0.5) and common (1) errors."""
        return (count + 1) ** 0.75

    def compute_interval(self, count: float) -> tuple[float, float] | tuple[None, None]:
        """Returns the bounds of the 90% interval around `count`, or (None, None) if there is no interval."""
        if self.radius is None:
            return None, None
        half_width = self.radius * self.compute_error_scale(count)
        return max(0.0, count - half_width), count + half_width


class OutOfDistributionDetector(Settings):
    """The distribution of the mean backbone features of a run's own images."""

    centre: tuple[float, ...]
    gains: tuple[float, ...] | float = 1
    """Multiplies each channel's offset from `centre`."""
    axes: tuple[tuple[float, ...], ...]
    """The principal axes. The longer an axis, up to 1, the less an offset along it adds to the distance."""
    limit: NonNegativeFloat = 0
    """An image at a greater distance is out of distribution."""

    def compute_distance(self, features: np.ndarray) -> float:
        """Returns the ridge-regularized Mahalanobis distance, up to a constant factor."""
        offset = (features - np.array(self.centre)) * self.gains
        return float(np.sqrt(max(0, offset @ offset - np.square(np.array(self.axes) @ offset).sum())))


class RunManifest(Settings):
    """Everything about a run except its weights."""

    format_version: int = FORMAT_VERSION
    status: Literal["training", "finished", "failed", "backbone"]
    """"backbone" marks weights without a decoder, which serve only as `init`."""
    model: ModelConfig
    view: PreprocessingConfig = PreprocessingConfig()
    calibration: Calibration = Calibration()
    """The calibration of the total over classes."""
    classes: tuple[str, ...] = UNNAMED
    selective: bool = False
    """Whether the user selected `classes`, so that objects of any other class are ignored."""
    class_calibrations: tuple[Calibration, ...] = ()
    """Empty for one class. With several, `calibration` has only an interval, and no threshold or factor."""
    blank_contrast: NonNegativeFloat = 0.0
    """An image with less contrast, in levels of 255, is blank and counts zero."""
    min_contrast: NonNegativeFloat = 0.0
    min_sharpness: NonNegativeFloat = 0.0
    """An image whose `ImageQuality` is below either is flagged."""
    training: dict[str, Any] = Field(default_factory=dict)
    """The resolved settings, the data and the step counts."""
    metrics: dict[str, Any] = Field(default_factory=dict)
    familiar: OutOfDistributionDetector | None = None

    @property
    def calibrations(self) -> tuple[Calibration, ...]:
        """One calibration for each class."""
        return self.class_calibrations or (self.calibration,) * len(self.classes)

    @property
    def seen_digests(self) -> set[str]:
        """The digests of the samples that trained or calibrated this run, or a run that initialized it."""
        return {digest for key in ("digests", "earlier_digests") for digest in self.training.get(key, "").split()}

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if not self.model.channels == len(set(self.classes)) == len(self.classes) == len(self.calibrations):
            raise ValueError("each of the model's channels needs a unique class name and a calibration")
        return self

    def update_training(self, **fields: Any) -> Self:
        """Returns a copy whose `training` record has `fields` added."""
        return self.model_copy(update={"training": self.training | fields})

    def write(self, directory: Path) -> None:
        files.write_text(directory / MANIFEST, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = get_active_directory(directory) / MANIFEST
        if not path.is_file():
            cause = f"it has no {MANIFEST}" if directory.is_dir() else "there is no such directory"
            raise JaxcountError(f"{directory}: is not a run ({cause})")
        with wrap_read_errors(path, "a run manifest"):
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise JaxcountError(f"{directory}: has format {fields['format_version']}; upgrade jaxcount to open it")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise JaxcountError(f"{path}: {format_validation_error(error)}") from error


def get_active_directory(run: Path) -> Path:
    """Returns the directory that holds the current version of `run`: `COMMITTED` during a commit, or `run`."""
    return run / COMMITTED if (run / COMMITTED / MANIFEST).is_file() else run
