"""Generalization from ShanghaiTech Part B to an unseen camera (Mall) and to denser crowds."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxcount
from experiments.common import publish_table
from experiments.sweeps import PLOTS_DIRECTORY, init_study, publish_comparison, run_study_sweep
from jaxcount import data
from jaxcount.data import Dataset, ImageSource, Sample
from jaxcount.evaluation.counts import count_samples
from jaxcount.evaluation.domain_shift import DEFAULT_SCALES, search_scales
from jaxcount.outputs import plots

SELECTION_SETS = "Mall, training frames", "Part B, 4x as dense"
HOLDOUT_SIZE = 60


def build_mosaic(name: str, samples: Sequence[Sample]) -> Sample:
    """Tiles four samples at half size into one of the full size."""
    height, width = (side // 2 for side in samples[0].image.size)
    pixels = np.array([sample.image.read_pixels((height, width)) for sample in samples]).reshape(2, 2, height, width, 3)
    offsets = [(x, y) for y in (0, height) for x in (0, width)]
    points = [np.asarray(sample.points) / 2 + offset for sample, offset in zip(samples, offsets, strict=True)]
    return Sample(ImageSource(name, pixels.swapaxes(1, 2).reshape(2 * height, 2 * width, 3)), np.concatenate(points))


def main() -> None:
    arguments = init_study("cameras", __doc__, "part_b", "mall")
    part_b, mall = data.read_dataset(arguments.part_b), data.read_dataset(arguments.mall)
    shuffled = [part_b.train[index] for index in np.random.default_rng(0).permutation(len(part_b.train))]
    holdout, training = shuffled[:HOLDOUT_SIZE], shuffled[HOLDOUT_SIZE:]
    dense = [build_mosaic(f"mosaic {start}", holdout[start : start + 4]) for start in range(0, HOLDOUT_SIZE, 4)]
    extra_sets = dict(zip(SELECTION_SETS, (mall.train[::5], dense), strict=True)) | {"Mall, test frames": mall.test}
    summary = run_study_sweep("cameras", Dataset(part_b.name, training, holdout), arguments.work, extra_sets=extra_sets)
    publish_comparison("cameras", summary, "Part B, held out")

    plain, *_ = variants = [variant for variant in summary["variants"] if not variant["error"]]
    best = min(
        variants, key=lambda v: sum(v["sets"][name]["mae"] / plain["sets"][name]["mae"] for name in SELECTION_SETS)
    )
    print(f"The lowest error, relative to the plain model's, on {' and '.join(SELECTION_SETS)}: {best['name']}")

    rows, curves, frames = [], {}, mall.train[::12]
    for variant in {v["name"]: v for v in (plain, best)}.values():
        counter = jaxcount.load(Path(variant["runs"][0]))
        search = search_scales(counter, frames, DEFAULT_SCALES, count_samples(counter, frames), match=True)
        curves[variant["name"]] = [(entry["scale"], entry["mae"]) for entry in search["errors"]]
        fraction = "" if search["scale_share"] is None else f"{search['scale_share']:.0%}"
        rows.append(
            [variant["name"], f"{search['source_mae']:.2f}", f"{search['gap']:+.2f}", search["best_scale"], fraction]
        )
    publish_table(
        "scales", ["Variant", "MAE on Part B", "Gap on Mall", "Best --scale", "Fraction of the gap due to scale"], rows
    )
    plots.write_plot(
        PLOTS_DIRECTORY / "scales.png", [plots.LinePanel("Mall, training frames", "--scale", "MAE", curves, True)]
    )


if __name__ == "__main__":
    main()
