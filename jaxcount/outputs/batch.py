"""Counts a batch of images and videos, and writes the output files without replacing a file of the user's."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from jaxcount import files
from jaxcount.data import ImageSource, clips
from jaxcount.data import video as video_files
from jaxcount.data.images import is_output_image
from jaxcount.errors import JaxcountError
from jaxcount.outputs import video, writers
from jaxcount.outputs.overlay import check_png_path, draw_overlay, save_png
from jaxcount.outputs.regions import Regions
from jaxcount.outputs.results import ImageResult, PredictResult, count_images
from jaxcount.outputs.writers import is_counts_csv, is_density_npz, open_density_writer, write_counts_csv
from jaxcount.progress import track_progress

if TYPE_CHECKING:
    from jaxcount.inference.counter import Counter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchPlan:
    """The inputs of one prediction command, and the path of each output.

    Attributes:
        preserved_labels: Label files that already existed. They may hold corrections, so they are never replaced.
    """

    images: Sequence[ImageSource]
    videos: Sequence[ImageSource]
    csv: Path | None
    npz: Path | None
    plot: Path | None
    overlay_paths: dict[ImageSource, Path]
    point_paths: dict[ImageSource, Path]
    preserved_labels: list[Path] = field(default_factory=list)

    @classmethod
    def from_paths(
        cls,
        inputs: Sequence[ImageSource],
        *,
        csv: Path | None,
        npz: Path | None,
        plot: Path | None,
        overlays: Path | None,
        points: Path | None,
        overwrite: bool,
    ) -> "BatchPlan":
        """Validates every output path, so that an invalid one fails before anything is counted."""
        videos = [source for source in inputs if source.source and video_files.is_video_file(Path(source.name))]
        images = [source for source in inputs if source not in videos]
        if videos and (npz or points):
            raise JaxcountError(f"{videos[0].name}: is a video, and --npz and --points apply only to images")
        if plot and not videos:
            raise JaxcountError("--plot draws a video's counts over time, and no input is a video")
        overlay_paths = _map_paths(images, overlays, ".overlay.png") | _map_paths(videos, overlays, ".overlay.mp4")
        output_paths = [path for path in (csv, npz, plot, *{overlays, points}) if path]
        for path in filter(None, (csv, npz, plot)):
            if sum(other.resolve().is_relative_to(path.resolve()) for other in output_paths) > 1:
                raise JaxcountError(f"{path}: is named for two outputs")
        _check_replaceable(csv, is_counts_csv, overwrite)
        _check_replaceable(npz, is_density_npz, overwrite)
        if plot:
            check_png_path(plot)
        for path in filter(None, (plot, *overlay_paths.values())):
            _check_replaceable(
                path, video_files.is_output_video if video_files.is_video_file(path) else is_output_image, overwrite
            )
        return cls(images, videos, csv, npz, plot, overlay_paths, _map_paths(images, points, ".json"))


def count_batch(
    counter: "Counter", plan: BatchPlan, regions: Regions | None, scale: float | None, step: int, smooth: float | None
) -> PredictResult:
    """Counts the inputs of `plan` and writes its outputs. The results hold no maps, so memory stays constant."""
    manifest = counter.manifest
    if regions and not regions.size:
        sizes = [image.size_if_readable for image in plan.images]
        sizes += [video_files.read_frame_size(Path(source.name)) for source in plan.videos]
        regions = regions.resolve_size(filter(None, sizes), manifest.view.photo_size)

    def count_frames() -> Iterator[ImageResult]:
        for source in plan.videos:
            frame_count = video_files.read_frame_count(Path(source.name))
            frames = video.count_video(counter, source.name, regions, scale, step)
            frames = track_progress(frames, frame_count and -(-frame_count // step), "Counting")
            results = _write_video_overlay(plan.overlay_paths.get(source), frames, regions)
            yield from video.smooth_counts(results, smooth, manifest.calibration) if smooth else results

    windows = clips.attach_windows(plan.images, manifest.model.frames)
    image_results = track_progress(count_images(counter, windows, regions, scale), len(plan.images), "Counting")
    results = _write_outputs(plan, image_results, count_frames(), manifest.classes, regions)

    log_missing_interval(counter)
    if regions and not manifest.calibration.why_no_interval:
        log.info("The interval was calibrated on whole images, so it is approximate within regions.")
    if flagged := [result for result in results if result.flag]:
        log.warning(
            "%d of the images are flagged, such as %r (%s). Their counts are unreliable, and have no interval.",
            *(len(flagged), flagged[0].name, flagged[0].flag),
        )
    if paths := plan.preserved_labels:
        log.warning("%d label files, such as %r, already exist and are unchanged.", len(paths), str(paths[0]))
    return PredictResult.from_results(results)


def log_missing_interval(counter: "Counter") -> None:
    if reason := counter.manifest.calibration.why_no_interval:
        log.info("There is no interval: %s.", reason)


def _write_outputs(
    plan: BatchPlan,
    image_results: Iterable[ImageResult],
    frame_results: Iterable[ImageResult],
    classes: Sequence[str],
    regions: Regions | None,
) -> list[ImageResult]:
    results = []
    with ExitStack() as open_files:
        # Both files are staged first, so that an unwritable path fails before anything is counted.
        csv_staging = plan.csv and open_files.enter_context(files.write_atomically(plan.csv))
        add_density = plan.npz and open_files.enter_context(open_density_writer(plan.npz, plan.images, classes))
        for image, result in zip(plan.images, image_results, strict=True):
            if add_density:
                add_density(result)
            error = result.error or _write_image_outputs(plan, image, result, regions)
            results.append(replace(result, maps=None, error=error))
        results += frame_results
        if all(result.count is None for result in results):
            others = f"; nor could the other {len(results) - 1} be counted" if len(results) > 1 else ""
            raise JaxcountError(f"{results[0].error}{others}")
        if csv_staging and plan.csv:
            with files.wrap_write_errors(plan.csv):  # Otherwise the inner context attributes an error to the NPZ.
                write_counts_csv(csv_staging, results)
                files.sync_path(csv_staging)
    if plan.plot:
        video.plot_counts(plan.plot, results)
    return results


def _write_image_outputs(
    plan: BatchPlan, image: ImageSource, result: ImageResult, regions: Regions | None
) -> str | None:
    """Writes the overlay and the points. Returns any error's message, so that a failed write loses no count."""
    assert result.maps is not None
    try:
        if path := plan.overlay_paths.get(image):
            save_png(path, _draw_result(image, result, regions))
        if path := plan.point_paths.get(image):
            if os.path.lexists(path):
                plan.preserved_labels.append(path)
            else:
                writers.write_labelme_points(path, image, result.classes, result.maps)
    except JaxcountError as error:
        return str(error)
    except OSError as error:
        return f"{path}: cannot be written ({error.strerror or error})"
    return None


