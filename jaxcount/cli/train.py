"""jaxcount train"""

import argparse

from jaxcount.cli.common import DATA_HELP, print_errors, print_json
from jaxcount.cli.training_options import add_config_options, add_run_options, parse_run_options, start_resumable_run
from jaxcount.config.training import TrainConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--data DATA] [--out RUN] [--preset NAME] [--minutes M] [options]"
    parser.add_argument("--data", action="append", help=f"{DATA_HELP} (the default); may be repeated")
    add_run_options(parser)
    add_config_options(parser, TrainConfig)


def run(arguments: argparse.Namespace) -> None:
    options = parse_run_options(arguments, TrainConfig)
    with start_resumable_run(arguments):
        from jaxcount.tasks.supervised import train_counter

        summary = train_counter(options)
    if arguments.host:
        return
    if arguments.json:
        print_json(summary.to_json())
        return
    prefix, splits = "synthetic " if options.is_demo else "", {"validation": summary.validation, "test": summary.test}
    if results := {prefix + split: errors for split, errors in splits.items() if errors}:
        print_errors(results)
    if reason := summary.calibration.why_no_interval:
        print(f"Counts will have no interval: {reason}.")
    print(f"Trained {summary.steps} steps. The run is in {summary.run}; open {summary.report} to see it.")
