"""The counts of an image: in total, by class and by region."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcount.data import ImageLike, ImageSource
from jaxcount.errors import JaxcountError
from jaxcount.outputs.regions import Regions

if TYPE_CHECKING:
    from jaxcount.inference.counter import Counter, Prediction

FRAME_FIELDS = ("video", "frame", "time", "unsmoothed")


@dataclass(frozen=True, eq=False)
class ImageResult:
    """The counts of one image or video frame. With regions, every number and map excludes what is outside them all.

    Attributes:
        count: None if the image could not be counted; `error` then has the cause.
        flag: Why the count is unreliable. A flagged image has no `low` and `high`.
        time: Seconds since the video's first frame.
        unsmoothed: The frame's own count, if `count` is smoothed.
        maps: float32 densities of shape (classes, H/4, W/4). None in a `PredictResult`.
    """

    name: str
    count: float | None = None
    low: float | None = None
    high: float | None = None
    unfamiliar: bool | None = None
    classes: dict[str, float] = field(default_factory=dict)
    regions: dict[str, float] = field(default_factory=dict)
    classes_by_region: dict[str, dict[str, float]] = field(default_factory=dict)
    error: str | None = None
    flag: str | None = None
    scale: float | None = None
    video: str | None = None
    frame: int | None = None
    time: float | None = None
    unsmoothed: float | None = None
    maps: np.ndarray | None = field(default=None, repr=False)

    def to_json(self) -> dict[str, Any]:
        excluded = ("maps",) if self.video else ("maps", *FRAME_FIELDS)
        return {key.name: getattr(self, key.name) for key in fields(self) if key.name not in excluded}

    def get_breakdown(self) -> dict[str, float]:
        """Returns the counts by class and region, keyed by column name. A single class gets no column."""
        columns = {f"region {region}": count for region, count in self.regions.items()}
        if len(self.classes) > 1:
            columns = {f"class {name}": count for name, count in self.classes.items()} | columns
            for region, classes in self.classes_by_region.items():
                columns |= {f"region {region}, class {name}": count for name, count in classes.items()}
        return columns

    def format_note(self) -> str:
        """Returns the flag and any scale other than 1, for display beside the count."""
        scale = None if self.scale in (None, 1) else f"scale {self.scale:.3g}"
        return ", ".join(filter(None, (self.flag and f"flagged: {self.flag}", scale)))


@dataclass(frozen=True)
class PredictResult:
    """The result of `jaxcount.predict`.

    Attributes:
        images: A result for each image, then for each video frame.
        total: Sum of the images' counts. It excludes video frames, which show the same objects repeatedly.
        flagged: Number of flagged images in `total`.
    """

    images: list[ImageResult]
    total: float
    flagged: int

    @classmethod
    def from_results(cls, results: list[ImageResult]) -> "PredictResult":
        images = [result for result in results if not result.video]
        return cls(results, sum(image.count or 0 for image in images), sum(bool(image.flag) for image in images))

    def to_json(self) -> dict[str, Any]:
        return {"images": [result.to_json() for result in self.images], "total": self.total, "flagged": self.flagged}


def count_image(
    counter: "Counter", image: ImageLike, regions: Regions | None = None, scale: float | None = None
) -> ImageResult:
    """Counts one image, within `regions` if they are given. `scale` is as in `Counter`."""
    image = ImageSource.from_any(image)
    regions = regions and regions.resolve_size([image.size], counter.manifest.view.photo_size)
    return _build_result(counter, image, counter.predict(image, scale), regions)


def count_images(
    counter: "Counter", images: Iterable[ImageLike], regions: Regions | None = None, scale: float | None = None
) -> Iterator[ImageResult]:
    """Yields results in order, using every device. The result of an image that fails has only its name and error."""
    # Not `itertools.tee`, which would keep video frames alive in blocks of 57.
    pending: deque[ImageSource] = deque()
    accepted_sizes: set[tuple[int, int]] = set()

    def enqueue_image(image: ImageLike) -> ImageSource:
        pending.append(ImageSource.from_any(image))
        return pending[-1]

    for prediction in counter.predict_all(map(enqueue_image, images), scale):
        image = pending.popleft()
        try:
            if isinstance(prediction, JaxcountError):
                raise prediction
            resolved = regions and regions.resolve_size(accepted_sizes | {image.size}, counter.manifest.view.photo_size)
            accepted_sizes.add(image.size)
            yield _build_result(counter, image, prediction, resolved)
        except JaxcountError as error:
            yield ImageResult(image.name, error=str(error))


def _build_result(
    counter: "Counter", image: ImageSource, prediction: "Prediction", regions: Regions | None
) -> ImageResult:
    def sum_by_class(maps: np.ndarray) -> dict[str, float]:
        return dict(zip(counter.manifest.classes, maps.sum((1, 2), np.float64).tolist(), strict=True))

    maps, classes_by_region = prediction.maps, {}
    if regions is not None:
        union, masks = regions.compute_masks(image)
        classes_by_region = {name: sum_by_class(mask.crop(maps)) for name, mask in masks.items()}
        maps = union.apply(maps)
    classes = sum_by_class(maps)
    return ImageResult(
        image.name,
        **asdict(prediction.estimate(sum(classes.values()), counter.manifest.calibration)),
        unfamiliar=prediction.unfamiliar,
        classes=classes,
        regions={name: sum(counts.values()) for name, counts in classes_by_region.items()},
        classes_by_region=classes_by_region,
        maps=maps,
    )
