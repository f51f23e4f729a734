"""The report of a run: one self-contained HTML file."""

import base64
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from jaxcount.data import Sample
from jaxcount.errors import JaxcountError
from jaxcount.outputs import writers
from jaxcount.outputs.overlay import draw_heat_map, get_class_color, load_thumbnail
from jaxcount.outputs.plots import render_svg_chart
from jaxcount.runs.manifest import RunManifest

if TYPE_CHECKING:
    from jaxcount.inference.counter import Counter

WORST_IMAGE_COUNT, THUMBNAIL_SIDE = 3, 800


def write_run_report(
    path: Path,
    counter: "Counter",
    samples: Sequence[Sample],
    counts: Sequence[float] | np.ndarray,
    rows: Sequence[Mapping[str, Any]],
    run_name: str | None = None,
) -> None:
    """Writes the report of a run.

    Args:
        samples: The held-out samples.
        counts: Their predicted totals.
        rows: The records of `metrics.jsonl`.
        run_name: The title. Defaults to the name of the directory of `path`.
    """
    manifest, totals = counter.manifest, [float(count) for count in counts]
    writers.write_html_page(
        path,
        "run.html",
        name=run_name or path.resolve().parent.name,
        errors=manifest.metrics.get("validation") or {},
        summary=_summarize_run(manifest),
        settings=manifest.training.get("recipe", {}),
        legend={name: get_class_color(index) for index, name in enumerate(manifest.classes)},
        charts=dict(_render_charts(samples, totals, rows)),
        worst_images=list(_describe_worst_images(counter, samples, totals)),
    )


def _summarize_run(manifest: RunManifest) -> dict[str, object]:
    training, calibration = manifest.training, manifest.calibration
    low, high = calibration.compute_interval(100)
    fields = {
        "Model": f"{manifest.model.backbone} + {manifest.model.decoder}",
        "Initialized from": training.get("init"),
        "Data": ", ".join(training.get("data", ())),
        "Classes": ", ".join(manifest.classes),
        "Training images": training.get("training_images"),
        "Held-out images": training.get("validation_images"),
        "Steps": training.get("steps_taken"),
        "Seeds": training.get("recipe", {}).get("seeds"),
        "Images are resized by": f"{manifest.view.scale:.2g}",
        "Count factor": f"{calibration.factor:.3f}",
        "90% interval": f"none: {calibration.why_no_interval}"
        if low is None
        else f"{low:.0f} to {high:.0f} around a count of 100",
    }
    return {name: value for name, value in fields.items() if value not in (None, "")}


def _render_charts(
    samples: Sequence[Sample], counts: Sequence[float], rows: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[str, str]]:
    """Yields the title and SVG of each chart that has data."""
    curves = ("loss", "Training loss", "loss"), ("mae", "Error during training", "mean absolute error")
    for key, title, y_label in curves:
        if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None and math.isfinite(row[key])]:
            has_markers = key == "mae" or len(points) == 1
            markers = [(step, value, f"step {step}: {value:.3g}") for step, value in points if has_markers]
            yield title, render_svg_chart("step", y_label, points, markers)
    if samples:
        markers = [
            (sample.count, count, f"{sample.image.name}: {count:.1f} for {sample.count:.1f}")
            for sample, count in zip(samples, counts, strict=True)
        ]
        limit = max(*counts, *(sample.count for sample in samples))
        diagonal = [(0, 0), (limit, limit)]
        yield "Predicted against true counts", render_svg_chart("true count", "predicted count", diagonal, markers)


def _describe_worst_images(
    counter: "Counter", samples: Sequence[Sample], counts: Sequence[float]
) -> Iterator[dict[str, Any]]:
    ranked = sorted(zip(samples, counts, strict=True), key=lambda pair: -abs(pair[1] - pair[0].count))[
        :WORST_IMAGE_COUNT
    ]
    predictions = counter.predict_all([sample.image for sample, _ in ranked])
    for (sample, count), prediction in zip(ranked, predictions, strict=True):
        if isinstance(prediction, JaxcountError):
            continue  # An image that was deleted after it was counted must not fail the run.
        size, thumbnail = sample.image.size, load_thumbnail(sample.image, THUMBNAIL_SIDE)
        yield {
            "name": sample.image.name,
            "size": size,
            "true": sample.count,
            "count": count,
            "estimate": prediction.estimate(count, counter.manifest.calibration),
            "points": [] if sample.points is None else sample.points.tolist(),
            "original": _encode_data_url(thumbnail),
            "overlay": _encode_data_url(draw_heat_map(thumbnail, prediction.maps, size)),
        }


def _encode_data_url(thumbnail: Image.Image) -> str:
    thumbnail.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
