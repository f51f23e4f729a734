"""Temporal fusion and flow supervision, on Mall and on synthetic clips with held-out cameras."""

import itertools

import numpy as np

from experiments.sweeps import init_study, publish_comparison, run_study_sweep
from jaxcount import data
from jaxcount.data import Dataset, Sample, synthetic

FRAME_SIZE, FRAME_COUNT = (128, 192), 8


def generate_clips(split_index: int, cameras: range, clips_per_camera: int) -> list[Sample]:
    frames = []
    for camera, clip_index in itertools.product(cameras, range(clips_per_camera)):
        rng = np.random.default_rng([split_index, camera, clip_index])
        frames += synthetic.generate_clip(f"{split_index}/{camera}-{clip_index}", camera, FRAME_COUNT, FRAME_SIZE, rng)[
            0
        ]
    return frames


def main() -> None:
    arguments = init_study("video", __doc__, "mall")
    seen, unseen = range(3), range(3, 9)
    splits = generate_clips(0, seen, 8), generate_clips(1, seen, 3), generate_clips(2, seen, 8)
    dataset, extra_sets = Dataset("synthetic clips", *splits), {"unseen cameras": generate_clips(3, unseen, 4)}
    summary = run_study_sweep("video-synthetic", dataset, arguments.work / "synthetic", "test", extra_sets)
    publish_comparison("video-synthetic", summary, "seen cameras")
    summary = run_study_sweep("video-mall", data.read_dataset(arguments.mall), arguments.work / "mall", "test")
    publish_comparison("video-mall", summary, "seen camera")


if __name__ == "__main__":
    main()
