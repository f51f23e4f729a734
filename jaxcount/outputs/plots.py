"""Matplotlib plots, as PNG files and as inline SVG."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from jaxcount import files
from jaxcount.data.images import OUTPUT_MARKER

MAX_MARKERS, MAX_EXPLICIT_TICKS = 40, 12


class LinePanel(NamedTuple):
    """A panel of line plots.

    Attributes:
        lines: For each legend label, a sequence of (x, y), or of (x, y, low, high) for a line with a band.
        is_logarithmic: Applies to the x axis.
        flagged: The (x, y) of each point to mark as flagged.
    """

    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Any]
    is_logarithmic: bool = False
    flagged: Sequence[Any] = ()

    @property
    def height_inches(self) -> float:
        return max(3.0, 0.22 * len(self.lines))

    def draw(self, axes: Any) -> None:
        handles, labels, x_values = [], list(self.lines), set()
        for points in self.lines.values():
            x, y, *band = np.array(points, float).T
            handles += axes.plot(x, y, marker="o" if len(x) <= MAX_MARKERS else "")
            x_values.update(x[: MAX_MARKERS + 1])
            if band:
                axes.fill_between(x, *band, alpha=0.2, color=handles[-1].get_color(), linewidth=0)
        if self.flagged:
            handles += axes.plot(*zip(*self.flagged, strict=True), "x", color="red")
            labels.append("flagged")
        axes.set(xlabel=self.x_label, ylabel=self.y_label, xscale="log" if self.is_logarithmic else "linear")
        if len(x_values) <= MAX_EXPLICIT_TICKS:
            axes.set_xticks(sorted(x_values), [f"{x:.3g}" for x in sorted(x_values)])
            axes.minorticks_off()
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


class IntervalPanel(NamedTuple):
    """A panel of horizontal error bars. Each of `rows` maps a label to (value, low, high)."""

    title: str
    x_label: str
    rows: Mapping[str, Any]

    @property
    def height_inches(self) -> float:
        return 1.0 + 0.25 * len(self.rows)

    def draw(self, axes: Any) -> None:
        value, low, high = np.array(list(self.rows.values())).T
        axes.errorbar(value, range(len(value)), xerr=(value - low, high - value), fmt="o", capsize=3)
        axes.set_yticks(range(len(value)), self.rows)
        axes.set(xlabel=self.x_label, ylim=(len(value) - 0.5, -0.5))


def write_plot(path: Path, panels: Sequence[LinePanel | IntervalPanel]) -> None:
    """Writes `panels`, stacked vertically, as a PNG file."""
    import matplotlib
    from matplotlib.figure import Figure

    heights = [panel.height_inches for panel in panels]
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), files.write_atomically(path) as staging:
        figure = Figure(figsize=(8, sum(heights)), layout="constrained")
        subfigures = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for panel, subfigure in zip(panels, subfigures, strict=True):
            panel.draw(axes := subfigure.subplots())
            axes.set_title(panel.title, loc="left")
            axes.grid(alpha=0.3)
        figure.savefig(staging, format="png", metadata=dict([OUTPUT_MARKER]))


def render_svg_chart(
    x_label: str, y_label: str, line: Sequence[tuple[float, float]], markers: Sequence[tuple[float, float, str]] = ()
) -> str:
    """Returns a self-contained `<svg>` element for an HTML page. Each of `markers` is (x, y, tooltip text)."""
    import matplotlib
    from matplotlib.figure import Figure

    gray = dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), "gray")
    style: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": y_label}
    with matplotlib.rc_context(style | gray):  # Gray is legible in the page's light and dark themes.
        figure = Figure(figsize=(4, 3))
        axes = figure.add_axes((0.18, 0.17, 0.78, 0.79), xlabel=x_label, ylabel=y_label)
        axes.plot(*zip(*line, strict=True), color="C0")
        if markers:
            x, y, _ = zip(*markers, strict=True)
            axes.plot(x, y, "o", color="C0", alpha=0.7, markersize=5, gid="markers")
        axes.update_datalim([(0, 0)])
        axes.locator_params(nbins=5)
        axes.grid(alpha=0.3)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer := io.BytesIO(), format="svg", transparent=True, metadata=metadata)
    svg = ElementTree.fromstring(buffer.getvalue())
    # HTML has no namespace prefixes.
    for element in svg.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
    for element, (*_, tooltip) in zip(svg.iterfind(".//g[@id='markers']//use"), markers, strict=False):
        ElementTree.SubElement(element, "title").text = tooltip
    return ElementTree.tostring(svg, "unicode")
