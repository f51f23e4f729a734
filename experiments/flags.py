"""How often a run flags its own kind of image, degraded copies and foreign scenes, and which scale it selects."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import jaxcount
from experiments.common import publish_table
from jaxcount.data import ImageSource
from jaxcount.data.images import find_images
from jaxcount.inference.counter import Counter, Prediction

MAX_IMAGE_COUNT, VARIANT_IMAGE_COUNT, MOSAIC_COUNT = 100, 20, 10


def load_images(directory: Path, size: tuple[int, int]) -> list[Image.Image]:
    """Returns evenly spaced images of `directory`, stretched to `size` as (height, width)."""
    paths = find_images(directory)
    indices = np.unique(np.linspace(0, len(paths) - 1, MAX_IMAGE_COUNT).astype(int))
    return [Image.fromarray(ImageSource.from_any(paths[index]).read_pixels(size)) for index in indices]


def build_mosaics(images: Sequence[Image.Image], side: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(side)
    for _ in range(MOSAIC_COUNT):
        rows = rng.integers(len(images), size=(side, side)).tolist()
        yield np.concatenate([np.concatenate([np.asarray(images[index]) for index in row], 1) for row in rows])


def measure_row(
    counter: Counter, name: str, images: Iterable[Image.Image | np.ndarray], scale: float = 1
) -> list[object]:
    """`scale` is the correct one for `images`."""
    predictions = list(counter.predict_all(images))
    counted = [prediction for prediction in predictions if isinstance(prediction, Prediction)]
    mean_count = np.mean([prediction.maps.sum() for prediction in counted])
    flagged_count = sum(bool(prediction.flag) for prediction in counted)
    wrong_scale_count = sum(not np.isclose(each.scale, scale) and not each.flag for each in counted)
    return [
        name,
        len(predictions),
        f"{mean_count:.1f}",
        flagged_count,
        len(predictions) - len(counted),
        wrong_scale_count,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="trained on images of one size")
    parser.add_argument("own", type=Path, help="unseen images of the run's own kind")
    parser.add_argument("foreign", type=Path, nargs="*", help="directories of other scenes")
    arguments = parser.parse_args()
    jaxcount.configure()
    counter = jaxcount.load(arguments.run)
    if not (size := counter.manifest.view.photo_size):
        parser.error("the run's training images have several sizes")

    in_domain = load_images(arguments.own, size)
    subset = in_domain[:: max(1, len(in_domain) // VARIANT_IMAGE_COUNT)]
    variants: dict[str, Callable[[Image.Image], Image.Image]] = {
        "A subset of those": lambda image: image,
        "At 40% brightness": lambda image: image.point(lambda level: round(0.4 * level)),
        "At 8% brightness": lambda image: image.point(lambda level: round(0.08 * level)),
        "Blurred by radius 2": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
        "Blurred by radius 10": lambda image: image.filter(ImageFilter.GaussianBlur(10)),
    }
    rows = [measure_row(counter, "The run's own kind", in_domain)]
    rows += [measure_row(counter, name, map(transform, subset)) for name, transform in variants.items()]
    for factor in (0.5, 2):
        resized = (image.resize((round(image.width * factor), round(image.height * factor))) for image in subset)
        rows.append(measure_row(counter, f"Resized by {factor}", resized, 1 / factor))
    rows += [measure_row(counter, f"{side}x{side} mosaics", build_mosaics(in_domain, side)) for side in (2, 4)]
    rows += [measure_row(counter, f"Foreign: {path.name}", load_images(path, size)) for path in arguments.foreign]
    publish_table(
        f"flags-{arguments.run.name}",
        ["Images", "Number", "Mean count", "Flagged", "Refused", "Wrong scale, unflagged"],
        rows,
    )


if __name__ == "__main__":
    main()
