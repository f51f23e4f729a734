import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from jaxcount import JaxcountError, data
from jaxcount.conversion.tensors import read_tensors
from jaxcount.data import layouts, synthetic
from tests.fixtures import SYNTHETIC_DATASET, build_arrow_dataset, write_contest, write_points


def assert_is_flock(dataset):
    for split in ("train", "validation", "test"):
        for actual_sample, expected_sample in zip(
            dataset.get_split(split), SYNTHETIC_DATASET.get_split(split), strict=True
        ):
            assert actual_sample.count == pytest.approx(expected_sample.count, abs=1e-4)
            np.testing.assert_array_equal(actual_sample.image.read_pixels(), expected_sample.image.read_pixels())


def test_contest_machine(tmp_path, monkeypatch):
    assert_is_flock(data.read_dataset(write_contest(tmp_path / "together")))
    write_contest(tmp_path, train="home/train", tests=("apart/test_a", "apart/test_b"))
    monkeypatch.setenv("DATA_PATH", str(tmp_path / "apart"))
    assert_is_flock(data.read_dataset(tmp_path / "home"))


@pytest.mark.parametrize("test_root", ["home", "external"])
def test_jpeg_test_directories_under_data_path_are_read_once(tmp_path, monkeypatch, test_root):
    build_arrow_dataset(SYNTHETIC_DATASET.train[:2], "image", "density").save_to_disk(tmp_path / "home/train")
    for name in ("test_a", "test_b"):
        (tmp_path / test_root / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / test_root / name / "1.jpg")
    monkeypatch.setenv("DATA_PATH", str(tmp_path / test_root))
    dataset = data.read_dataset(tmp_path / "home")
    splits = [(image.source.parent.name, split) for image, split in dataset.unlabeled_splits.items()]
    assert splits == [("test_a", "validation"), ("test_b", "test")]


def test_github_clone(tmp_path):
    write_contest(tmp_path, "training_set/train", ("Solution/validation_set", "Solution/test_set"), "{}/labels")
    assert_is_flock(data.read_dataset(tmp_path))
    assert layouts.find_base_weights(str(tmp_path)) == tmp_path / "training_set/base.pth"


def test_hugging_face(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    prefix = "ioaihsc/Task2_Chicken_Counting_"
    build_arrow_dataset(SYNTHETIC_DATASET.train, "image", "density").to_parquet(
        f"{prefix}Train2/train/train-00000-of-00001.parquet"
    )
    for split in ("validation", "test"):
        for name, column in (("Test", "image"), ("LABEL", "density")):
            build_arrow_dataset(SYNTHETIC_DATASET.get_split(split), column).to_parquet(
                f"{prefix}{name}/valandtest/{split}-00000-of-00001.parquet"
            )
    assert_is_flock(data.read_dataset("ioai"))
    assert_is_flock(data.read_dataset(tmp_path / "ioaihsc"))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("train/data-00000-of-00001.arrow", lambda path: data.read_dataset(path.parents[1])),
        ("test_b_targets/data-00000-of-00001.arrow", lambda path: data.read_dataset(path.parents[1])),
        ("Task2_Chicken_Counting_Train2/train/train.parquet", lambda path: data.read_dataset(path.parents[2])),
        ("base.pth", read_tensors),
        ("base.safetensors", read_tensors),
        ("a.jpg", lambda path: data.ImageSource.from_any(path).read_pixels()),
    ],
)
def test_a_git_lfs_pointer_is_reported(request, tmp_path, name, read):
    path = shutil.copytree(request.getfixturevalue("contest"), tmp_path / "clone") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 12345\n")
    with pytest.raises(JaxcountError, match=f"{name}: is a Git LFS pointer.*git lfs pull"):
        read(path)


def test_labels_of_another_length_are_rejected(tmp_path):
    write_contest(tmp_path, labels=None)
    build_arrow_dataset(SYNTHETIC_DATASET.test[:2], "density").save_to_disk(tmp_path / "test_b_targets")
    with pytest.raises(JaxcountError, match="6 images but 2 density maps"):
        data.read_dataset(tmp_path)


def test_split_directories_of_points(tmp_path):
    for directory, split in (("Train", "train"), ("val", "validation"), ("test_b", "test")):
        write_points(tmp_path / "wrapper" / directory, SYNTHETIC_DATASET.get_split(split))
    assert_is_flock(data.read_dataset(tmp_path))


def test_shanghaitech_keeps_points_outside_the_image(tmp_path):
    for split, points in (("train_data", [[3, 4], [-2, 99]]), ("test_data", [[5, 6]])):
        for directory in ("images", "ground_truth"):
            (tmp_path / split / directory).mkdir(parents=True)
        Image.new("L", (20, 10)).save(tmp_path / split / "images/IMG_1.jpg")
        info = np.array([[{"location": np.array(points, float), "number": len(points)}]], object)
        savemat(tmp_path / split / "ground_truth/GT_IMG_1.mat", {"image_info": info})
    dataset = data.read_dataset(tmp_path)
    assert (dataset.train[0].count, dataset.test[0].points.tolist()) == (2, [[5, 6]])


def test_mall_splits_after_frame_800(tmp_path):
    (tmp_path / "frames").mkdir()
    for number in (1, 800, 801):
        Image.new("RGB", (20, 10)).save(tmp_path / f"frames/seq_{number:06}.jpg")
    frames = np.array([[{"loc": np.ones((1 + number % 7, 2))} for number in range(1, 802)]], object)
    savemat(tmp_path / "mall_gt.mat", {"frame": frames})
    dataset = data.read_dataset(tmp_path)
    assert [[sample.count for sample in split] for split in (dataset.train, dataset.test)] == [[2, 3], [4]]


def test_the_synthetic_flock_is_deterministic():
    assert_is_flock(synthetic.generate_flock((16, 12, 6), (48, 64)))
