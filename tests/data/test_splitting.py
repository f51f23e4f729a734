import dataclasses

import numpy as np
import pytest

from jaxcount.data import Dataset, ImageSource, Sample, synthetic
from jaxcount.data.splitting import find_leaks, find_overlaps, split_group_kfold, split_train_validation
from jaxcount.errors import JaxcountError
from tests.fixtures import SYNTHETIC_DATASET


def copy_samples(samples):
    return [dataclasses.replace(sample) for sample in samples]


def test_seeds_give_the_splits_that_stored_runs_resume_on():
    def get_holdout_indices(samples, seed, **options):
        return list(map(samples.index, split_train_validation([Dataset("", samples, **options)], seed)[1]))

    assert [get_holdout_indices(SYNTHETIC_DATASET.train, seed) for seed in (0, 1)] == [[2, 11], [12, 1]]
    frames = [
        dataclasses.replace(sample, camera="abcdefgh"[i // 2]) for i, sample in enumerate(SYNTHETIC_DATASET.train)
    ]
    assert get_holdout_indices(frames, 0, is_sequential=True) == [4, 5]
    folds = [
        list(map(SYNTHETIC_DATASET.train.index, fold))
        for fold in split_group_kfold(SYNTHETIC_DATASET.train, 4, "photo", 0)
    ]
    assert folds == [[0, 2, 13, 14], [4, 8, 11, 12], [1, 3, 6, 7], [5, 9, 10, 15]]


def test_each_dataset_has_its_own_holdout_and_a_video_holds_out_its_last_frames():
    video, images = (
        Dataset("video", SYNTHETIC_DATASET.train, is_sequential=True),
        Dataset("images", SYNTHETIC_DATASET.validation),
    )
    train, validation = split_train_validation([video, images], seed=0)
    assert set(train) | set(validation) == {*SYNTHETIC_DATASET.train, *SYNTHETIC_DATASET.validation}
    assert len(validation) == 4
    assert not set(train) & set(validation)
    assert set(SYNTHETIC_DATASET.train[-2:]) < set(validation)


def test_small_validation_split_is_extended_to_calibrate_an_interval():
    dataset = Dataset("small", synthetic.generate_flock((48, 0, 0), (16, 16)).train, SYNTHETIC_DATASET.validation[:4])
    assert list(map(len, split_train_validation([dataset], seed=0))) == [43, 9]


def test_copy_of_a_training_image_is_never_held_out():
    dataset = Dataset(
        "", SYNTHETIC_DATASET.train, copy_samples(SYNTHETIC_DATASET.train[:3]) + SYNTHETIC_DATASET.validation
    )
    assert set(split_train_validation([dataset], 0)[1]) == set(SYNTHETIC_DATASET.validation)
    _, validation = split_train_validation(
        [Dataset("", SYNTHETIC_DATASET.train + copy_samples(SYNTHETIC_DATASET.train[2:]))], 0
    )
    assert set(validation) == set(SYNTHETIC_DATASET.train[:2])
    train, validation = split_train_validation(
        [Dataset("", SYNTHETIC_DATASET.train), Dataset("", copy_samples(SYNTHETIC_DATASET.train))], 0
    )
    assert set(train + validation) == set(SYNTHETIC_DATASET.train)


def test_roboflow_augmentations_of_a_held_out_image_are_not_trained_on():
    samples = [
        Sample(ImageSource(f"{i // 2}_jpg.rf.{i}.jpg", s.image.source), s.points)
        for i, s in enumerate(SYNTHETIC_DATASET.train)
    ]
    train, (held_out,) = split_train_validation([Dataset("", samples)], 0)
    assert len(train) == 14
    assert held_out.image.name[0] not in {sample.image.name[0] for sample in train}


def test_folds_keep_cameras_and_copies_together():
    samples = [dataclasses.replace(sample, camera="abcd"[i % 4]) for i, sample in enumerate(SYNTHETIC_DATASET.train)]
    folds = split_group_kfold(samples, 5, "camera", 0)
    assert sorted("".join({sample.camera for sample in fold}) for fold in folds) == list("abcd")
    copy = samples[0].with_image(ImageSource("copy", samples[0].image.source.copy()))
    for seed in range(4):
        assert any({copy, samples[0]} <= set(fold) for fold in split_group_kfold([*samples, copy], 8, "photo", seed))
    with pytest.raises(JaxcountError, match="only one group"):
        split_group_kfold(samples, 2, "folder", 0)
    copy_message, camera_message = find_leaks(samples, [copy])
    assert "copies of training images" in copy_message
    assert "such as 'a'" in camera_message


def test_interleaved_frames_leak_and_a_split_by_time_does_not():
    frames, _ = synthetic.generate_clip("clip", 0, 12, (96, 128), np.random.default_rng(0))
    frames = [dataclasses.replace(frame, camera=None) for frame in frames]
    assert "6 frames" in find_overlaps(frames[::2], frames[1::2])[0]
    latest, *earlier = split_group_kfold(frames, 3, "time", 0)
    assert latest == frames[8:]
    assert not find_overlaps([frame for fold in earlier for frame in fold], latest)
