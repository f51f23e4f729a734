"""Runs the benchmarks on synthetic data."""

import argparse
import os
import subprocess
import sys

import jaxcount
from experiments.common import EXPERIMENTS_DIRECTORY
from experiments.speed import SIZES

PARTS = ("headline", "models", "seeds", "frozen", "recipes", "commands", "video")
GPU_PARTS = ("headline", "seeds", "recipes")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; default: all")
    parser.add_argument("--gpu", action="store_true", help="run the GPU's parity tests, then its parts with --brief")
    parser.add_argument("--brief", action="store_true", help="compile PyTorch only for the headline's 1280x720 rows")
    parser.add_argument("--size", choices=SIZES, default="256x256", help="of the images in the models part")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch also needs GPU memory.
    if arguments.gpu:
        tests = [sys.executable, "-m", "pytest", str(EXPERIMENTS_DIRECTORY.parent / "tests/test_gpu.py")]
        subprocess.run(tests, env=os.environ | {"JAX_PLATFORMS": "cuda,cpu"}, check=True)
    jaxcount.configure()
    from experiments.speed import commands, ensembles, models

    brief = arguments.brief or arguments.gpu
    benchmarks = {
        "headline": lambda: models.benchmark_headline(brief, ["1280x720"] if arguments.gpu else list(SIZES)),
        "models": lambda: models.benchmark_models(brief, arguments.size),
        "seeds": ensembles.benchmark_seeds,
        "frozen": ensembles.benchmark_frozen,
        "recipes": ensembles.benchmark_recipes,
        "commands": commands.benchmark_commands,
        "video": commands.benchmark_video,
    }
    for part in arguments.parts or (GPU_PARTS if arguments.gpu else PARTS):
        benchmarks[part]()


if __name__ == "__main__":
    main()
