"""jaxcount adapt"""

import argparse
from pathlib import Path

import jaxcount
from jaxcount.cli.common import print_json, print_table
from jaxcount.cli.training_options import add_config_options, parse_run_options
from jaxcount.config.training import AdaptationConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN --data NEW --control OLD --out RUN2 [options]"
    parser.add_argument("source_run", metavar="RUN", type=Path, help="the run to adapt, which is not modified")
    parser.add_argument("--data", action="append", required=True, metavar="NEW", help="ten or more labeled images")
    parser.add_argument(
        "--control", action="append", required=True, metavar="OLD", help="images whose counts must not change"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="RUN2", help="the new run's directory")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument("--new-class", metavar="NAME", help="count the new images' objects as this additional class")
    add_config_options(parser, AdaptationConfig)


def run(arguments: argparse.Namespace) -> None:
    options = parse_run_options(arguments, AdaptationConfig)
    jaxcount.configure()
    from jaxcount.tasks.adaptation.runner import adapt_run

    result = adapt_run(arguments.source_run, options, arguments.control, arguments.new_class)
    if arguments.json:
        print_json(result.to_json())
        return
    print(
        f"Cross-validated on {result.new_photos} new images, with {result.control_photos} held-out control images. "
        f"The edit has strength {result.strength:g}."
    )
    rows = [
        [each.seed, each.mae_before, each.mae_after, each.drift, f"{each.drift_share:.1%}"] for each in result.seeds
    ]
    print_table(["seed", "MAE before", "MAE after", "drift of a control's count", ""], rows)
    if reason := result.calibration.why_no_interval:
        print(f"Counts will have no interval: {reason}.")
    print(f"The adapted run is in {result.run}.")
