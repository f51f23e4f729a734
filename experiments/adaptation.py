"""A ShanghaiTech Part B run adapted to Mall from ten frames, compared with plain fine-tuning."""

import csv
import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from experiments.common import publish_table, run_jaxcount
from experiments.sweeps import PLOTS_DIRECTORY, init_study
from jaxcount import data, load
from jaxcount.config.training import AdaptationConfig
from jaxcount.data import Sample
from jaxcount.evaluation.evaluate import evaluate_samples
from jaxcount.outputs import plots

SEED_COUNT, FRAME_COUNT, BASE_STEPS = 3, 10, 800
TITLES = "Mall's test frames", "Part B's test images"


def write_points_dataset(directory: Path, samples: Sequence[Sample]) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "points.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "x", "y"])
        for sample in samples:
            name = Path(shutil.copy(sample.image.name, directory)).name
            writer.writerows([name, *point] for point in np.asarray(sample.points).tolist())
    return directory


def main() -> None:
    arguments = init_study("adaptation", __doc__, "part_b", "mall")
    part_b, mall, work_directory = (
        data.read_dataset(arguments.part_b),
        data.read_dataset(arguments.mall),
        arguments.work,
    )
    stride, test_sets = len(mall.train) // FRAME_COUNT, (mall.test[::2], part_b.test[::3])
    shared_names = "steps", "batch_size", "evaluations", "focus", "colour", "brightness", "contrast", "zoom"
    shared_flags = [f"--{name.replace('_', '-')}={AdaptationConfig.PRESET[name]}" for name in shared_names]
    base = work_directory / "base"
    run_jaxcount(
        "train", "--data", arguments.part_b, "--out", base, "--steps", BASE_STEPS, "--evaluations=1", "--resume"
    )

    def compute_test_maes(run: Path) -> list[float]:
        counter = load(run)
        # The fine-tuned run would downscale Part B to Mall's size, so Part B's original scale is passed.
        scales = None, load(base).manifest.view.scale / counter.manifest.view.scale
        return [evaluate_samples(counter, test, scale)["mae"] for test, scale in zip(test_sets, scales, strict=True)]

    commands = {
        "Adapted": ("adapt", base, "--control", arguments.part_b),
        "Fine-tuned": ("train", "--init", base, *shared_flags),
    }
    results, rejected_seeds = {"The Part B run": [compute_test_maes(base)]}, []
    for seed, (name, command) in itertools.product(range(SEED_COUNT), commands.items()):
        frames = write_points_dataset(
            work_directory / f"frames-{seed}", mall.train[seed * stride // SEED_COUNT :: stride][:FRAME_COUNT]
        )
        run = work_directory / f"{command[0]}-{seed}"
        try:
            run_jaxcount(*command, "--data", frames, "--out", run, "--seed", seed, "--overwrite")
        except SystemExit:
            if name != "Adapted":
                raise
            run = base  # `adapt` found no gain, so a user keeps the source run.
            rejected_seeds.append(seed)
        results.setdefault(name, []).append(compute_test_maes(run))
        print(name, seed, results[name][-1], flush=True)

    def format_cell(values: np.ndarray) -> str:
        per_seed = f" ({', '.join(f'{value:.2f}' for value in values)})" if len(values) > 1 else ""
        return f"{values.mean():.2f}{per_seed}"

    columns = {name: np.transpose(rows) for name, rows in results.items()}
    rows = [[name, *map(format_cell, values)] for name, values in columns.items()]
    footnote = f"`adapt` wrote no run for {len(rejected_seeds)} of {SEED_COUNT} seeds, which are scored as the source."
    publish_table("adaptation", ["Run", *TITLES], rows, footnote=footnote)
    ranges = [{name: (v[i].mean(), v[i].min(), v[i].max()) for name, v in columns.items()} for i in range(len(TITLES))]
    panels = [
        plots.IntervalPanel(title, "MAE, with the range of the seeds", rows)
        for title, rows in zip(TITLES, ranges, strict=True)
    ]
    plots.write_plot(PLOTS_DIRECTORY / "adaptation.png", panels)


if __name__ == "__main__":
    main()
