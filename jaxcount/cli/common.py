"""Arguments and output formatting that several commands share."""

import argparse
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxcount.api import PRECISIONS

DATA_HELP = 'a directory of labeled images, a label file, "ioai" for the contest\'s Hugging Face copy, or "synthetic"'


def positive_number(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
    return value


def positive_integer(text: str) -> int:
    return int(positive_number(str(int(text))))


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run directory")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="default: %(default)s")
    add_allow_code_argument(parser)


def add_allow_code_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-code", action="store_true", help="import the custom backbone or decoder that a stored run names"
    )


def add_scale_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scale",
        type=positive_number,
        help="the resize factor that gives objects the size they had in the training images "
        "(default: 1, or the training size where an image of the training aspect ratio looks like that view)",
    )


def get_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns a command's own arguments, which have the names of its Python function's parameters."""
    return {name: value for name, value in vars(arguments).items() if name not in ("json", "run_command", "started")}


def print_json(result: Any) -> None:
    print(json.dumps(result, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints plain columns, never truncated. The first is left-aligned and the others are right-aligned."""
    cells = [[format_cell(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *values in cells:
        print("  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]).rstrip())


def print_errors(results: Mapping[str, Mapping[str, Any]], breakdown: str = "classes") -> None:
    """Prints a row of errors for each of `results`, followed by the rows under its key `breakdown`."""
    columns = ("n", "score", "mae", "rmse", "bias", "game1", "game2", "game3", "coverage", "flagged")
    keys, rows = [key for key in columns if key in next(iter(results.values()))], []
    for name, errors in results.items():
        groups = {name: errors} | {f"  {label}": group for label, group in errors.get(breakdown, {}).items()}
        rows += [[label, *map(group.get, keys)] for label, group in groups.items()]
    print_table(["", *keys], rows)


def format_cell(cell: object) -> str:
    """Formats a value, and escapes control characters, with which a file name could manipulate the terminal."""
    text = "-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
