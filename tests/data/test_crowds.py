"""COCO `iscrowd` regions. Each covers x in [20, 36) and y in [4, 20) of a 40x24 image."""

import json

import numpy as np
import pytest
from PIL import Image

from jaxcount import JaxcountError, data

EXPECTED_MASK = np.zeros((24, 40), bool)
EXPECTED_MASK[4:20, 20:36] = True
RUN_LENGTHS = [484, *[16, 8] * 15, 16, 100]


def read_sample(directory, crowd, size=(40, 24), centers=((5, 5), (25, 10))):
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [x - 1, y - 1, 2, 2], "iscrowd": 0} for x, y in centers]
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": size[0], "height": size[1]}],
        "categories": [{"id": 1, "name": "hen"}],
        "annotations": [*annotations, {"image_id": 1, "category_id": 1, "iscrowd": 1, **crowd}],
    }
    (directory / "coco.json").write_text(json.dumps(document))
    (sample,) = data.read_dataset(directory).train
    return sample


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(
    "crowd",
    [
        {"bbox": [20, 4, 16, 16]},
        {"bbox": [0, 0, 40, 24], "segmentation": [[20, 4, 36, 4, 36, 20, 20, 20]]},
        {"segmentation": {"size": [24, 40], "counts": RUN_LENGTHS}},
        {
            "segmentation": {"size": [24, 40], "counts": "T?`0800000000000000000000000000000l2"}
        },  # As pycocotools encodes it.
    ],
)
def test_a_crowd_is_masked_with_the_points_inside_it(tmp_path, crowd, scale):
    Image.new("RGB", (40 * scale, 24 * scale), "white").save(tmp_path / "a.png")
    sample = read_sample(tmp_path, crowd)
    assert (sample.points.tolist(), sample.classes) == ([[5 * scale, 5 * scale]], ("hen",))
    np.testing.assert_array_equal(
        sample.image.read_pixels()[..., 0] == 0, EXPECTED_MASK.repeat(scale, 0).repeat(scale, 1)
    )


def test_the_digest_depends_on_the_crowd_region(tmp_path):
    Image.new("RGB", (40, 24)).save(tmp_path / "a.png")
    first, second, third = (read_sample(tmp_path, {"bbox": [20, 4, width, 16]}).digest for width in (16, 16, 12))
    assert first == second != third


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize(
    "crowd", [{"bbox": [0, 0, 10, 8]}, {"segmentation": {"size": [24, 40], "counts": [0, *[8, 16] * 9, 8, 736]}}]
)
def test_a_crowd_follows_the_exif_orientation(tmp_path, crowd, orientation):
    stored, exif = np.full((24, 40, 3), 255, np.uint8), Image.Exif()
    stored[:8, :10], exif[274] = 100, orientation
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    sample = read_sample(tmp_path, crowd)
    assert sample.count == 1
    np.testing.assert_array_equal(
        sample.image.ignored(), data.ImageSource.from_any(tmp_path / "a.png").read_pixels()[..., 0] == 100
    )


@pytest.mark.parametrize(
    ("crowd", "cause"),
    [
        ({"segmentation": {"size": [24, 40], "counts": [1, 2]}}, "do not sum to 40x24"),
        ({"segmentation": {"size": [24, 40], "counts": "!"}}, "not compressed RLE"),
        ({"segmentation": {"size": [40, 24], "counts": RUN_LENGTHS}}, "mask is 24x40"),
        ({"bbox": [1, 1, 5, 5], "attributes": {"occluded": False}}, "every annotation has iscrowd=1"),
        ({}, "no segmentation or bbox"),
    ],
)
def test_an_invalid_crowd_is_an_error(tmp_path, crowd, cause):
    Image.new("RGB", (40, 24)).save(tmp_path / "a.png")
    with pytest.raises(JaxcountError, match=f"coco.json: .*{cause}"):
        read_sample(tmp_path, crowd, centers=())
