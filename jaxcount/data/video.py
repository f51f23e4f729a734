"""Decodes a video file to upright frames, one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcount.data.images import OUTPUT_MARKER, ImageSource
from jaxcount.errors import JaxcountError, wrap_read_errors

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg"),
    *(".mpeg", ".mts", ".m2ts", ".ts", ".wmv", ".flv", ".3gp"),
)
ALLOWED_CONTAINERS = "mov,matroska,avi,mpeg,mpegvideo,mpegts,asf,flv,h264,hevc,m4v"
"""FFmpeg detects the format from the content, and would otherwise follow a playlist to other files and hosts."""
DURATION_TOLERANCE = 0.25
"""In seconds. A complete video may be this much shorter than its header declares."""


class VideoFrame(NamedTuple):
    image: ImageSource
    number: int
    """Zero-based."""
    time: float
    """In seconds since the first frame."""


def is_video_file(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_output_video(path: Path) -> bool:
    """Returns whether `path` is a video that jaxcount wrote."""
    try:
        with _open_container(path) as container:
            return container.metadata.get("comment") == OUTPUT_MARKER[1]
    except JaxcountError:
        return False


def read_frame_count(path: Path) -> int | None:
    """Returns the frame count that the header declares, or None if it is unknown."""
    try:
        with _open_container(path) as container:
            return _get_video_stream(container).frames or None
    except JaxcountError:
        return None


def read_frame_size(path: Path) -> tuple[int, int] | None:
    """Returns the upright height and width of the first frame, or None if it cannot be decoded."""
    try:
        return next(read_frames(path)).image.size
    except JaxcountError:
        return None


def read_frames(path: Path, step: int = 1) -> Iterator[VideoFrame]:
    """Yields every `step`th frame. For a truncated or corrupt file, raises `JaxcountError` after the intact frames."""
    import av

    with _open_container(path) as container:
        stream, number, time, start, cause = _get_video_stream(container), -1, 0.0, None, None
        try:
            for number, frame in enumerate(_require_intact(_decode_frames(container, stream))):
                timestamp = number / float(stream.guessed_rate or 25) if frame.time is None else frame.time
                start = timestamp if start is None else start
                time = timestamp - start
                if number % step == 0:
                    yield VideoFrame(
                        ImageSource(f"{path}#{number}", _convert_frame(frame, stream)), number, round(time, 6)
                    )
        except (av.FFmpegError, EOFError) as error:
            cause = getattr(error, "strerror", None) or str(error)
    if number < 0:
        raise JaxcountError(f"{path}: has no decodable frame ({cause or 'it is empty'})")
    if cause:
        raise JaxcountError(f"{path}: is truncated or corrupt after frame {number}, at {time:.2f} s ({cause})")


@contextmanager
def _open_container(path: Path) -> Iterator[Any]:
    import av

    with wrap_read_errors(path, "a video"):
        container = av.open(f"file:{path}", options={"format_whitelist": ALLOWED_CONTAINERS})
    with container:
        if not container.streams.video:
            raise JaxcountError(f"{path}: has no video stream")
        yield container


def _get_video_stream(container: Any) -> Any:
    return container.streams.best("video")


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """FFmpeg reports no error at the end of a truncated file, so the duration is compared with the header."""
    packet_count, end, cause = 0, 0.0, None
    for packet in container.demux():
        if packet.is_corrupt and packet.stream is stream:
            cause = "a frame is incomplete"
            break
        if packet.size and packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.size and packet.stream is stream:
            packet_count += 1
            yield from packet.decode()
    yield from stream.decode(None)
    declared_duration = (container.duration or 0) / 1e6
    frame_duration = float(1 / (stream.average_rate or stream.guessed_rate or 1))
    if container.format.name == "avi":  # FFmpeg shortens its duration to match the file size.
        declared_duration = stream.frames * frame_duration
    if cause or (packet_count != stream.frames and end < declared_duration - frame_duration - DURATION_TOLERANCE):
        raise EOFError(cause or f"its header declares {declared_duration:.2f} s")


def _require_intact(decoded_frames: Iterator[Any]) -> Iterator[Any]:
    """Raises EOFError at the first frame in which FFmpeg concealed damage with pixels of other frames."""
    for frame in decoded_frames:
        if frame.is_corrupt:
            raise EOFError("a frame is corrupt")
        yield frame


def _convert_frame(frame: Any, stream: Any) -> np.ndarray:
    width = round(frame.width * (stream.sample_aspect_ratio or 1))
    pixels = frame.to_ndarray(format="rgb24", width=width)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The stored (x, y) is displayed at (a * x + c * y, b * x + d * y), which can mirror as well as rotate.
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
