"""The commands that read a dataset: `evaluate`, `inspect`, `submit` and `score`."""

import argparse
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import jaxcount
from jaxcount.api import ImageSummary
from jaxcount.cli.common import (
    DATA_HELP,
    add_run_arguments,
    add_scale_argument,
    format_cell,
    get_keywords,
    positive_number,
    print_errors,
    print_json,
    print_table,
)

MAX_LISTED_ITEMS = 10


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("data", metavar="DATA", nargs="+", help=f"{DATA_HELP}; or several")
    parser.add_argument("--split", help="train, validation (or a) or test (or b); default: test, if there is one")
    add_scale_argument(parser)
    parser.add_argument("--by", choices=["count", "camera", "clip", "folder"], help="also list the errors by group")
    parser.add_argument("--match", action="store_true", help="also weight the images to the run's count distribution")
    parser.add_argument(
        "--scales",
        nargs="*",
        type=positive_number,
        metavar="S",
        help="find the best of these --scale values (default: 0.5 to 2)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the error against the scale, as a PNG")


def run_evaluate(arguments: argparse.Namespace) -> None:
    jaxcount.configure()
    result = jaxcount.evaluate(**get_keywords(arguments))
    if arguments.json:
        print_json(result.to_json())
        return
    print_errors(result.sets, {None: "classes", "count": "by_count"}.get(arguments.by, "by_group"))
    for name, errors in result.sets.items():
        if matched := errors.get("matched"):
            print(f"\n{format_cell(name)}, weighted to the count distribution of the run's held-out images:")
            print_table(["", *matched], [["", *matched.values()]])
        if search := errors.get("scales"):
            print()
            print_table(["scale", "mae"], [[f"{entry['scale']:g}", entry["mae"]] for entry in search["errors"]])
            print(f"The best for {format_cell(name)} is --scale {search['best_scale']:g}.")
            if search["scale_share"] is not None:
                print(
                    f"The error is {search['gap']:.2f} more than on the run's own images: "
                    f"{search['scale_share']:.0%} of that is due to scale, and {search['other_share']:.0%} is not."
                )


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--sheet",
        type=Path,
        metavar="FILE",
        help="draw some images with their points and, in a video, their motion, as a PNG",
    )


def run_inspect(arguments: argparse.Namespace) -> None:
    result = jaxcount.inspect_data(**get_keywords(arguments))
    if arguments.json:
        print_json(result.to_json())
        return
    print(f"Format: {result.format}")
    for title, counts in (("Classes", result.classes), ("Cameras", result.cameras)):
        if counts:
            print(format_cell(f"{title}: " + ", ".join(f"{name} ({count})" for name, count in counts.items())))
    splits = groupby(result.images, lambda image: image["split"])
    rows = [_summarize_split(split, list(images)) for split, images in splits]
    print_table(["split", "images", "size", "labeled", "empty", "objects", "min", "max"], rows)
    _print_list("Unlabeled images, which are excluded", result.unlabelled)
    _print_list("Suspicious", [f"{entry['name']}: {entry['problem']}" for entry in result.suspicious])
    _print_list("On both sides of a split", result.overlaps)
    for title, spans_splits in (("Duplicates across splits", True), ("Duplicates within a split", False)):
        lines = [
            " = ".join(f"{image['name']} ({image['split']})" for image in group[:MAX_LISTED_ITEMS])
            for group in result.duplicates
            if (len({image["split"] for image in group}) > 1) == spans_splits
        ]
        _print_list(title, lines)
    print(f"\nWrote {arguments.sheet}" if arguments.sheet else "\nTo see the labeled points, add --sheet sheet.png")


def _summarize_split(split: str, images: Sequence[ImageSummary]) -> list[object]:
    counts = [image["count"] for image in images if image["count"] is not None]
    sizes = {f"{image['width']}x{image['height']}" if image["width"] else None for image in images}
    size = sizes.pop() if len(sizes) == 1 else f"{len(sizes)} sizes"
    statistics = map(round, (sum(counts), min(counts), max(counts))) if counts else [None] * 3
    return [split, len(images), size, len(counts), counts.count(0), *statistics]


def _print_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        print(f"\n{title} ({len(lines)}):", *(f"  {format_cell(line)}" for line in lines[:MAX_LISTED_ITEMS]), sep="\n")
    if len(lines) > MAX_LISTED_ITEMS:
        print(f"  and {len(lines) - MAX_LISTED_ITEMS} more, which --json lists")


def add_submit_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--data", required=True, help=DATA_HELP)
    parser.add_argument("--out", type=Path, metavar="FILE", default=Path("submission.npz"), help="default: %(default)s")
    add_scale_argument(parser)
    parser.add_argument(
        "--flip-average",
        action=argparse.BooleanOptionalAction,
        help="average each image with its horizontal flip (default: the run's setting)",
    )


def run_submit(arguments: argparse.Namespace) -> None:
    jaxcount.configure()
    result = jaxcount.submit(**get_keywords(arguments))
    if arguments.json:
        print_json(result.to_json())
    else:
        print(f"Wrote {result.submission}")


def add_score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a submission.npz")
    parser.add_argument("--data", required=True, help=DATA_HELP)


def run_score(arguments: argparse.Namespace) -> None:
    (print_json if arguments.json else print_errors)(jaxcount.score(**get_keywords(arguments)).to_json())
