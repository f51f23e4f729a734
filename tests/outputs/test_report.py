from dataclasses import replace
from html.parser import HTMLParser

import jaxcount
from jaxcount.data import ImageSource
from jaxcount.outputs import report
from tests.fixtures import SYNTHETIC_DATASET

ROWS = [{"step": 1, "loss": 3.0}, {"step": 5, "loss": float("nan")}, {"step": 9, "loss": -0.5, "mae": 2.0}]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_the_report_shows_the_worst_images_and_loads_nothing(run, tmp_path):
    samples = [
        replace(s, image=ImageSource(f"<script>{i}</script>\udcff", s.image.source))
        for i, s in enumerate(SYNTHETIC_DATASET.test)
    ]
    counts = [sample.count + error for sample, error in zip(samples, (0, 9, 1, 7, 8, 2), strict=True)]
    report.write_run_report(tmp_path / "report.html", jaxcount.load(run), samples, counts, ROWS)
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert [link[:15] for link in page.links if link[0] != "#"] == ["data:image/jpeg"] * 6
    assert page.tags.count("title") == 1 + len(samples) + 1  # The page's, and a tooltip for each marker.
    assert f"<script>1</script>?: {counts[1]:.1f} for {samples[1].count:.1f}" in page.text
    worst = page.text.partition("The worst held-out images")[2]
    assert [text[0] for text in worst.split("<script>")[1:]] == ["1", "4", "3"]


def test_a_run_with_no_held_out_images_has_a_report(run, tmp_path):
    report.write_run_report(tmp_path / "report.html", jaxcount.load(run), [], [], ROWS[:1])
    page = Page(tmp_path / "report.html")
    assert "Training loss" in page.text
    assert "worst" not in page.text
