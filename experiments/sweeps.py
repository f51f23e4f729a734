"""Argument parsing, sweeps and table formatting shared by the studies."""

import argparse
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import jaxcount
from experiments.common import DOCS_DIRECTORY, EXPERIMENTS_DIRECTORY, publish_table
from jaxcount.data import Dataset, Sample
from jaxcount.sweeps.config import SweepConfig
from jaxcount.sweeps.report import PLOT_FILENAME
from jaxcount.sweeps.runner import run_sweep
from jaxcount.sweeps.summary import SweepSummary, VariantErrors

PLOTS_DIRECTORY = DOCS_DIRECTORY / "plots"


def init_study(name: str, description: str | None, *dataset_names: str) -> argparse.Namespace:
    """Parses a path for each of `dataset_names` and `--work`, and configures logging and JAX."""
    parser = argparse.ArgumentParser(prog=f"python -m experiments.{name}", description=description)
    for dataset_name in dataset_names:
        parser.add_argument(dataset_name, type=Path, metavar=dataset_name.upper())
    parser.add_argument("--work", type=Path, default=Path("runs", name), help="output directory; reuse it to resume")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", force=True)
    logging.getLogger("jaxcount").setLevel(logging.INFO)
    jaxcount.configure()
    return arguments


def run_study_sweep(
    config_name: str,
    dataset: Dataset,
    output_directory: Path,
    split: str | None = None,
    extra_sets: Mapping[str, Sequence[Sample]] | None = None,
) -> SweepSummary:
    """Runs the sweep `recipes/{config_name}.toml`, and copies its plot to the docs."""
    summary = run_sweep(
        SweepConfig.from_file(EXPERIMENTS_DIRECTORY / f"recipes/{config_name}.toml"),
        dataset,
        output_directory,
        split,
        extra_sets,
    )
    PLOTS_DIRECTORY.mkdir(exist_ok=True)
    shutil.copy(output_directory / PLOT_FILENAME, PLOTS_DIRECTORY / f"{config_name}.png")
    return summary


def publish_comparison(table_name: str, summary: SweepSummary, first_set_title: str) -> None:
    """Publishes a table with a row per variant and a column per evaluation set."""
    set_names = summary["scored_on"]
    rows = [
        [variant["name"], *(format_mae(variant.get("sets", {}).get(name, variant)) for name in set_names)]
        for variant in summary["variants"]
    ]
    publish_table(table_name, ["Variant", first_set_title, *set_names[1:]], rows)


def format_mae(errors: VariantErrors) -> str:
    """Formats the single-model MAE, its range over seeds, and any significant difference from the control."""
    if errors["mae"] is None:
        return "failed"
    verdict = f" **{errors['verdict']}**" if errors.get("verdict") in ("better", "worse") else ""
    return f"{errors['mae']:.2f} ({min(errors['member_mae']):.2f} to {max(errors['member_mae']):.2f}){verdict}"
