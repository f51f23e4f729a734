"""Groups numbered images into clips, and builds the temporal window of each frame."""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxcount.data.images import ImageSource
from jaxcount.data.sample import Dataset, Sample
from jaxcount.errors import JaxcountError

MIN_CORRELATION = 0.5
"""Two frames whose detail vectors correlate less are separated by a cut, or are unrelated images."""
SAMPLED_PAIR_COUNT = 12


class FramePosition(NamedTuple):
    clip: str
    """The frame's path, with `#` in place of its number."""
    number: int


def parse_frame_position(image: ImageSource) -> FramePosition:
    """Parses the last number in the file name. An image without one, or named like `<data[3]>`, is its own clip."""
    directory, name = os.path.split(os.path.splitext(image.name)[0])  # noqa: PTH122
    if re.fullmatch("<.*>", image.name) or not (match := re.search(r"(\d+)\D*$", name)):
        return FramePosition(image.name, 0)
    return FramePosition(os.path.join(directory, f"{name[: match.start()]}#{name[match.end(1) :]}"), int(match[1]))  # noqa: PTH118


def are_similar_frames(first: ImageSource, second: ImageSource) -> bool:
    """Returns whether two images could be consecutive frames of one shot."""
    try:
        return first.size == second.size and first.detail_vector @ second.detail_vector > MIN_CORRELATION
    except JaxcountError:  # An unreadable image is reported where it is decoded.
        return False


def is_video_dataset(dataset: Dataset) -> bool:
    """Returns whether the format is a video's, or the training images are numbered and resemble their neighbors."""
    if dataset.is_sequential:
        return True
    images = [
        image
        for _, image in sorted({parse_frame_position(sample.image): sample.image for sample in dataset.train}.items())
    ]
    pairs = [
        pair
        for pair in itertools.pairwise(images)
        if parse_frame_position(pair[0]).clip == parse_frame_position(pair[1]).clip
    ]
    sampled = pairs[:: max(1, len(pairs) // SAMPLED_PAIR_COUNT)]
    return 2 * len(pairs) >= len(images) > 2 and sum(itertools.starmap(are_similar_frames, sampled)) >= 0.75 * len(
        sampled
    )


def iterate_windows(frames: Iterable[ImageSource], window_size: int) -> Iterator[ImageSource]:
    """Yields consecutive `frames` with their `window` set. The frame at an end or a cut is repeated as padding."""
    if window_size == 1:
        yield from frames
        return
    for _, shot in itertools.groupby(_enumerate_shots(frames), key=lambda pair: pair[0]):
        window: deque[ImageSource] = deque(maxlen=window_size)
        for frame in _pad_shot((frame for _, frame in shot), window_size // 2):
            window.append(frame)
            if len(window) == window_size:
                yield replace(window[window_size // 2], window=tuple(window))


def attach_windows(
    images: Sequence[ImageSource], window_size: int, context_frames: Iterable[ImageSource] = ()
) -> list[ImageSource]:
    """Returns `images` in their order, with `window` set. No window crosses a clip, a numbering gap or a cut.

    Args:
        between: More frames that may be part of a window.
    """
    if window_size == 1:
        return list(images)
    windowed: dict[ImageSource, ImageSource] = {}
    for _, run in itertools.groupby(
        enumerate(sorted([*images, *context_frames], key=parse_frame_position)), _get_run_key
    ):
        frames = iterate_windows((image for _, image in run), window_size)
        windowed |= {frame.window[window_size // 2]: frame for frame in frames}
    return [windowed[image] for image in images]


def attach_sample_windows(
    samples: Sequence[Sample], window_size: int, context_frames: Iterable[ImageSource] = ()
) -> list[Sample]:
    """Returns `samples` with the `window` of each image set, from their images and `context_frames`."""
    images = attach_windows([sample.image for sample in samples], window_size, context_frames)
    return [sample.with_image(image) for sample, image in zip(samples, images, strict=True)]


def has_neighbors(image: ImageSource) -> bool:
    return len(set(image.window)) > 1


def _get_run_key(item: tuple[int, ImageSource]) -> tuple[str, int]:
    """Consecutive frame numbers have a constant offset from their index."""
    index, image = item
    clip, number = parse_frame_position(image)
    return clip, number - index


def _enumerate_shots(frames: Iterable[ImageSource]) -> Iterator[tuple[int, ImageSource]]:
    shot_index, previous = 0, None
    for frame in frames:
        shot_index += previous is not None and not are_similar_frames(previous, frame)
        yield shot_index, (previous := frame)


def _pad_shot(frames: Iterator[ImageSource], padding: int) -> Iterator[ImageSource]:
    frame = next(frames)
    yield from [frame] * (padding + 1)
    for frame in frames:
        yield frame
    yield from [frame] * padding
