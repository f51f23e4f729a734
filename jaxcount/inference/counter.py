"""A trained ensemble that counts the objects in images."""

import itertools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, get_args

import jax
import numpy as np

from jaxcount import ops
from jaxcount.arguments import build_argument_error, check_choice, parse_scale
from jaxcount.config.model import Weights
from jaxcount.data import ImageLike, ImageSource, clips
from jaxcount.data.sample import STRIDE, get_density_shape
from jaxcount.errors import JaxcountError
from jaxcount.inference.blocks import apply_block_thresholds, sum_blocks
from jaxcount.inference.engine import Engine, EnsembleOutput, Frame
from jaxcount.inference.flags import Flag, ImageQuality, get_flag, measure_color_range, measure_quality
from jaxcount.inference.scale_selection import (
    are_counts_close,
    build_scale_error,
    is_scale_ambiguous,
    prefers_native_size,
)
from jaxcount.runs.manifest import Calibration, RunManifest, scale_size
from jaxcount.runtime.platform import Precision

if TYPE_CHECKING:
    from jaxcount.inference.apply import ApplyFunction

log = logging.getLogger(__name__)

FrameLoader = Callable[[ImageSource, tuple[int, int]], Frame]

MAX_WORKING_PIXELS = 400_000_000


@dataclass(frozen=True)
class Estimate:
    """A count with its 90% interval.

    Attributes:
        low: Lower bound. None, like `high`, if the run has no interval or the image is flagged.
        flag: Why the count is unreliable, or None.
        scale: The `scale` at which the image was counted.
    """

    count: float
    low: float | None
    high: float | None
    flag: Flag | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Prediction:
    """The calibrated output for one image.

    Attributes:
        maps: float32 densities of shape (classes, H/4, W/4). Each sums to the count of its class.
        unfamiliar: Whether `flag` is set. None if it is not, and the run has no out-of-distribution detector.
        members: Each member's total count.
        flag: Why the count is unreliable, or None.
        scale: The `scale` at which the image was counted.
    """

    maps: np.ndarray
    unfamiliar: bool | None
    members: np.ndarray
    flag: Flag | None = None
    scale: float = 1.0

    def estimate(self, count: float, calibration: Calibration) -> Estimate:
        """Returns `count` with its interval, which is withheld if the image is flagged."""
        low, high = (None, None) if self.flag else calibration.compute_interval(count)
        return Estimate(count, low, high, self.flag, self.scale)


class RawPrediction(NamedTuple):
    """What calibration needs of one image: (members, classes, rows, columns) raw block counts, and its statistics."""

    block_counts: np.ndarray
    mean_features: np.ndarray
    color_range: int
    quality: ImageQuality


