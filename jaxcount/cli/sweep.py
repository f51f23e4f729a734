"""jaxcount sweep"""

import argparse
from pathlib import Path

import jaxcount
from jaxcount.cli.common import DATA_HELP, add_allow_code_argument, format_cell, print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="TOML: settings, with a [grid] or [variants.NAME] tables"
    )
    parser.add_argument("--data", default="synthetic", help=f"{DATA_HELP} (the default)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: sweeps/FILE. Repeat the command to resume")
    parser.add_argument("--split", help="to report on: test. Default: validation, or else a part of the training split")
    parser.add_argument(
        "--also", action="append", default=[], metavar="DATA", help="another set to score on; may be repeated"
    )
    add_allow_code_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    jaxcount.configure()
    result = jaxcount.sweep(
        arguments.file,
        arguments.data,
        arguments.out,
        split=arguments.split,
        also=arguments.also,
        allow_code=arguments.allow_code,
    )
    if arguments.json:
        print_json(result.to_json())
        return
    for set_name in result.scored_on:
        print(format_cell(f"Scored on: {set_name}"))
        header, *rows = result.format_table(set_name)
        print_table(header, rows)
        print()
    print(f"The runs are in {result.out}; open {result.report} for more.")
