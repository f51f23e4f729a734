import csv
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import jaxcount
from jaxcount import outputs
from jaxcount.cli import main
from jaxcount.config.model import ModelConfig
from jaxcount.data import ImageSource
from jaxcount.inference.counter import Prediction
from jaxcount.outputs.writers import open_density_writer
from jaxcount.runs.manifest import Calibration, PreprocessingConfig
from tests.fixtures import SYNTHETIC_DATASET, write_points

ALL_OUTPUTS = ["--csv", "out/counts.csv", "--npz", "out/maps.npz", "--overlays", "out", "--points", "out"]


class ColorCounter:
    """Counts each red cell as a hen and each green one as a duck, so that every output has a known answer."""

    manifest = SimpleNamespace(
        model=ModelConfig(),
        classes=("hen", "duck"),
        view=PreprocessingConfig(),
        calibration=Calibration(radius=0.5, why_no_interval=None),
    )

    def __init__(self):
        self.references, self.max_live_maps = [], 0

    def predict_all(self, images, scale):
        for image in images:
            try:
                cells = image.read_pixels()[::4, ::4].transpose(2, 0, 1) > 128
            except jaxcount.JaxcountError as error:
                yield error
                continue
            maps = cells[:2].astype(np.float32)
            self.references.append(weakref.ref(maps))
            self.max_live_maps = max(self.max_live_maps, sum(reference() is not None for reference in self.references))
            yield Prediction(maps, bool(cells[2].any()), np.zeros(1), "unfamiliar scene" if cells[2].any() else None)


def write_image(name, hens=(), ducks=(), anomalies=(), size=(40, 62)):
    pixels = np.zeros((*size, 3), np.uint8)
    for channel, points in enumerate((hens, ducks, anomalies)):
        for x, y in points:
            pixels[y - 2 : y + 2, x - 2 : x + 2, channel] = 255
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    """Runs the command with a `ColorCounter`, beside two images that share a name."""
    monkeypatch.chdir(tmp_path)
    write_image("farm/east/1.png", hens=[(6, 6), (50, 30)], ducks=[(10, 30)])
    write_image("farm/west/1.png", hens=[(22, 10)], anomalies=[(2, 2)], size=(50, 30))

    def run(*arguments, status=0):
        run.counter = ColorCounter()
        monkeypatch.setattr("jaxcount.api._resolve_counter", lambda *_: run.counter)
        exit_status = main(["predict", "RUN", *arguments])
        out, run.err = capsys.readouterr()
        assert exit_status == status, run.err
        return out

    return run


def test_every_output_agrees_and_an_unreadable_image_fails_only_its_row(predict):
    Path("farm/north.JPG").write_text("not an image")
    assert predict("farm", *ALL_OUTPUTS, status=1).splitlines() == [
        "image            count  90% interval  class hen  class duck",
        "farm/east/1.png      3        2 to 4          2           1",
        "farm/north.JPG       -             -          -           -                        not counted",
        "farm/west/1.png      1             -          1           0          flagged: unfamiliar scene",
        "total                4                        3           1  2 of 3 images, includes 1 flagged",
    ]
    assert "error: farm/north.JPG: cannot be read as a" in predict.err
    assert "such as 'farm/west/1.png' (unfamiliar scene)" in predict.err

    rows = read_csv("out/counts.csv")
    assert [(row["count"], row["class duck"], row["unfamiliar"], bool(row["error"])) for row in rows] == [
        ("3.0", "1.0", "False", False),
        ("", "", "", True),
        ("1.0", "0.0", "True", False),
    ]
    assert (rows[2]["flag"], rows[2]["low"], rows[2]["high"], rows[2]["scale"]) == ("unfamiliar scene", "", "", "1.0")
    with np.load("out/maps.npz") as saved:
        assert saved["density"].shape == (3, 2, 13, 16)
        np.testing.assert_array_equal(saved["density"].sum((2, 3)), [[2, 1], [np.nan] * 2, [1, 0]])
        assert saved["names"].tolist() == [row["name"] for row in rows]
        assert saved["sizes"].tolist() == [[40, 62], [0, 0], [50, 30]]
        assert saved["flags"].tolist() == ["", "", "unfamiliar scene"]
        np.testing.assert_array_equal(saved["scales"], [1, np.nan, 1])

    labels = json.loads(Path("out/east/1.json").read_text())
    assert Path("out/east", labels["imagePath"]).samefile("farm/east/1.png")
    points = [(shape["label"], *shape["points"][0]) for shape in labels["shapes"]]
    assert points == [("hen", 6, 6), ("hen", 50, 30), ("duck", 10, 30)]
    east, west = (ImageSource.from_any(f"out/{side}/1.overlay.png") for side in ("east", "west"))
    assert (east.size, west.size) == ((40, 62), (50, 30))
    assert east.read_pixels()[30, 50, 2] > 0 == east.read_pixels()[36, 30].max()


