"""The contest's whole path on a CPU: convert `base.pth`, train, submit and score."""

import argparse
import tempfile
from pathlib import Path

from experiments.common import EXPERIMENTS_DIRECTORY, publish_table, run_jaxcount


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory in the contest's layout, with base.pth")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as directory:
        base, run, submission = (Path(directory, name) for name in ("base", "run", "submission.npz"))
        run_jaxcount("convert", data / "base.pth", base)
        config_path = EXPERIMENTS_DIRECTORY / "recipes/contest-cpu.toml"
        trained = run_jaxcount("train", "--data", data, "--init", base, "--config", config_path, "--out", run)
        run_jaxcount("submit", run, "--data", data, "--out", submission)
        scores = run_jaxcount("score", submission, "--data", data).result
    row = [config_path.name, f"{trained.seconds / 60:.1f} min", trained.result["steps"]]
    row += [f"{scores[key]['score']:.3f}" for key in ("pred_a", "pred_b")]
    publish_table("contest", ["Recipe", "Training", "Steps", "Score on A", "Score on B"], [row])


if __name__ == "__main__":
    main()
