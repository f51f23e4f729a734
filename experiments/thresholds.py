"""Soft thresholds compared with plain summing and rounding, on large synthetic scenes that are mostly empty."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jaxcount
from experiments.common import publish_table
from jaxcount.data import Sample, synthetic

SCENES = {"train": (30, (512, 512)), "val": (20, (1024, 1536)), "test": (30, (1024, 1536))}
MAX_BIRDS = 12
SETTINGS: dict[str, Any] = {
    "backbone": "tiny",
    "seeds": 3,
    "steps": 600,
    "crop": 128,
    "resolution": 1,
    "zoom": 1,
    "colour": 0,
}
METHODS = ("Plain sum", "Sum x factor", "Each block rounded", "Soft threshold", "Threshold x factor (the default)")


def generate_scenes(split: str) -> list[Sample]:
    (count, shape), rng = SCENES[split], np.random.default_rng(list(SCENES).index(split))
    return [
        synthetic.generate_scene(split, shape, rng, bird_count=int(rng.integers(MAX_BIRDS + 1))) for _ in range(count)
    ]


def write_samples(directory: Path, samples: Sequence[Sample]) -> None:
    directory.mkdir(parents=True)
    for index, sample in enumerate(samples):
        Image.fromarray(sample.image.read_pixels()).save(directory / f"{index}.bmp")
        np.save(directory / f"{index}.npy", np.asarray(sample.points))


def compute_rmses(
    validation: np.ndarray, validation_true: np.ndarray, test: np.ndarray, true: np.ndarray
) -> list[float]:
    """Returns each method's test RMSE for one member, from (images, classes, rows, columns) block counts."""
    from jaxcount.evaluation.calibration import calibrate_classes
    from jaxcount.inference import blocks

    def calibrate_test(factor: bool, threshold: bool) -> np.ndarray:
        calibration, _ = calibrate_classes(
            list(validation), validation_true[:, None], validation_true, factor, threshold
        )
        return test * blocks.compute_block_mask(test, [calibration.threshold]) * calibration.factor

    maps = test, calibrate_test(True, False), test.round(), calibrate_test(False, True), calibrate_test(True, True)
    return [float(np.sqrt(np.square(counts.sum((1, 2, 3)) - true).mean())) for counts in maps]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    jaxcount.configure()
    samples, rows = {split: generate_scenes(split) for split in SCENES}, []
    true = {split: np.array([sample.count for sample in samples[split]]) for split in SCENES}
    with tempfile.TemporaryDirectory() as directory:
        for split in ("train", "val"):
            write_samples(Path(directory, "data", split), samples[split])
        for decoder in ("patch", "pyramid"):
            counter = jaxcount.fit(
                Path(directory, "data"), Path(directory, decoder), decoder=decoder, evaluations=1, **SETTINGS
            )
            validation, test = (
                np.stack([raw.block_counts for raw in counter.predict_raw(s.image for s in samples[split])], axis=1)
                for split in ("val", "test")
            )
            members = np.array(
                [compute_rmses(v, true["val"], t, true["test"]) for v, t in zip(validation, test, strict=True)]
            )
            rows.append([decoder, *(f"{column.mean():.2f} ± {column.std(ddof=1):.2f}" for column in members.T)])
    publish_table("thresholds", ["Decoder", *METHODS], rows)


if __name__ == "__main__":
    main()
