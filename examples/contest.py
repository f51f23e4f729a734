"""The contest end to end: convert base.pth, train a decoder on it, write the submission and score it.

python examples/contest.py DATA
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jaxcount

# Small crops of downscaled images, so that a CPU takes enough steps in a few minutes.
SETTINGS: dict[str, Any] = {"decoder": "pyramid", "resolution": 0.4, "crop": 128, "batch_size": 4}
SETTINGS |= {"backbone_rate_share": 1, "zoom": 1.3, "brightness": 0.2, "contrast": 0.2, "colour": 0}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory in the contest's layout, with base.pth")
    parser.add_argument("--out", type=Path, default=Path("runs/contest"))
    parser.add_argument("--steps", type=int, help="default: as many as fit in five minutes")
    arguments = parser.parse_args(argv)
    data, output_directory = arguments.data, arguments.out

    base = jaxcount.convert_weights(data / "base.pth", output_directory / "base")
    length = {"steps": arguments.steps} if arguments.steps else {"minutes": 5}
    counter = jaxcount.fit(data, output_directory / "run", init=base.out, **SETTINGS | length)
    submission = jaxcount.submit(counter, data, output_directory / "submission.npz").submission
    scores = jaxcount.score(submission, data)  # Needs the labels of the test sets.
    print(f"score on A: {scores.pred_a['score']:.3f}, on B: {scores.pred_b['score']:.3f}")


if __name__ == "__main__":
    jaxcount.configure()
    main()
