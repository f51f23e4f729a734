"""The relative difference between a trained model's counts with `fast` precision and with float32."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from experiments.accuracy import link_train_split
from experiments.common import EXPERIMENTS_DIRECTORY, publish_table, run_jaxcount

STEPS = 600


def predict_counts(run: Path, images: Path, precision: str) -> np.ndarray:
    rows = run_jaxcount("predict", run, images, "--precision", precision).result["images"]
    return np.array([row["count"] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory in the contest's layout, with base.pth")
    parser.add_argument("images", type=Path, help="a directory of images to count")
    arguments = parser.parse_args()
    contest = "--init", arguments.data / "base.pth", "--config", EXPERIMENTS_DIRECTORY / "recipes/contest-cpu.toml"
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        data = link_train_split(arguments.data, Path(directory))
        for name, options in {"Contest": contest, "Default": ()}.items():
            run = Path(directory, name)
            run_jaxcount("train", "--data", data, "--out", run, "--steps", STEPS, *options)
            float32, fast = (predict_counts(run, arguments.images, precision) for precision in ("float32", "fast"))
            change = fast / float32 - 1
            rows.append([name, len(float32), f"{change.mean():+.2%}", f"{np.abs(change).max():.2%}"])
    publish_table("precision", ["Model", "Images", "Mean change", "Largest change"], rows)


if __name__ == "__main__":
    main()
