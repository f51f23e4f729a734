"""Grouped hold-outs and K-fold splits, and leakage checks.

Stored runs and sweeps resume on these splits, so a given seed must always give the same one.
"""

import logging
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Literal

import numpy as np

from jaxcount.data import clips, duplicates
from jaxcount.data.sample import Dataset, Sample
from jaxcount.errors import JaxcountError

log = logging.getLogger(__name__)


GroupBy = Literal["photo", "camera", "clip", "folder", "time"]

FRAMES_PER_TIME_GROUP = 25
"""Number of consecutive frames of a clip that count as one observation."""
MIN_CALIBRATION_IMAGES = 9
"""With fewer held-out images, even the largest residual does not reach 90% coverage."""
HOLDOUT_FRACTION = 0.15
MAX_HOLDOUT_SIZE = 50
MAX_VALIDATION_SIZE = 100


def infer_group_by(dataset: Dataset) -> GroupBy:
    """Returns "photo" for still images; for video, "camera" or "clip" if there are several, and otherwise "time"."""
    if not clips.is_video_dataset(dataset):
        return "photo"
    cameras = {sample.camera for sample in dataset.train}
    if len(cameras) > 1 and None not in cameras:
        return "camera"
    return "clip" if sum(len(clip) > 1 for clip in group_samples(dataset.train, "clip")) > 1 else "time"


def get_group_name(sample: Sample, by: GroupBy) -> str:
    image = sample.image
    if by == "camera":
        if not sample.camera:
            raise JaxcountError(f"{image.name}: its labels name no camera. Add a camera column, or group by 'folder'")
        return sample.camera
    clip, frame_number = clips.parse_frame_position(image)
    names = {"photo": image.name, "folder": str(PurePath(image.name).parent), "clip": clip}
    return names.get(by, f"{clip} from {frame_number // FRAMES_PER_TIME_GROUP * FRAMES_PER_TIME_GROUP}")


def get_original_name(sample: Sample) -> str:
    """Returns `NAME` for a Roboflow augmentation named `NAME.rf.HASH.jpg`, and "" for any other image."""
    return sample.image.name.rpartition(".rf.")[0]


def group_samples(samples: Sequence[Sample], by: GroupBy) -> list[list[Sample]]:
    return group_by_keys(samples, ([get_group_name(sample, by)] for sample in samples))


def group_by_keys[T](items: Sequence[T], keys: Iterable[Iterable[Hashable]]) -> list[list[T]]:
    """Returns the connected components of `items`, where two items are connected if they share a key.

    Args:
        keys: The keys of each item.

    Returns:
        The groups in order of first appearance, each in the order of `items`.
    """
    from scipy.cluster.hierarchy import DisjointSet

    components, first_indices = DisjointSet(range(len(items))), dict[Hashable, int]()
    for index, item_keys in enumerate(keys):
        for key in item_keys:
            components.merge(index, first_indices.setdefault(key, index))
    return [[items[index] for index in group] for group in sorted(map(sorted, components.subsets()))]


def split_train_validation(datasets: Sequence[Dataset], seed: int, span: int = 1) -> tuple[list[Sample], list[Sample]]:
    """Splits the labeled samples of `datasets`, holding out training images where a validation split is too small.

    Args:
        span: Frames per temporal window. No window crosses from one side of the split to the other.

    Returns:
        The training samples, and the validation samples in random order, so that any prefix is an unbiased subset.
    """
    rng = np.random.default_rng(seed)
    all_train, all_validation = [], []
    seen_hashes: set[bytes] = set()
    for dataset in datasets:
        train = dataset.get_labeled_split("train")
        validation = [sample for sample in dataset.validation if sample.is_labeled]
        hashes = {sample: duplicates.compute_image_digest(sample.image) for sample in (*train, *validation)}
        train = _drop_seen_images(train, hashes, seen_hashes)
        validation = _drop_seen_images(validation, hashes, seen_hashes)

        copy_groups = group_by_keys(train, ([get_original_name(sample) or hashes[sample]] for sample in train))
        if (size := _get_holdout_size(len(copy_groups), len(validation))) > 0:
            if (by := infer_group_by(dataset)) == "photo":
                # Holding out an image removes all its copies from training, so images without copies come first.
                ordered = sorted(_shuffle_groups(copy_groups, rng), key=lambda group: len(group) > 1)
                holdout = [group[0] for group in ordered[:size]]
            else:
                by, holdout = _hold_out_frames(train, by, size, rng)
            log.info(
                "%s has %s validation split: %d of its %d training images are held out%s.",
                *(dataset.name, "too small a" if validation else "no labeled", len(holdout), len(train)),
                "" if by == "photo" else f", by {by}",
            )
            validation, selected = validation + holdout, set(holdout)
            excluded = {sample for group in copy_groups if selected.intersection(group) for sample in group}
            train = [sample for sample in train if sample not in excluded]
        all_train += clips.attach_sample_windows(train, span, dataset.unlabeled)
        all_validation += clips.attach_sample_windows(validation, span, dataset.unlabeled)
    return all_train, [all_validation[i] for i in rng.permutation(len(all_validation))[:MAX_VALIDATION_SIZE]]


