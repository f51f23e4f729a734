"""Ablations of the default configuration, on images held out from the training split."""

import dataclasses
from pathlib import Path

from experiments.common import EXPERIMENTS_DIRECTORY, publish_table
from experiments.sweeps import init_study
from jaxcount import data
from jaxcount.data.splitting import split_train_validation
from jaxcount.runs.manifest import RunManifest
from jaxcount.sweeps.config import SweepConfig
from jaxcount.sweeps.runner import run_sweep
from jaxcount.sweeps.summary import VariantSummary


def format_errors(variant: VariantSummary) -> list[str]:
    """A sweep's summary has only calibrated errors, so the uncalibrated ones come from the run's manifest."""
    if error := variant["error"]:
        return ["counts zero everywhere" if "counts zero" in error else f"failed: {error}", "", "", ""]
    raw = RunManifest.read(Path(variant["runs"][0])).metrics["validation_before_factor"]
    member_maes = ", ".join(f"{mae:.1f}" for mae in raw["member_mae"])
    return [member_maes, f"{raw['mae']:.1f}", f"{raw['bias']:+.1f}", f"{variant['ensemble']['mae']:.1f}"]


def main() -> None:
    arguments = init_study("ablations", __doc__, "data")
    source = data.read_dataset(arguments.data)
    # Each run is scored on its own hold-out, which also fits its count factor. The sweep warns of that leak.
    _, holdout = split_train_validation([source], seed=0)
    dataset = dataclasses.replace(source, test=holdout)
    summary = run_sweep(
        SweepConfig.from_file(EXPERIMENTS_DIRECTORY / "recipes/ablations.toml"), dataset, arguments.work, "test"
    )
    rows = [[variant["name"], *format_errors(variant)] for variant in summary["variants"]]
    publish_table(
        "ablations", ["Variant", "MAE of each seed", "Ensemble MAE", "Bias", "MAE with the count factor"], rows
    )


if __name__ == "__main__":
    main()