def test_regions_count_their_interior_and_mask_the_rest(predict):
    pens = {"top": [[0, 0], [62, 0], [62, 20], [0, 20]], "left": [[0, 0], [20, 0], [20, 40], [0, 40]]}
    Path("pens.json").write_text(json.dumps(pens))
    (image,) = json.loads(predict("farm/east", "--regions", "pens.json", "--json", *ALL_OUTPUTS))["images"]
    assert (image["count"], image["classes"]) == (2, {"hen": 1, "duck": 1})
    assert (image["regions"], image["classes_by_region"]["top"]) == ({"top": 1, "left": 2}, {"hen": 1, "duck": 0})
    assert read_csv("out/counts.csv")[0]["region left, class duck"] == "1.0"
    assert np.load("out/maps.npz")["density"].sum() == len(json.loads(Path("out/1.json").read_text())["shapes"]) == 2


def test_regions_follow_the_image_or_ask_for_their_size(predict):
    write_image("views/1.png", hens=[(8, 8), (40, 8)], size=(40, 64))
    write_image("views/2.png", hens=[(16, 16), (48, 16), (80, 16)], size=(80, 128))
    pens = {"left": [[0, 0], [32, 0], [32, 40], [0, 40]]}
    Path("pens.json").write_text(json.dumps(pens | {"imageWidth": 64, "imageHeight": 40}))
    images = json.loads(predict("views", "--regions", "pens.json", "--json"))["images"]
    assert [image["count"] for image in images] == [1, 2]

    Path("pens.json").write_text(json.dumps(pens))
    assert main(["predict", "run", "views", "--regions", "pens.json", "--csv", "counts.csv"]) == 1
    assert not Path("counts.csv").exists()
    first, second = outputs.count_images(ColorCounter(), ["views/1.png", "views/2.png"], outputs.Regions(pens))
    assert (first.count, second.count) == (1, None)
    assert "they fit 64x40 or 128x80" in second.error


def test_outputs_beside_the_images_replace_nothing_and_are_not_counted(predict):
    for name in ("1.bmp", "1.overlay.bmp", "1.png.tif"):
        write_image(f"farm/east/{name}")
    Path("farm/west/1.json").write_text("corrected")
    before, beside = read_files(), ["farm", "--overlays", "farm", "--points", "farm", "--csv", "farm/counts.csv"]
    table = predict(*beside)
    assert "'farm/west/1.json', already exist" in predict.err
    assert len(read_files()) == len(before) + 5 + 4 + 1

    predict(*beside, status=1)
    assert "add --overwrite" in predict.err
    assert predict(*beside, "--overwrite") == table
    assert before.items() <= read_files().items()


@pytest.mark.parametrize(
    "options",
    [
        ["--csv", "farm/points.csv"],
        ["--csv", "farm"],
        ["--npz", "farm/east/1.png"],
        ["--npz", "labels.npz"],
        ["--overlays", "mine"],
        ["--points", "labels.npz/inside"],
        ["--csv", "same", "--npz", "./same"],
        ["--csv", "same", "--points", "same"],
    ],
)
def test_overwrite_preserves_files_that_predict_did_not_write(predict, options):
    Path("farm/points.csv").write_text("image,x,y")
    np.savez("labels.npz", density=np.ones(3))
    write_image("mine/west/1.overlay.png")
    before = read_files()
    assert not predict("farm", "--overwrite", *options, status=1)
    assert not predict.counter.references
    assert read_files() == before


