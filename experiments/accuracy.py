"""The default configuration's test errors per time budget, and its interval coverage over three hold-outs."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from experiments.common import get_core_count, publish_table, run_jaxcount

TIME_BUDGETS = (("shanghaitech", 5), ("cattle", 10), ("mall", 5))
LONG_TIME_BUDGET = ("shanghaitech", 30)
EXTRA_SPLIT_SEEDS = {"cattle": (1, 2), "shanghaitech": (1, 2)}
EXTRA_SPLIT_STEPS = 1000


def link_train_split(contest: Path, work_directory: Path) -> Path:
    """Returns a dataset directory with only the training split, the only labels on the contest machine."""
    directory = work_directory / "cattle-train"
    if not directory.exists():
        directory.mkdir(parents=True)
        (directory / "train").symlink_to((contest / "train").resolve())
    return directory


def train_and_evaluate(run: Path, training_data: Path, test_data: Path, *options: object) -> dict[str, Any]:
    """Trains and evaluates a run. The result is cached beside it, so that an interrupted study resumes."""
    result_path = run.with_suffix(".json")
    if not result_path.exists():
        trained = run_jaxcount("train", "--data", training_data, "--out", run, "--overwrite", *options)
        errors = run_jaxcount("evaluate", run, test_data).result
        cost = {"seconds": trained.seconds, "cores": get_core_count(), "steps": trained.result["steps"]}
        result_path.write_text(json.dumps(cost | errors))
    return json.loads(result_path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cattle", type=Path, required=True, help="in the contest machine's layout")
    parser.add_argument("--shanghaitech", type=Path, required=True, help="Part B")
    parser.add_argument("--mall", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/accuracy"), help="output directory; reuse it to resume")
    parser.add_argument("--long", action="store_true", help="add a 30-minute run on Part B")
    arguments = parser.parse_args()
    test_data, work_directory = vars(arguments), arguments.work
    training_data = test_data | {"cattle": link_train_split(arguments.cattle, work_directory)}

    rows = []
    coverages: dict[str, list[float]] = {}
    for name, minutes in (*TIME_BUDGETS, LONG_TIME_BUDGET) if arguments.long else TIME_BUDGETS:
        result = train_and_evaluate(
            work_directory / f"{name}-{minutes}", training_data[name], test_data[name], "--minutes", minutes
        )
        coverages.setdefault(name, [result["coverage"]])
        errors = [f"{result[key]:.2f}" for key in ("mae", "rmse", "bias")]
        times = f"{minutes} min", result["cores"], f"{result['seconds'] / 60:.1f} min"
        rows.append([name, *times, result["steps"], *errors, f"{result['score']:.3f}", f"{result['coverage']:.0%}"])
    publish_table(
        "accuracy", ["Data", "Budget", "Cores", "Took", "Steps", "MAE", "RMSE", "Bias", "Score", "Coverage"], rows
    )

    rows = []
    for name, splits in EXTRA_SPLIT_SEEDS.items():
        for split in splits:
            options = "--steps", EXTRA_SPLIT_STEPS, "--split-seed", split, "--seed", split
            result = train_and_evaluate(
                work_directory / f"{name}-split{split}", training_data[name], test_data[name], *options
            )
            coverages[name].append(result["coverage"])
        rows.append([name, *(f"{coverage:.0%}" for coverage in (*coverages[name], statistics.mean(coverages[name])))])
    publish_table("coverage", ["Data", "Hold-out 0", "Hold-out 1", "Hold-out 2", "Mean"], rows)


if __name__ == "__main__":
    main()
