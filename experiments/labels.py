"""Error against the number of labeled images, from random, counting-pretrained and ImageNet weights."""

from pathlib import Path
from typing import Any

import numpy as np

from experiments.common import publish_table, run_jaxcount
from experiments.sweeps import PLOTS_DIRECTORY, format_mae, init_study
from jaxcount import data
from jaxcount.data import Dataset
from jaxcount.outputs import plots
from jaxcount.sweeps.config import SweepConfig
from jaxcount.sweeps.runner import run_sweep
from jaxcount.sweeps.summary import VariantSummary

LABELED_COUNTS = (5, 20, 100)
SHARED_SETTINGS = {"seeds": 3, "steps": 200, "batch_size": 4, "crop": 160, "resolution": 0.6, "evaluations": 1}
PROBE_SETTINGS = {"decoder": "baseline", "freeze": "backbone"}


def main() -> None:
    arguments = init_study("labels", __doc__, "part_b")
    part_b, pretrained = data.read_dataset(arguments.part_b), arguments.work / "pretrained"
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (SHARED_SETTINGS | {"steps": 400}).items()]
    print(
        run_jaxcount(
            "pretrain", "--data", arguments.part_b, "--out", pretrained, "--init=random", "--resume", *options
        ).result
    )
    initializations = {"random": "random", "counting": str(pretrained), "ImageNet": "auto"}
    shuffled = [part_b.train[index] for index in np.random.default_rng(0).permutation(len(part_b.train))]

    def compare_weights(count: int, settings: dict[str, Any], output_directory: Path) -> list[VariantSummary]:
        config = SweepConfig(
            shared=SHARED_SETTINGS | settings | {"flip_average": False},
            variants={name: {"init": init} for name, init in initializations.items()},
        )
        dataset = Dataset(part_b.name, shuffled[:count], test=part_b.test[::3])
        return run_sweep(config, dataset, output_directory, "test")["variants"]

    finetuned = {count: compare_weights(count, {}, arguments.work / str(count)) for count in LABELED_COUNTS}
    columns = [*finetuned.values(), compare_weights(LABELED_COUNTS[-1], PROBE_SETTINGS, arguments.work / "probe")]
    rows = [[name, *(format_mae(column[index]) for column in columns)] for index, name in enumerate(initializations)]
    publish_table(
        "labels",
        ["Weights", *(f"{count} images" for count in LABELED_COUNTS), f"Linear probe, {LABELED_COUNTS[-1]} images"],
        rows,
    )
    curves = {
        name: [
            (count, variants[index]["mae"], variants[index]["mae_low"], variants[index]["mae_high"])
            for count, variants in finetuned.items()
        ]
        for index, name in enumerate(initializations)
    }
    plots.write_plot(
        PLOTS_DIRECTORY / "labels.png", [plots.LinePanel("Part B, test images", "labeled images", "MAE", curves, True)]
    )


if __name__ == "__main__":
    main()
