import re

import datasets
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jaxcount import data
from jaxcount.data import Dataset, ImageSource, Sample, clips
from jaxcount.errors import JaxcountError

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
POINTS = [[1.5, 2], [60, 40]]
DENSITY = np.full((12, 16), 3 / 192, np.float32)


def get_counts(samples):
    return [round(sample.count, 3) for sample in samples]


def test_pairs_accept_every_image_and_label_type(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    images = [path, str(path), Image.fromarray(PIXELS), PIXELS, jnp.asarray(PIXELS), PIXELS / 255]
    labels = [POINTS, [], np.empty((0, 2)), jnp.asarray(POINTS), DENSITY, DENSITY[..., None]]
    for source in (list(zip(images, labels, strict=True)), zip(images, labels, strict=True)):
        (dataset,) = data.read_datasets(source)
        assert get_counts(dataset.train) == [2, 0, 0, 2, 3, 3]
    assert dataset.train[0].points.tolist() == POINTS
    assert all(np.array_equal(sample.image.read_pixels(), PIXELS) for sample in dataset.train)


def test_names_are_unique_and_stable_and_not_frame_numbers():
    pairs = [(PIXELS, POINTS)] * 4
    unnamed = Dataset("mine", [Sample(ImageSource.from_any(PIXELS), np.float32(POINTS)) for _ in range(4)])
    first, second = (data.read_datasets([pairs, list(pairs), unnamed, pairs]) for _ in range(2))
    assert len({sample.image.name for dataset in first for sample in dataset.train}) == 12
    assert [sample.digest for sample in first[1].train] == [sample.digest for sample in second[1].train]
    assert not any(map(clips.is_video_dataset, first))
    frames = data.read_dataset(Dataset("mine", unnamed.train, is_sequential=True)).train
    assert [clips.parse_frame_position(sample.image).number for sample in frames] == [0, 1, 2, 3]


@pytest.mark.parametrize("image", [Image.fromarray(PIXELS), PIXELS])
def test_arrow_datasets_keep_their_splits_and_row_order(image):
    table = datasets.Dataset.from_dict({"image": [image] * 3, "points": [POINTS, [], POINTS[:1]]})
    assert get_counts(data.read_dataset(table.select([2, 0]).with_format("numpy")).train) == [1, 2]
    maps = datasets.Dataset.from_dict({"image": [image], "density": [DENSITY]})
    (dataset,) = data.read_datasets(datasets.DatasetDict(train=table, val=maps))
    assert (get_counts(dataset.train), get_counts(dataset.validation)) == ([2, 0, 1], [3])
    np.testing.assert_array_equal(dataset.validation[0].image.read_pixels(), PIXELS)
    with pytest.raises(JaxcountError, match="the split 'extra' is not train"):
        data.read_dataset(datasets.DatasetDict(extra=table))


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (PIXELS, "pair, but got ndarray"),
        ("a.jpg", "pair, but got str"),
        ((PIXELS, POINTS, 1), "pair, but got 3 items"),
        ((None, POINTS), "must have the shape (height, width, 3)"),
        ((PIXELS.transpose(2, 0, 1), POINTS), "must have the shape (height, width, 3)"),
        (("missing.jpg", POINTS), "missing.jpg: cannot be read"),
        ((PIXELS, None), "the labels are None"),
        ((PIXELS, 7), "shape (), not (n, 2)"),
        ((PIXELS, [[1, 2], [3]]), "cannot be read as points"),
        ((PIXELS, {"x": 1}), "cannot be read as points"),
        ((PIXELS, np.ones((3, 4))), "shape (3, 4); expected (n, 2) points"),
        ((PIXELS, DENSITY.T), "shape (16, 12); expected (n, 2) points"),
        ((PIXELS, -DENSITY), "negative values"),
        ((PIXELS, [[np.nan, 1]]), "not finite"),
        ((PIXELS, [[40, 60]]), "x=40, y=60 is far outside"),
    ],
)
def test_invalid_pair_error_names_index_and_cause(item, cause):
    with pytest.raises(JaxcountError, match=rf"^data\[1\]: .*{re.escape(cause)}"):
        data.read_datasets([(PIXELS, POINTS), item])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "but got NoneType"),
        ({"image": PIXELS}, "but got dict"),
        (PIXELS, "but got ndarray"),
        (("a.jpg", POINTS), "data[1]: expected a path or a dataset"),
        ([(PIXELS, [[0.2, 0.5]])], "pixels, not fractions"),
        (Dataset("mine", [(PIXELS, POINTS)]), "data.train[0]: expected a Sample"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(JaxcountError, match=re.escape(message)):
        data.read_datasets(source)