def split_group_kfold(samples: Sequence[Sample], fold_count: int, by: GroupBy, seed: int) -> list[list[Sample]]:
    """Splits `samples` into folds of similar size that keep groups, duplicates and augmentations together.

    Returns:
        `fold_count` folds, or one per group if there are fewer groups. The first is the best single hold-out: the
        nearest to the mean size or, with `by="time"`, the latest frames.
    """
    if by == "time":
        ordered = sorted(samples, key=lambda sample: clips.parse_frame_position(sample.image))
        chunks = np.array_split(range(len(ordered)), fold_count)
        return [[ordered[index] for index in chunk] for chunk in reversed(chunks) if len(chunk)]
    first_copies = {index: group[0] for group in find_duplicate_indices(samples) for index in group}
    keys = (
        [*filter(None, (get_group_name(sample, by), get_original_name(sample))), first_copies.get(index, index)]
        for index, sample in enumerate(samples)
    )
    if len(groups := group_by_keys(range(len(samples)), keys)) < 2:
        raise JaxcountError(
            f"the images, such as {samples[0].image.name}, cannot be split by {by}: there is only one group"
        )
    folds: list[list[int]] = [[] for _ in groups[:fold_count]]
    for group in sorted(_shuffle_groups(groups, np.random.default_rng(seed)), key=len, reverse=True):
        min(folds, key=len).extend(group)
    folds.sort(key=lambda fold: abs(math.log(len(fold) * fold_count / len(samples))))
    return [[samples[index] for index in sorted(fold)] for fold in folds]


def find_duplicate_indices(samples: Sequence[Sample]) -> list[list[int]]:
    """Returns the indices of each group of near-duplicate images."""
    return duplicates.group_duplicates(duplicates.compute_thumbnails([sample.image for sample in samples]))


def _shuffle_groups[T](groups: Sequence[T], rng: np.random.Generator) -> list[T]:
    return [groups[index] for index in rng.permutation(len(groups)).tolist()]


def _get_holdout_size(train_size: int, validation_size: int) -> int:
    size = min(MAX_HOLDOUT_SIZE, max(1, round(HOLDOUT_FRACTION * train_size)), train_size - 1)
    if train_size >= 4 * MIN_CALIBRATION_IMAGES:  # Up to a quarter of the images are held out to calibrate an interval.
        size = max(size, MIN_CALIBRATION_IMAGES)
    if validation_size:  # An existing split is extended only if it then suffices for an interval.
        return MIN_CALIBRATION_IMAGES - validation_size if size >= MIN_CALIBRATION_IMAGES else 0
    return size


def _hold_out_frames(
    frames: list[Sample], by: GroupBy, size: int, rng: np.random.Generator
) -> tuple[GroupBy, list[Sample]]:
    """Selects whole cameras or clips if at most a third of `frames` reaches `size`, and otherwise the end of each clip.

    Returns:
        The grouping that was used, and the held-out frames.
    """
    holdout: list[Sample] = []
    if by == "time":
        for clip in group_samples(frames, "clip"):
            latest_first = sorted(clip, key=lambda frame: -clips.parse_frame_position(frame.image).number)
            holdout += latest_first[: min(math.ceil(size * len(clip) / len(frames)), len(clip) - 1)]
        return by, holdout
    for group in _shuffle_groups(group_samples(frames, by), rng):
        if len(holdout) < size and 3 * (len(holdout) + len(group)) <= len(frames):
            holdout += group
    if len(holdout) < size:
        return _hold_out_frames(frames, "clip" if by == "camera" else "time", size, rng)
    return by, holdout


def _drop_seen_images(samples: list[Sample], hashes: Mapping[Sample, bytes], seen_hashes: set[bytes]) -> list[Sample]:
    """Returns the samples whose hash is not in `seen_hashes`, and adds their hashes to it."""
    if copies := [sample for sample in samples if hashes[sample] in seen_hashes]:
        log.warning(
            "%d images, such as %s, are copies of images in an earlier dataset or split, and are excluded.",
            *(len(copies), copies[0].image.name),
        )
    unseen = [sample for sample in samples if hashes[sample] not in seen_hashes]
    seen_hashes.update(hashes[sample] for sample in unseen)
    return unseen


def find_leaks(train: Sequence[Sample], scored: Sequence[Sample]) -> list[str]:
    """Returns one message for each kind of leakage from `train` into `scored`: duplicates, cameras and frames."""
    samples = [*train, *scored]
    groups = (group for group in find_duplicate_indices(samples) if group[0] < len(train))
    names = [samples[index].image.name for group in groups for index in group if index >= len(train)]
    messages = [f"{len(names)} images, such as {names[0]}, are copies of training images"] if names else []
    return messages + find_overlaps(train, scored)


def find_overlaps(train: Sequence[Sample], scored: Sequence[Sample]) -> list[str]:
    """Returns a message if `scored` shares cameras with `train`, and one if it has frames adjacent to `train`'s."""
    train_frames = {clips.parse_frame_position(sample.image): sample.image for sample in train}

    def is_adjacent(sample: Sample) -> bool:
        clip, frame_number = clips.parse_frame_position(sample.image)
        neighbors = (train_frames.get(clips.FramePosition(clip, frame_number + offset)) for offset in (-1, 1))
        return any(frame and clips.are_similar_frames(frame, sample.image) for frame in neighbors)

    messages = []
    if cameras := sorted({s.camera for s in scored if s.camera} & {s.camera for s in train if s.camera}):
        messages.append(f"{len(cameras)} cameras, such as {cameras[0]!r}, also took training images")
    # A split by time has one adjacent frame at each of its two boundaries.
    if len(adjacent := list(filter(is_adjacent, scored))) > 2:
        messages.append(
            f"{len(adjacent)} frames, such as {adjacent[0].image.name}, are adjacent to a similar training frame"
        )
    return messages
