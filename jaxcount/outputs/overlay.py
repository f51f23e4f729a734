"""Draws density maps over their image."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from jaxcount import files
from jaxcount.data import ImageSource
from jaxcount.data.images import OUTPUT_MARKER, is_output_image
from jaxcount.data.sample import STRIDE
from jaxcount.errors import JaxcountError
from jaxcount.runs.manifest import scale_size

MAX_OVERLAY_SIDE = 4096
CLASS_COLORS = ("#ff3b30", "#00c8ff", "#ffe600", "#e040fb", "#39e639", "#ff9500", "#5e6bff", "#ffffff")
OPACITY = 0.75
MIN_PEAK_DENSITY = 0.002
"""Objects per cell. Opacity is relative to the map's peak or to this, so that noise in an empty image is invisible."""


def draw_overlay(
    image: ImageSource,
    maps: np.ndarray,
    counts: Mapping[str, float],
    polygons: Iterable[tuple[str, np.ndarray]],
    note: str,
) -> Image.Image:
    """Returns `image` with its heat map, the regions' `polygons`, each class's count in its color, and `note`."""
    from PIL import ImageDraw, ImageFont

    canvas = draw_heat_map(load_thumbnail(image), maps, image.size)
    draw, font_size = ImageDraw.Draw(canvas), max(10, max(canvas.size) // 50)
    font, line_width = ImageFont.load_default(font_size), max(1, font_size // 10)

    def draw_label(x: float, y: float, text: str, color: str) -> None:
        draw.text((x + 2 * line_width, y + line_width), text, color, font, stroke_width=line_width, stroke_fill="black")

    for name, polygon in polygons:
        vertices = polygon * canvas.width / image.size[1]
        draw.line([*map(tuple, vertices), tuple(vertices[0])], "white", line_width, "curve")
        x, y = vertices.clip(0, canvas.size).mean(0)
        draw_label(x - font.getlength(name) / 2, y - font_size / 2, name, "white")
    for index, (name, count) in enumerate(counts.items()):
        draw_label(0, index * font_size * 1.2, f"{name}: {count:.0f}", get_class_color(index))
    draw_label(0, len(counts) * font_size * 1.2, note, "white")
    return canvas


def check_png_path(path: Path) -> None:
    """Raises unless `path` ends in .png, and is either new or an image that jaxcount generated."""
    if path.suffix.lower() != ".png":
        raise JaxcountError(f"{path}: the name must end in .png")
    if path.exists() and not is_output_image(path):
        raise JaxcountError(f"{path}: already exists, and jaxcount did not generate it; choose another path")


def save_png(path: Path, canvas: Image.Image) -> None:
    """Saves `canvas` with the marker that excludes it from later inputs."""
    from PIL import PngImagePlugin

    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(*OUTPUT_MARKER)
    with files.write_atomically(path) as staging:
        canvas.save(staging, pnginfo=metadata, compress_level=1)


def get_class_color(index: int) -> str:
    return CLASS_COLORS[index % len(CLASS_COLORS)]


def load_thumbnail(image: ImageSource, max_side: int = MAX_OVERLAY_SIDE) -> Image.Image:
    return Image.fromarray(image.read_pixels(scale_size(image.size, min(1, max_side / max(image.size)))))


def draw_heat_map(canvas: Image.Image, maps: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Returns a copy of `canvas`, tinted by the (classes, H/4, W/4) `maps` of an image of height and width `size`."""
    canvas = canvas.copy()
    box = 0, 0, size[1] / STRIDE, size[0] / STRIDE  # The last row and column of cells may extend past the image.
    for index, density in enumerate(maps):
        intensity = np.sqrt(density.clip(0) / _estimate_peak(density)).clip(0, 1)
        mask = Image.fromarray((intensity * (255 * OPACITY)).astype(np.uint8))
        canvas.paste(get_class_color(index), mask=mask.resize(canvas.size, Image.Resampling.BILINEAR, box))
    return canvas


def _estimate_peak(density: np.ndarray) -> float:
    """Returns a high quantile instead of the maximum, so that one dense cluster does not dim the other objects."""
    foreground = density[density > density.max() / 20]
    return max(MIN_PEAK_DENSITY, float(np.quantile(foreground, 0.97)) if foreground.size else 0)
