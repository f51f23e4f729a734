"""Counts the frames of a video, smooths and plots the counts, and encodes overlay videos."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from jaxcount import files
from jaxcount.arguments import PathLike, build_argument_error, parse_integer, parse_path, parse_scale
from jaxcount.data import ImageSource, video
from jaxcount.data.images import OUTPUT_MARKER
from jaxcount.errors import JaxcountError
from jaxcount.outputs import plots
from jaxcount.outputs.regions import Regions
from jaxcount.outputs.results import ImageResult, count_images
from jaxcount.runs.manifest import Calibration

if TYPE_CHECKING:
    from jaxcount.inference.counter import Counter

TIME_BASE = Fraction(1, 1000)


def count_video(
    counter: "Counter", path: PathLike, regions: Regions | None = None, scale: float | None = None, step: int = 1
) -> Iterator[tuple[ImageSource, ImageResult]]:
    """Yields every `step`th frame of the video at `path` with its result, in constant memory.

    If a frame cannot be read or counted, the last result has the error. `scale` is as in `Counter`.
    """
    from jaxcount.inference.counter import Counter

    if not isinstance(counter, Counter):
        raise build_argument_error("counter", "a Counter", counter)
    if not isinstance(regions, Regions | None):
        raise build_argument_error("regions", "a Regions", regions)
    parse_path("path", path)
    return _count_frames(counter, os.fspath(path), regions, parse_scale(scale), parse_integer("step", step, minimum=1))


def _count_frames(
    counter: "Counter", path: str, regions: Regions | None, scale: float | None, step: int
) -> Iterator[tuple[ImageSource, ImageResult]]:
    pending: deque[video.VideoFrame] = deque()
    errors: list[JaxcountError] = []

    def read_frames() -> Iterator[ImageSource]:
        try:
            for frame in video.read_frames(Path(path), step):
                pending.append(frame)
                yield frame.image
        except JaxcountError as error:
            errors.append(error)

    try:
        for windows, clip_scale in counter.split_clip(read_frames(), scale):
            # Resolved once, so that the regions follow a later change of resolution.
            regions = regions and regions.resolve_size([pending[0].image.size], counter.manifest.view.photo_size)
            for result in count_images(counter, windows, regions, clip_scale):
                image, number, time = pending.popleft()
                yield image, replace(result, video=path, frame=number, time=time)
                if result.error:
                    return
    except JaxcountError as error:  # The scale or the regions' size is ambiguous.
        errors.append(error)
    for failure in errors:
        yield ImageSource(path, None), ImageResult(path, error=str(failure), video=path)


def smooth_counts(results: Sequence[ImageResult], seconds: float, calibration: Calibration) -> list[ImageResult]:
    """Replaces the counts of one video's frames by their mean over a centered window of `seconds`.

    A flagged frame keeps its own counts, and is excluded from every mean.
    """
    import jax

    results = [replace(result, unsmoothed=result.count) for result in results]
    counted = [result for result in results if result.count is not None and not result.flag]
    if not counted:
        return results
    times = np.array([result.time for result in counted])
    starts, stops = (
        np.searchsorted(times, times - seconds / 2 - 1e-6),
        np.searchsorted(times, times + seconds / 2 + 1e-6),
    )
    fields = [
        {key: getattr(result, key) for key in ("count", "classes", "regions", "classes_by_region")}
        for result in counted
    ]
    totals = np.pad(np.cumsum(list(map(jax.tree.leaves, fields)), 0), ((1, 0), (0, 0)))
    means, structure = (totals[stops] - totals[starts]) / (stops - starts)[:, None], jax.tree.structure(fields[0])

    def replace_counts(result: ImageResult, values: np.ndarray) -> ImageResult:
        counts: dict[str, Any] = jax.tree.unflatten(structure, values.tolist())
        low, high = calibration.compute_interval(counts["count"])
        return replace(result, **counts, low=low, high=high)

    replacements = dict(zip(counted, map(replace_counts, counted, means), strict=True))
    return [replacements.get(result, result) for result in results]


def plot_counts(path: Path, results: Sequence[ImageResult]) -> None:
    """Writes a PNG with a panel for each video: the count, its interval, its breakdown and the flagged frames."""
    panels = []
    for name, frames in itertools.groupby((r for r in results if r.video and r.count is not None), lambda r: r.video):
        lines: dict[str, list] = {}
        flagged = []
        for frame in frames:
            band = (np.nan, np.nan) if frame.low is None else (frame.low, frame.high)
            lines.setdefault("count", []).append((frame.time, frame.count, *band))
            if frame.flag:
                flagged.append((frame.time, frame.count))
            for label, count in frame.get_breakdown().items():
                lines.setdefault(label, []).append((frame.time, count))
        panels.append(plots.LinePanel(str(name), "seconds", "objects", lines, flagged=flagged))
    if panels:
        plots.write_plot(path, panels)


@contextmanager
def open_video_writer(path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
    """Encodes an H.264 video. Yields a function to call with each image and its time in seconds."""
    import av

    with files.write_atomically(path) as staging, av.open(str(staging), "w") as container:
        container.metadata["comment"] = OUTPUT_MARKER[1]
        stream, last_pts = container.add_stream("libx264", options={"preset": "veryfast"}), -1
        stream.codec_context.time_base = stream.time_base = TIME_BASE

        def add_frame(image: Image.Image, time: float) -> None:
            nonlocal last_pts
            if last_pts < 0:  # H.264 needs even sides.
                stream.codec_context.width, stream.codec_context.height = (side + side % 2 for side in image.size)
            frame = av.VideoFrame.from_image(image)
            frame.pts = last_pts = max(last_pts + 1, round(time / TIME_BASE))
            frame.time_base = TIME_BASE
            container.mux(stream.encode(frame))

        yield add_frame
        container.mux(stream.encode(None))