class Counter:
    """Counts the objects in images, given as paths, PIL images or arrays (uint8, or floats in 0..1).

    Each method's `scale` is the factor by which to resize an image so that its objects have the size that they had in
    the training images. By default `select_scale` selects it.
    """

    def __init__(self, manifest: RunManifest, weights: Weights, precision: Precision = "float32") -> None:
        check_choice("precision", precision, get_args(Precision))
        self.manifest, self.weights, self.precision = manifest, weights, precision
        self.member_count = len(next(iter(weights.values())))
        self._engine = Engine(manifest.model, weights, precision)
        self._logged_flags: set[Flag] = set()

    def count(self, image: ImageLike, scale: float | None = None) -> float:
        """Returns the count over all classes."""
        return float(self._predict_maps(parse_image(image), scale).sum(dtype=np.float64))

    def estimate(self, image: ImageLike, scale: float | None = None) -> Estimate:
        """Returns the count with its 90% interval, or with the reason why it is unreliable."""
        prediction = self.predict(image, scale)
        return prediction.estimate(float(prediction.maps.sum(dtype=np.float64)), self.manifest.calibration)

    def counts(self, image: ImageLike, scale: float | None = None) -> dict[str, float]:
        """Returns the count of each class. They sum to `count`."""
        counts = self._predict_maps(parse_image(image), scale).sum((1, 2), dtype=np.float64)
        return dict(zip(self.manifest.classes, counts.tolist(), strict=True))

    def density(self, image: ImageLike, scale: float | None = None) -> np.ndarray:
        """Returns a float32 map of shape (H/4, W/4), sides rounded up, that sums to `count`."""
        return self._predict_maps(parse_image(image), scale).sum(0)

    def densities(self, images: Iterable[ImageLike], scale: float | None = None) -> Iterator[np.ndarray]:
        """Yields the `density` of each image in order, using every device."""
        predict_maps = partial(self._predict_maps, scale=parse_scale(scale))
        return (maps.sum(0) for maps in self._map_images(predict_maps, parse_images(images)))

    def predict(self, image: ImageLike, scale: float | None = None) -> Prediction:
        """Returns the density map of each class, with each member's count and the image's flag."""
        return self._predict(parse_image(image), scale, _load_frame, use_all_devices=True)

    def predict_all(
        self, images: Iterable[ImageLike], scale: float | None = None
    ) -> Iterator[Prediction | JaxcountError]:
        """Yields each image's prediction in order, using every device, or the error of an image that fails."""
        scale = parse_scale(scale)

        def try_predict(
            image: ImageSource, load_frame: FrameLoader, use_all_devices: bool
        ) -> Prediction | JaxcountError:
            try:
                return self._predict(image, scale, load_frame, use_all_devices)
            except JaxcountError as error:
                return error

        return self._map_images(try_predict, parse_images(images))

    def predict_clip(self, frames: Iterable[ImageLike], scale: float | None = None) -> Iterator[Prediction]:
        """Yields the predictions of consecutive video frames. A temporal run also reads each frame's neighbors."""
        return itertools.chain.from_iterable(
            self._map_images(partial(self._predict, scale=segment_scale), windows)
            for windows, segment_scale in self.split_clip(parse_images(frames), parse_scale(scale))
        )

    def get_apply_fn(
        self, *, scale: float | None = None, per_member: bool = False, per_class: bool = False
    ) -> tuple["ApplyFunction", dict[str, jax.Array]]:
        """Returns `density` as a pure function, with its parameters.

        Args:
            scale, per_member, per_class: The defaults of the function's keywords, so that `jax.jit` needs no static
                arguments.

        Returns:
            `apply_fn(params, images)`, which `ApplyFunction` describes, and `params`: a flat dictionary of the
            weights and batch statistics, each with a leading ensemble axis.
        """
        from jaxcount.inference.apply import build_apply_fn

        return build_apply_fn(self.manifest, self.weights, self.precision, scale, per_member, per_class)

    def split_clip(
        self, frames: Iterable[ImageSource], scale: float | None
    ) -> Iterator[tuple[Iterator[ImageSource], float]]:
        """Yields segments of consecutive `frames`, as temporal windows, each with `scale` or else a selected scale.

        A scale is selected once for each frame size, from the first frame that has enough contrast to decide it.
        """
        for size, group in itertools.groupby(frames, lambda frame: frame.size):
            windows = clips.iterate_windows(group, self.manifest.model.frames)
            resize_scale = self.manifest.view.get_resize_scale(size)
            if scale or not is_scale_ambiguous(self.manifest.view, size):
                yield windows, scale or resize_scale
                continue
            for window in windows:
                pixels = window.read_pixels(compute_working_size(window, self.manifest.view.scale * resize_scale))
                if self._is_blank(pixels) or measure_quality(pixels).contrast < self.manifest.min_contrast:
                    yield iter([window]), resize_scale
                else:
                    yield itertools.chain([window], windows), self.select_scale(window)
                    break

    def select_scale(self, image: ImageLike) -> float:
        """Returns the default `scale` of an image.

        An image with the training images' aspect ratio is either their view at another resolution, and must be resized,
        or a mosaic or crop, and must not be. The interpretation whose features are closer to the training images'
        is selected. Any other image has a scale of 1.

        Raises:
            JaxcountError: The scale is ambiguous, and the image's content does not resolve it.
        """
        image = parse_image(image)
        if not is_scale_ambiguous(self.manifest.view, image.size):
            return self.manifest.view.get_resize_scale(image.size)
        if (prediction := self.predict(image)).flag == "ambiguous scale":
            raise build_scale_error(self.manifest.view, image)
        return prediction.scale

    def predict_raw(self, images: Iterable[ImageLike]) -> Iterator[RawPrediction]:
        """Yields the uncalibrated output for images of the training images' view, in order, using every device."""

        def predict_one(image: ImageSource, load_frame: FrameLoader, use_all_devices: bool) -> RawPrediction:
            window = self._load_window(image, load_frame, self.manifest.view.get_resize_scale(image.size))
            maps, stride, mean_features = self._run_ensemble(image, window, use_all_devices)
            block_counts, pixels = sum_blocks(_zero_masked_cells(maps, image), stride), window[len(window) // 2].pixels
            return RawPrediction(block_counts, mean_features, measure_color_range(pixels), measure_quality(pixels))

        return self._map_images(predict_one, parse_images(images))

    def _predict_maps(
        self,
        image: ImageSource,
        scale: float | None,
        load_frame: FrameLoader | None = None,
        use_all_devices: bool = True,
    ) -> np.ndarray:
        """For the methods whose return value has no flag: logs the first image with each flag."""
        prediction = self._predict(image, scale, load_frame or _load_frame, use_all_devices)
        if prediction.flag and prediction.flag not in self._logged_flags:
            self._logged_flags.add(prediction.flag)
            log.warning(
                "%r is flagged (%s), so its count is unreliable. Later images with this flag are not logged; "
                "Counter.estimate returns the flag of each.",
                *(image.name, prediction.flag),
            )
        return prediction.maps

    def _predict(
        self, image: ImageSource, scale: float | None, load_frame: FrameLoader, use_all_devices: bool
    ) -> Prediction:
        """Counts `image` at `scale` or, if that is None, at the scale that its size and content select."""
        view = self.manifest.view
        predict_at_scale = partial(self._predict_at_scale, image, load_frame, use_all_devices)
        resized, mean_features = predict_at_scale(parse_scale(scale) or view.get_resize_scale(image.size))
        if scale is not None or mean_features is None or not is_scale_ambiguous(view, image.size):
            return resized

        def compute_mean_features(tile: np.ndarray) -> np.ndarray:
            return self._run_ensemble(image, [Frame(tile)], use_all_devices).mean_features

        is_native = prefers_native_size(self.manifest, image, mean_features, compute_mean_features)
        if is_native is False:
            return resized
        native, _ = predict_at_scale(1.0)
        if is_native:
            return native
        if are_counts_close(resized.maps.sum(), native.maps.sum()):
            return resized
        if resized.scale < 1:  # Shrinking a mosaic can lose most of its objects.
            raise build_scale_error(view, image)
        return replace(resized, unfamiliar=True, flag=resized.flag or "ambiguous scale")

    def _predict_at_scale(
        self, image: ImageSource, load_frame: FrameLoader, use_all_devices: bool, scale: float
    ) -> tuple[Prediction, np.ndarray | None]:
        """Returns the prediction and the image's mean features, which are None for a blank image."""
        manifest, window = self.manifest, self._load_window(image, load_frame, scale)
        pixels = window[len(window) // 2].pixels
        maps = np.zeros((len(manifest.classes), *get_density_shape(image.size)), np.float32)
        if self._is_blank(pixels):
            return Prediction(maps, True, np.zeros(self.member_count), "blank", scale), None

        member_maps, stride, mean_features = self._run_ensemble(image, window, use_all_devices)
        working_edges = [ops.compute_cell_edges(side, stride) for side in pixels.shape[:2]]
        image_edges = [ops.compute_cell_edges(side, STRIDE) for side in image.size]
        member_maps = apply_block_thresholds(
            member_maps, stride, [calibration.threshold for calibration in manifest.calibrations]
        )
        factors = [calibration.factor for calibration in manifest.calibrations]
        for index, density in enumerate(member_maps.mean(0)):
            maps[index] = ops.resize_density(density * factors[index], working_edges, image_edges)
        member_counts = member_maps.sum((2, 3), np.float64) @ factors
        if (masked := _zero_masked_cells(maps, image)) is not maps and maps.any():
            member_counts *= masked.sum() / maps.sum()
        flag = get_flag(manifest, pixels, mean_features)
        unfamiliar = bool(flag) if flag or manifest.familiar else None
        return Prediction(masked, unfamiliar, member_counts, flag, scale), mean_features

    def _is_blank(self, pixels: np.ndarray) -> bool:
        return measure_color_range(pixels) < self.manifest.blank_contrast

    def _load_window(self, image: ImageSource, load_frame: FrameLoader, scale: float) -> list[Frame]:
        size = compute_working_size(image, self.manifest.view.scale * scale)
        return [load_frame(frame, size) for frame in image.get_window(self.manifest.model.frames)[::-1]][::-1]

    def _run_ensemble(self, image: ImageSource, window: list[Frame], use_all_devices: bool) -> EnsembleOutput:
        output = self._engine.run(window, self.manifest.view, use_all_devices)
        if not np.isfinite(output.maps).all():
            raise JaxcountError(f"{image.name}: the model's output is not finite")
        return output

    def _map_images[Result](self, function: Callable[..., Result], images: Iterator[ImageSource]) -> Iterator[Result]:
        """Yields `function(image, load_frame=..., use_all_devices=...)` of each image in order, from a thread pool."""
        frame_count = self.manifest.model.frames
        # The extra workers decode ahead, or wait for a neighboring frame. The bounded queue keeps memory constant.
        worker_count = len(self._engine.devices) + 1 + frame_count // 2
        pending: deque[Future[Result]] = deque()
        load_frame = _build_caching_loader(frame_count + worker_count + 1) if frame_count > 1 else _load_frame
        first_images = list(itertools.islice(images, 2))
        with ThreadPoolExecutor(worker_count) as pool:
            for image in itertools.chain(first_images, images):
                pending.append(
                    pool.submit(function, image, load_frame=load_frame, use_all_devices=len(first_images) == 1)
                )
                if len(pending) > worker_count:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)


def parse_image(image: ImageLike) -> ImageSource:
    """Returns the `image` argument of a public function as an image source, or raises `JaxcountError`."""
    if isinstance(image, jax.core.Tracer):
        raise JaxcountError(
            "Counter's methods run on the host, so jax.jit, vmap and grad cannot trace them. "
            "Use the pure function: apply_fn, params = counter.get_apply_fn()"
        )
    try:
        if isinstance(image, str) or not (image is None or np.isscalar(image)):
            return ImageSource.from_any(image)
    except (TypeError, ValueError):
        pass
    raise build_argument_error("image", "a path, a PIL image or an array", image)


def parse_images(images: Iterable[ImageLike]) -> Iterator[ImageSource]:
    """Checks at once that `images` is a collection, and each image when it is consumed."""
    if isinstance(images, jax.core.Tracer):
        parse_image(images)
    if isinstance(images, str | bytes | os.PathLike) or not np.iterable(images):
        raise build_argument_error("images", "an iterable of images", images)
    if (shape := getattr(images, "shape", ()))[2:] in ((3,), (4,)):  # Each row would count as a grayscale image.
        raise JaxcountError(f"images must have the shape (N, H, W, 3), not {shape}; pass [image] for one image")
    return map(parse_image, images)


def compute_working_size(image: ImageSource, scale: float) -> tuple[int, int]:
    """Returns the height and width of `image` after resizing by `scale`, or raises if that has too many pixels."""
    height, width = scale_size(image.size, min(scale, MAX_WORKING_PIXELS))  # A larger scale could overflow.
    if height * width > MAX_WORKING_PIXELS:
        raise JaxcountError(
            f"{image.name}: would be {width}x{height} at this scale, past the limit of "
            f"{MAX_WORKING_PIXELS // 10**6} megapixels"
        )
    return height, width


def _zero_masked_cells(maps: np.ndarray, image: ImageSource) -> np.ndarray:
    """Zeroes the cells of (..., rows, columns) `maps` in which every pixel of `image` is transparent or ignored."""
    valid_fraction = image.get_valid_fraction(maps.shape[-2:])
    return maps if valid_fraction is None else maps * (valid_fraction > 0)


def _load_frame(image: ImageSource, size: tuple[int, int]) -> Frame:
    return Frame(image.read_pixels(size))


def _build_caching_loader(cache_size: int) -> FrameLoader:
    """Returns a loader that gives overlapping windows the same frames, so that each is decoded and encoded once."""
    lock, load_cached = threading.Lock(), lru_cache(cache_size)(_load_frame)

    def load_frame(image: ImageSource, size: tuple[int, int]) -> Frame:
        with lock:
            return load_cached(image, size)

    return load_frame
