"""The output of `predict --points` is a label only once it is edited or accepted."""

import json

import numpy as np
import pytest
from PIL import Image

from jaxcount import JaxcountError, data
from jaxcount.outputs import writers


@pytest.fixture
def directory(tmp_path):
    """a.png has two predicted points and b.png has none."""
    maps = np.zeros((2, 1, 6, 10), np.float32)
    maps[0, 0, [1, 4], [2, 7]] = 1
    for name, density in zip("ab", maps, strict=True):
        Image.new("RGB", (40, 24)).save(tmp_path / f"{name}.png")
        writers.write_labelme_points(
            tmp_path / f"{name}.json", data.ImageSource.from_any(tmp_path / f"{name}.png"), ["hen"], density
        )
    return tmp_path


def save_in_labelme(path, edit):
    """Saves as LabelMe does: with indentation, more keys per shape, and the unknown top-level keys."""
    document = json.loads(path.read_text())
    document["shapes"] = [shape | {"description": "", "mask": None} for shape in reversed(document["shapes"])]
    edit(document)
    path.write_text(json.dumps(document, indent=2))


def test_unreviewed_predictions_are_an_error_that_says_how_to_accept_them(directory):
    def round_to_float32(document):
        for shape in document["shapes"]:
            shape["points"] = np.float32(shape["points"]).tolist()

    save_in_labelme(directory / "a.json", round_to_float32)
    with pytest.raises(JaxcountError, match=r"only 2 unreviewed files of predicted points.*flag 'accepted'"):
        data.read_dataset(directory)


@pytest.mark.parametrize(
    ("name", "edit", "expected_count"),
    [
        ("a", lambda document: document["flags"].update(accepted=True), 2),
        ("b", lambda document: document["flags"].update(accepted=True), 0),
        ("a", lambda document: document["shapes"].pop(), 1),
        ("a", lambda document: document["shapes"].clear(), 0),
        ("a", lambda document: document["shapes"][0].update(label="duck"), 2),
        ("a", lambda document: document["shapes"][0].update(points=[[3, 3]]), 2),
    ],
)
def test_an_edited_or_accepted_prediction_is_a_label(directory, name, edit, expected_count):
    save_in_labelme(directory / f"{name}.json", edit)
    dataset = data.read_dataset(directory)
    assert [(sample.image.source.stem, sample.count) for sample in dataset.train] == [(name, expected_count)]
    assert len(dataset.unlabeled) == 1


def test_labels_in_another_file_take_precedence_over_a_prediction(directory):
    (directory / "points.csv").write_text("image,x,y\na.png,3,4")
    assert [sample.points.tolist() for sample in data.read_dataset(directory).train] == [[[3, 4]]]
