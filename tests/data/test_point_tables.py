import pytest
from PIL import Image

from jaxcount import JaxcountError, data


@pytest.fixture
def read_table(tmp_path):
    for name in ("a.png", "b.JPG", "left/c.png", "right/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (40, 30)).save(tmp_path / name)

    def read_text(text):
        (tmp_path / "points.csv").write_bytes(text.encode())
        return {
            sample.image.source.relative_to(tmp_path).as_posix(): sample.points.tolist()
            for sample in data.read_dataset(tmp_path).train
        }

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "image,x,y\na.png,1.5,2\na.png,30,4\nb.JPG,,\n",
        "\ufeffY;Note;File Name;X\r\n2;;A.PNG;1,5\r\n;;;\r\n\r\n4;hen;a.png;30\r\n;;b.jpg;\r\n",
        'Flock survey, June\n\n"image"\t"x"\t"y"\nC:\\photos\\a.png\t 1.5\t2\na\t3e1\t4\nb.JPG\n',
    ],
)
def test_table_dialects_give_the_same_points(read_table, text):
    assert read_table(text) == {"a.png": [[1.5, 2], [30, 4]], "b.JPG": []}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("z.png,3,4", "line 2: 'z.png' matches no image"),
        ("c.png,3,4", "could be .*left.* or .*right"),
        ("left/a.png,3,4", "matches no image"),
        ("a.png,3,", "line 2: '' is not a position"),
        ("a.png,3,nan", "'nan' is not a position"),
        ("a.png,3,5,4,5", "has 5 cells"),
        ('a.png,"1,234",5', "decimals or thousands"),
        ('a.png,1.234,"5,5"', "decimals or thousands"),
        ('a.png,"1,030.5",5', "x=1030.5"),
        ('a.png,"1 030,5",5', "x=1030.5"),
        ("a.png,0.3,0.5", "not fractions"),
        ("a.png,300,5", "far outside"),
        ("", "no rows"),
    ],
)
def test_error_names_the_cause(read_table, rows, cause):
    with pytest.raises(JaxcountError, match=cause):
        read_table(f"image,x,y\n{rows}\n")


def test_explicit_table_path_keeps_directory_splits(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        Image.new("RGB", (40, 30)).save(tmp_path / split / "a.png")
    (tmp_path / "dots.csv").write_text("image,x,y\ntrain/a.png,3,4\ntest/a.png,,")
    dataset = data.read_dataset(tmp_path / "dots.csv")
    assert [[sample.count for sample in split] for split in (dataset.train, dataset.test)] == [[1], [0]]
