"""Plots some images beside their target and predicted density maps."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from jaxcount import files
from jaxcount.data import Sample
from jaxcount.inference.counter import Counter
from jaxcount.input_pipeline.geometry import TrainGeometry
from jaxcount.input_pipeline.targets import render_sample_density

PREVIEW_IMAGE_COUNT, PANEL_INCHES, PANEL_PIXELS = 3, 4, 400


def write_preview(path: Path, counter: Counter, samples: Sequence[Sample], geometry: TrainGeometry) -> None:
    samples = samples[:PREVIEW_IMAGE_COUNT]
    height, width = samples[0].image.size
    row_inches = PANEL_INCHES * min(height / width, 2) + 0.4
    figure = Figure(figsize=(3 * PANEL_INCHES, row_inches * len(samples)), layout="constrained")
    for panels, sample in zip(figure.subplots(len(samples), 3, squeeze=False), samples, strict=True):
        size = sample.image.size
        target = render_sample_density(sample, size, geometry.kernel_width / geometry.resolution)
        prediction = counter.predict(sample.image, counter.manifest.view.get_resize_scale(size))
        predicted = prediction.maps.sum(0)
        estimate = prediction.estimate(float(predicted.sum()), counter.manifest.calibration)
        interval = "" if estimate.low is None else f" (90%: {estimate.low:.1f} to {estimate.high:.1f})"

        thumbnail_scale = min(1, PANEL_PIXELS / max(size))
        panels[0].imshow(
            sample.image.read_pixels((max(1, int(size[0] * thumbnail_scale)), max(1, int(size[1] * thumbnail_scale))))
        )
        for panel, density in zip(panels[1:], (target, predicted), strict=True):
            panel.imshow(density, cmap="magma", vmin=0, vmax=max(target.max(), predicted.max(), 1e-6))
        titles = sample.image.name[-40:], f"target: {sample.count:.1f}", f"prediction: {estimate.count:.1f}{interval}"
        for panel, title in zip(panels, titles, strict=True):
            panel.set_title(title, fontsize=10, parse_math=False)
            panel.set_axis_off()
    with files.write_atomically(path) as staging:
        figure.savefig(staging)