def _write_video_overlay(
    path: Path | None, frames: Iterator[tuple[ImageSource, ImageResult]], regions: Regions | None
) -> list[ImageResult]:
    """Returns the results of `frames` without maps. A failed write loses no count, and is the last result's error."""
    results, add_frame = [], None
    try:
        with ExitStack() as open_files:
            for image, result in frames:
                results.append(replace(result, maps=None))
                if path and result.time is not None and result.maps is not None:
                    add_frame = add_frame or open_files.enter_context(video.open_video_writer(path))
                    add_frame(_draw_result(image, result, regions), result.time)
    except files.WriteError as error:
        results += [replace(result, maps=None) for _, result in frames]
        results[-1] = replace(results[-1], error="; ".join(filter(None, (results[-1].error, str(error)))))
    return results


def _draw_result(image: ImageSource, result: ImageResult, regions: Regions | None) -> Image.Image:
    assert result.maps is not None
    polygons = regions.get_polygons(image) if regions else ()
    return draw_overlay(image, result.maps, result.classes, polygons, result.format_note())


def _map_paths(images: Sequence[ImageSource], directory: Path | None, suffix: str) -> dict[ImageSource, Path]:
    """Returns a unique path in `directory` for each image, in the subdirectories that distinguish the images."""
    if directory is None or not any(image.source for image in images):
        return {}
    if not (ancestor := next(path for path in (directory, *directory.parents) if path.exists())).is_dir():
        raise JaxcountError(f"{ancestor}: is a file, not a directory")
    sources = {image: Path(os.path.abspath(image.name)) for image in images if image.source}  # noqa: PTH100
    root = Path(os.path.commonpath([source.parent for source in sources.values()]))
    if root.is_relative_to(absolute_directory := os.path.abspath(directory)):  # noqa: PTH100
        root = Path(absolute_directory)  # Each output is then beside its image.
    paths, used_paths = {}, set()
    for image, source in sources.items():
        # LabelMe finds a file by the stem, but a.jpg and a.png share one, and many file systems ignore case.
        names = itertools.chain((source.stem, source.name), (f"{source.name}-{n}" for n in itertools.count(2)))
        candidates = (directory / source.parent.relative_to(root) / f"{name}{suffix}" for name in names)
        paths[image] = next(path for path in candidates if str(path).casefold() not in used_paths)
        used_paths.add(str(paths[image]).casefold())
    return paths


def _check_replaceable(path: Path | None, is_previous_output: Callable[[Path], bool], overwrite: bool) -> None:
    if path is None or not os.path.lexists(path):
        return
    if not (path.is_file() and is_previous_output(path)):
        raise JaxcountError(f"{path}: already exists, and is not an output of predict; choose another path")
    if not overwrite:
        raise JaxcountError(f"{path}: already exists. Choose another path, or add --overwrite")
