"""The peak memory of a short `jaxcount train` with each preset, validation and calibration included."""

import argparse
import tempfile
from pathlib import Path

from experiments.common import publish_table, run_jaxcount
from jaxcount.config.presets import PRESETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory in the contest's layout")
    arguments = parser.parse_args()
    rows = []
    for preset in PRESETS:
        with tempfile.TemporaryDirectory() as run:
            length_flags = "--steps", 1, "--evaluations", 1
            result = run_jaxcount("train", "--data", arguments.data, "--preset", preset, *length_flags, "--out", run)
        rows.append([preset, f"{result.peak_gib:.1f} GiB"])
    publish_table("memory", ["Preset", "Peak memory"], rows)


if __name__ == "__main__":
    main()
