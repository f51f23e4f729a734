import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcount import JaxcountError
from jaxcount.data import ImageSource
from jaxcount.outputs import Regions

TRIANGLE = [[0, 0], [40, 0], [0, 20]]


def build_image(height, width):
    return ImageSource("blank.jpg", None, (height, width))


def compute_areas(regions, image):
    """Returns the area in pixels of the union and of each region. The image's sides must be multiples of 4."""
    union, masks = regions.compute_masks(image)
    return 16 * union.fractions.sum(), {name: 16 * mask.fractions.sum() for name, mask in masks.items()}


def build_labelme_json(*shapes):
    shapes = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    return json.dumps({"shapes": shapes, "imagePath": "a.jpg", "imageHeight": 100, "imageWidth": 200})


@given(st.integers(20, 600), st.integers(20, 70), st.lists(st.integers(4, 36), min_size=2, max_size=6))
def test_adjacent_regions_partition_every_cell(height, width, border_xs):
    border = list(zip(np.array(border_xs) / 2, np.linspace(0, height, len(border_xs)), strict=True))
    regions = Regions({"west": [*border, (-9, height), (-9, 0)], "east": [(width, 0), (width, height), *border[::-1]]})
    union, masks = regions.compute_masks(build_image(height, width))
    ones = np.ones((1, -(-height // 4), -(-width // 4)), np.float32)
    np.testing.assert_allclose(masks["west"].apply(ones) + masks["east"].apply(ones), ones, atol=1e-6)
    np.testing.assert_array_equal(union.apply(ones), ones)


def test_labelme_shapes_follow_the_resolution_and_overlap_once(tmp_path):
    (path := tmp_path / "regions.json").write_text(
        build_labelme_json(
            ("pen", "rectangle", [[31, 21], [1, 1]]),
            ("pen", "polygon", [[100, 0], [140, 0], [100, 20]]),
            ("corner", "rectangle", [[21, 11], [41, 21]]),
            ("pond", "circle", [[150, 70], [150, 90]]),
        )
    )
    union_area, areas = compute_areas(Regions.read(path), build_image(200, 400))
    assert areas == pytest.approx({"pen": 4 * 1000, "corner": 4 * 200, "pond": 4 * np.pi * 400}, rel=0.003)
    assert union_area == sum(areas.values()) - 4 * 100
    with pytest.raises(JaxcountError, match=r"blank.jpg: is 100x200, a different aspect ratio from the 200x100 image"):
        Regions.read(path).compute_masks(build_image(200, 100))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_name_that_is_given_twice_keeps_both_outlines(tmp_path, encoding):
    text = f'{{"é": {TRIANGLE}, "é": [[50, 50], [60, 50], [60, 60], [50, 60]]}}'
    (path := tmp_path / "regions.json").write_text(text, encoding)
    assert compute_areas(Regions.read(path), build_image(100, 100))[1] == {"é": 500}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pen: 1", "cannot be read as regions"),
        (json.dumps([TRIANGLE]), "expected a LabelMe file"),
        ("{}", "holds no region"),
        ('{"pen": [[0, 0], [5, 5]]}', "'pen' needs three or more vertices"),
        ('{"pen": [[0, 0], [5, 5], [NaN, 1]]}', "'pen' needs three or more vertices"),
        ('{"pen": {"x": 1}}', "'pen' needs three or more vertices"),
        ('{"pen": [[0, 0], [0.5, 0], [1, 1]]}', "must be pixels"),
        (build_labelme_json(("gate", "line", [[0, 0], [5, 5]])), "'gate' is a line"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "regions.json").write_text(text)
    with pytest.raises(JaxcountError, match=f"regions.json: .*{cause}"):
        Regions.read(path)


@pytest.mark.parametrize("shift", [(-100, 0), (0, 100), (200, 200)])
def test_a_region_outside_the_image_is_not_counted_as_empty(shift):
    with pytest.raises(JaxcountError, match="'pen' covers none"):
        Regions({"pen": np.add(TRIANGLE, shift)}).compute_masks(build_image(50, 50))


def test_plain_json_states_its_size_and_a_region_may_have_the_name_of_a_key(tmp_path):
    (path := tmp_path / "regions.json").write_text(json.dumps({"imageWidth": 80, "imageHeight": 40, "pen": TRIANGLE}))
    assert compute_areas(Regions.read(path).resolve_size([(80, 160)], (20, 40)), build_image(80, 160))[1] == {
        "pen": 4 * 400
    }
    names = ("imageWidth", "imageHeight", "imagePath", "shapes", "é")
    path.write_text(json.dumps(dict.fromkeys(names, TRIANGLE), ensure_ascii=False), "cp1252")
    assert compute_areas(Regions.read(path), build_image(80, 160))[1] == dict.fromkeys(names, 400)
    path.write_text(json.dumps({"imageWidth": 80, "pen": TRIANGLE}))
    with pytest.raises(JaxcountError, match="must both be positive, not 80 and None"):
        Regions.read(path)


@pytest.mark.parametrize(
    ("image_sizes", "training_size", "expected"),
    [
        ([(40, 80)] * 2, None, (40, 80)),
        ([(40, 80)], (40, 80), (40, 80)),
        ([(19, 38)], None, (19, 38)),
        ([(10, 20)], (20, 40), (20, 40)),
        ([(20, 40)], (10, 20), (20, 40)),
        ([(10, 20), (20, 40)], None, (20, 40)),
    ],
)
def test_an_unstated_size_is_the_only_one_that_contains_the_polygons(image_sizes, training_size, expected):
    assert Regions({"pen": TRIANGLE}).resolve_size(image_sizes, training_size).size == expected


@pytest.mark.parametrize(
    ("image_sizes", "training_size", "cause"),
    [
        ([(40, 80)], (20, 40), r"fit 40x20 \(the run's training size\) or 80x40"),
        ([(20, 40), (40, 80)], None, "fit 40x20 or 80x40"),
        ([(10, 20)], None, "extend to x=40, y=20, outside 20x10"),
    ],
)
def test_an_ambiguous_size_is_an_error(image_sizes, training_size, cause):
    with pytest.raises(JaxcountError, match=f'{cause}. State it with "imageWidth"'):
        Regions({"pen": TRIANGLE}).resolve_size(image_sizes, training_size)
