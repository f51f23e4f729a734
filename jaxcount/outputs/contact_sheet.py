"""A contact sheet of images with their labels, for checking visually that the labels were read correctly."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxcount.data import Dataset, Sample, clips, motion
from jaxcount.data.sample import STRIDE
from jaxcount.errors import JaxcountError
from jaxcount.outputs.overlay import check_png_path, draw_heat_map, get_class_color, save_png
from jaxcount.runs.manifest import scale_size

MAX_PANELS, MAX_COLUMNS = 12, 3
PANEL_SIDE, CAPTION_HEIGHT, POINT_RADIUS = 640, 26, 4
ARROW_COLOR = "#39ff39"
ARROW_LENGTH = 30
"""In a panel's pixels. Slow motion is magnified, up to 8 times, until the longest arrow has this length."""


def write_contact_sheet(path: Path, dataset: Dataset) -> None:
    """Writes a PNG with equally many images of each split, evenly spaced by rank of count.

    In a video, each point has an arrow for the displacement that flow supervision uses.
    """
    check_png_path(path)
    selected, window_size = [], 3 if clips.is_video_dataset(dataset) else 1
    for split, samples in dataset.splits.items():
        drawable = [sample for sample in samples if sample.is_labeled and sample.image.source is not None]
        drawable = clips.attach_sample_windows(drawable, window_size, dataset.unlabeled)
        drawable.sort(key=lambda sample: sample.count)
        indices = np.linspace(0, len(drawable) - 1, min(len(drawable), MAX_PANELS // len(dataset.splits)))
        selected += [(split, drawable[round(index)]) for index in indices]
    if not selected:
        raise JaxcountError(f"{dataset.name}: has no labeled image to draw")

    classes = sorted({name for samples in dataset.splits.values() for s in samples for name in s.classes or ()})
    colors = {name: get_class_color(index) for index, name in enumerate(classes)}
    panels = [_draw_panel(sample, colors) for _, sample in selected]
    columns, height = min(MAX_COLUMNS, len(panels)), CAPTION_HEIGHT + max(panel.height for panel in panels)
    sheet = Image.new(
        "RGB", (columns * (PANEL_SIDE + 4), CAPTION_HEIGHT + height * math.ceil(len(panels) / columns)), "#202020"
    )
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    left = 4.0
    for name, color in colors.items():
        draw.text((left, 4), name, color, font)
        left += font.getlength(name) + 20
    for index, ((split, sample), panel) in enumerate(zip(selected, panels, strict=True)):
        x, y = index % columns * (PANEL_SIDE + 4), CAPTION_HEIGHT + index // columns * height
        draw.text(
            (x + 4, y + 4), f"{split}, {sample.count:.0f} objects: {Path(sample.image.name).name[-50:]}", "white", font
        )
        sheet.paste(panel, (x, y + CAPTION_HEIGHT))
    save_png(path, sheet)


def _draw_panel(sample: Sample, colors: dict[str, str]) -> Image.Image:
    try:
        size = sample.image.size
        panel = Image.fromarray(sample.image.read_pixels(scale_size(size, PANEL_SIDE / max(size))))
    except JaxcountError:
        return Image.new("RGB", (PANEL_SIDE, CAPTION_HEIGHT))  # The audit reports the error.
    if sample.points is None:
        assert sample.density is not None
        return draw_heat_map(
            panel, sample.density[None], (STRIDE * len(sample.density), STRIDE * sample.density.shape[1])
        )
    draw = ImageDraw.Draw(panel)
    displacements = motion.compute_point_velocities(sample) @ (1, 1j) * PANEL_SIDE / max(size)
    displacements *= np.clip(ARROW_LENGTH / np.abs(displacements).max(initial=1e-6), 1, 8)
    for index, (x, y) in enumerate(sample.points * PANEL_SIDE / max(size)):
        _draw_arrow(draw, complex(x, y), displacements[index])
        color = colors[sample.classes[index]] if sample.classes else get_class_color(0)
        draw.circle((x, y), POINT_RADIUS, color, "black")
    return panel


def _draw_arrow(draw: ImageDraw.ImageDraw, start: complex, displacement: complex) -> None:
    if abs(displacement) > POINT_RADIUS:
        tip, barb = start + displacement, -5 * displacement / abs(displacement)
        vertices = np.array([start, tip, tip + barb * (1 + 0.6j), tip, tip + barb * (1 - 0.6j)])
        draw.line(vertices.view(float).tolist(), ARROW_COLOR, 2)
