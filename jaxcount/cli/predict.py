"""The `predict` command."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import jaxcount
from jaxcount.cli.common import (
    add_run_arguments,
    add_scale_argument,
    format_cell,
    get_keywords,
    positive_integer,
    positive_number,
    print_json,
    print_table,
)
from jaxcount.errors import JaxcountError

if TYPE_CHECKING:
    from jaxcount.outputs import PredictResult


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="images, videos, directories or glob patterns")
    add_scale_argument(parser)
    parser.add_argument(
        "--regions",
        type=Path,
        metavar="FILE",
        help="count within each named polygon, and nowhere else: a LabelMe file, or "
        '{"imageWidth": W, "imageHeight": H, "name": [[x, y], ...]}',
    )
    group = parser.add_argument_group("video")
    group.add_argument("--step", type=positive_integer, default=1, metavar="N", help="count every Nth frame")
    group.add_argument(
        "--smooth", type=positive_number, metavar="SECONDS", help="average the counts over a window of this length"
    )
    group = parser.add_argument_group("files to write")
    group.add_argument("--csv", type=Path, metavar="FILE", help="a table, with a row for each image or frame")
    group.add_argument("--npz", type=Path, metavar="FILE", help="the density maps, as (images, classes, H/4, W/4)")
    group.add_argument("--overlays", type=Path, metavar="DIR", help="each image or video with its heat map")
    group.add_argument("--plot", type=Path, metavar="FILE", help="a video's counts over time, as a PNG")
    group.add_argument("--points", type=Path, metavar="DIR", help="a point for each object, to correct in LabelMe")
    group.add_argument(
        "--overwrite", action="store_true", help="replace earlier tables, maps and overlays, but never points"
    )


def run_predict(arguments: argparse.Namespace) -> int:
    jaxcount.configure()
    try:
        result = jaxcount.predict(**get_keywords(arguments))
    except JaxcountError as error:
        raise JaxcountError(format_cell(error)) from error
    if arguments.json:
        print_json(result.to_json())
    else:
        _print_counts(result)
    sys.stdout.flush()  # The errors then come last.
    errors = [image.error for image in result.images if image.error]
    for message in errors:
        print(f"error: {format_cell(message)}", file=sys.stderr)
    return 1 if errors else 0


def _print_counts(result: "PredictResult") -> None:
    images = result.images
    breakdowns = [image.get_breakdown() for image in images if image.count is not None]
    columns = list(breakdowns[0])
    rows: list[list[object]] = []
    for image in images:
        if image.count is None:
            rows.append([image.name, None, None, *(None for _ in columns), "not counted"])
            continue
        interval = None if image.low is None else f"{image.low:.0f} to {image.high:.0f}"
        name = image.name if image.time is None else f"{image.name} at {image.time:.2f} s"
        breakdown = image.get_breakdown()
        rows.append(
            [name, round(image.count), interval, *(round(breakdown[key]) for key in columns), image.format_note()]
        )
    if len(images) > 1 and not any(image.video for image in images):  # Frames show the same objects repeatedly.
        totals = (round(sum(breakdown[key] for breakdown in breakdowns)) for key in columns)
        notes = [f"{len(breakdowns)} of {len(images)} images"] if len(breakdowns) < len(images) else []
        notes += [f"includes {result.flagged} flagged"] if result.flagged else []
        rows.append(["total", round(result.total), "", *totals, ", ".join(notes)])
    print_table(["image", "count", "90% interval", *columns, ""], rows)
