"""jaxcount pretrain"""

import argparse

from jaxcount.cli.common import print_json, print_table
from jaxcount.cli.training_options import add_config_options, add_run_options, parse_run_options, start_resumable_run
from jaxcount.config.training import PretrainingConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --data IMAGES [--out RUN] [--init random] [--minutes M] [options]"
    parser.add_argument("--data", action="append", required=True, metavar="IMAGES", help="a directory; may be repeated")
    add_run_options(parser)
    add_config_options(parser, PretrainingConfig)


def run(arguments: argparse.Namespace) -> None:
    options = parse_run_options(arguments, PretrainingConfig)
    with start_resumable_run(arguments):
        from jaxcount.tasks.pretraining import pretrain_backbone

        result = pretrain_backbone(options)
    if arguments.host:
        return
    if arguments.json:
        print_json(result.to_json())
        return
    rows = zip(result.agreement, result.contrast, result.size, result.collapsed, strict=True)
    print_table(["member", "agreement", "contrast", "size", "collapsed"], [[k, *row] for k, row in enumerate(rows)])
    print(f"Trained {result.steps} steps. Use the backbone with: jaxcount train --init {result.run}")
