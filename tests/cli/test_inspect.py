import json

import numpy as np
from PIL import Image

from jaxcount.cli import main
from tests.fixtures import SYNTHETIC_DATASET, write_points


def test_suspicious_labels_and_duplicates_are_listed(cli, tmp_path, capsys):
    train, test = (
        write_points(tmp_path / "train", SYNTHETIC_DATASET.train[:3]),
        write_points(tmp_path / "test", SYNTHETIC_DATASET.test[:1]),
    )
    with Image.open(train / "01.png") as original:
        original.save(test / "copy.jpg", quality=95)
    SYNTHETIC_DATASET.test[2].image.source.save(train / "forgotten.png")
    (train / "02.png").write_bytes((train / "02.png").read_bytes()[:200])
    with (test / "points.csv").open("a") as table:
        table.write("\ncopy.jpg,5,5\ncopy.jpg,5,5\ncopy.jpg,-1,9")

    result = cli("inspect", tmp_path)
    assert (result["format"], result["unlabelled"]) == ("points CSV", [str(train / "forgotten.png")])
    assert result["duplicates"] == [
        [{"name": str(train / "01.png"), "split": "train"}, {"name": str(test / "copy.jpg"), "split": "test"}]
    ]
    problems = [entry["problem"] for entry in result["suspicious"]]
    assert [problem.split()[1] for problem in problems] == ["be", "outside", "on"]
    assert main(["inspect", str(tmp_path)]) == 0
    assert "Duplicates across splits (1)" in capsys.readouterr().out


def test_the_sheet_shows_the_points_and_is_never_an_input(cli, tmp_path):
    Image.new("RGB", (64, 32), "blue").save(tmp_path / "a.png")
    (tmp_path / "points.csv").write_text("image,x,y,class\na.png,48,8,hen")
    for _ in range(2):
        result = cli("inspect", tmp_path, "--sheet", tmp_path / "sheet.png")
    assert (result["classes"], result["unlabelled"]) == ({"hen": 1}, [])
    red = np.argwhere(np.asarray(Image.open(tmp_path / "sheet.png"))[52:, :, 0] == 255)
    np.testing.assert_allclose(red.mean(0), (80, 480), atol=1)
    assert "did not generate it" in cli("inspect", tmp_path, "--sheet", tmp_path / "a.png", fails=True)


def test_labels_are_shown_without_their_images(cli, tmp_path):
    (tmp_path / "a.pnt").write_text(json.dumps({"classes": [], "points": {"a.jpg": {"gull": [{"x": 1, "y": 2}]}}}))
    (image,) = cli("inspect", tmp_path)["images"]
    assert (image["count"], image["width"]) == (1, None)
    assert "a.jpg: found no such" in cli(
        "train", "--data", tmp_path, "--backbone=tiny", "--out", tmp_path / "r", fails=True
    )