def test_overwrite_replaces_an_npz_without_scales_and_flags(predict):
    np.savez("maps.npz", **dict.fromkeys(("names", "sizes", "classes", "density"), np.zeros(1)))
    predict("farm", "--npz", "maps.npz", "--overwrite")
    assert np.load("maps.npz")["scales"].tolist() == [1, 1]


def test_an_overlay_shows_the_flag(predict):
    write_image("plain.png", size=(60, 200))
    write_image("flagged.png", anomalies=[(198, 58)], size=(60, 200))
    predict("plain.png", "flagged.png", "--overlays", "out")
    plain, flagged = (
        ImageSource.from_any(f"out/{name}.overlay.png").read_pixels()[26:40] for name in ("plain", "flagged")
    )
    assert plain.max() == 0 < flagged.min(2).max()


def test_nothing_is_written_if_nothing_is_counted(predict):
    predict("farm", *ALL_OUTPUTS)
    Path("broken.jpg").touch()
    before = read_files()
    assert not predict("broken.jpg", "absent.jpg", *ALL_OUTPUTS, "--overwrite", status=1)
    assert read_files() == before


def test_an_output_that_cannot_be_written_loses_no_count(predict):
    Path("out").mkdir()
    Path("out/east").touch()
    result = json.loads(predict("farm", "--points", "out", "--json", status=1))
    assert result["total"] == 4
    assert "out/east/1.json: cannot be written" in result["images"][0]["error"]
    assert Path("out/west/1.json").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_are_escaped(predict):
    names = ["=1+1.png", 'a;=b,"c\n.png', "\x1b[2Jé.png", os.fsdecode(b"\xff.png")]
    for name in names:
        write_image(name)
    Path("@\x1b[2J.png").touch()
    table = predict(*names, "@\x1b[2J.png", *ALL_OUTPUTS, status=1)
    assert len(table.splitlines()) == 7
    assert "\x1b" not in table + predict.err
    rows = read_csv("out/counts.csv")
    assert [row["name"] for row in rows[:4]] == ["'=1+1.png", *names[1:3], "\\udcff.png"]
    assert rows[4]["error"].startswith("'@")
    assert [image["name"] for image in json.loads(predict(*names, "--json"))["images"]] == names


def test_maps_are_released_as_images_are_counted(predict):
    for index in range(20):
        write_image(f"farm/{index}.png")
    predict("farm", *ALL_OUTPUTS)
    assert predict.counter.max_live_maps <= 3


def test_an_npz_that_is_nearly_all_padding_is_refused(tmp_path):
    images = [ImageSource("mosaic", None, (10_000, 10_000)), *[ImageSource("small", None, (100, 100))] * 20]
    with pytest.raises(jaxcount.JaxcountError, match="mosaic is far larger"):
        open_density_writer(tmp_path / "maps.npz", images, ["hen"]).__enter__()


def test_a_real_run_gives_the_same_in_files_and_in_python(cli, run, tmp_path):
    directory = write_points(tmp_path / "images", SYNTHETIC_DATASET.test[:2])
    images = cli("predict", run, directory, "--npz", tmp_path / "maps.npz", "--points", tmp_path / "points")["images"]
    counter, density = jaxcount.load(run), np.load(tmp_path / "maps.npz")["density"]
    assert density.shape == (2, 1, 12, 16)
    np.testing.assert_allclose(density[1, 0], counter.density(directory / "01.png"), atol=1e-6)

    halves = outputs.Regions({"a": [(0, 0), (64, 0), (0, 48)], "b": [(64, 48), (64, 0), (0, 48)]})
    result = outputs.count_image(counter, directory / "00.png", halves)
    assert 0 < result.regions["a"] < sum(result.regions.values()) == pytest.approx(images[0]["count"])


def test_predict_imports_no_heavy_module():
    code = (
        "import sys, jaxcount.cli, jaxcount.outputs.batch;"
        "assert not {'jax', 'scipy', 'matplotlib', 'jinja2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
