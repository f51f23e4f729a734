"""Datasets with a fixed directory layout: the IOAI 2025 chicken task, `datasets` directories, and Mall.

Each `read_*_layout` function returns None for a directory of another layout. Arrow tables are memory-mapped, and a
row is decoded on access.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxcount.data.images import ImageSource, find_images, list_directory
from jaxcount.data.sample import Dataset, Sample, convert_points, parse_directory_split
from jaxcount.errors import JaxcountError, reject_lfs_pointer, wrap_read_errors
from jaxcount.text import normalize_name

ARROW_FORMAT = "datasets"
HUB_PREFIX = "ioaihsc/Task2_Chicken_Counting_"
HUB_REPOSITORIES = ("Train2", "Test", "LABEL")
CONTEST_TEST_DIRECTORIES = ("test_a", "test_b")
MALL_LABEL_FILE = "mall_gt.mat"
MALL_LAST_TRAINING_FRAME = 800
"""The published split."""


def read_contest_layout(root: Path) -> Dataset | None:
    """Reads clones of the Hugging Face repositories, a GitHub clone, or the contest machine's directory."""
    prefix = Path(HUB_PREFIX).name
    if (root / f"{prefix}{HUB_REPOSITORIES[0]}").is_dir():
        return read_hub_dataset(str(root / prefix))
    local_tests = [root / name for name in CONTEST_TEST_DIRECTORIES]
    if _is_arrow_directory(root / "training_set/train"):
        directories = [root / "training_set/train", root / "Solution/validation_set", root / "Solution/test_set"]
    elif any(map(_is_arrow_directory, local_tests)):
        directories = [root / "train", *local_tests]
    elif any(map(_is_arrow_directory, external_tests := get_external_test_directories(root))):
        directories = [root / "train", *external_tests]
    else:
        return None
    train, validation, test = map(_read_arrow_directory, directories)
    return Dataset(str(root), train, validation, test, format=ARROW_FORMAT)


def get_external_test_directories(root: Path) -> list[Path]:
    """Returns `test_a` and `test_b` under `$DATA_PATH`, if it is set and `root` has the contest's `train` table."""
    if "DATA_PATH" not in os.environ or not _is_arrow_directory(root / "train"):
        return []
    return [Path(os.environ["DATA_PATH"], name) for name in CONTEST_TEST_DIRECTORIES]


def read_hub_dataset(prefix: str = HUB_PREFIX) -> Dataset:
    """Reads the contest's three Hugging Face repositories, or local clones whose paths start with `prefix`."""
    import datasets

    def load_table(repository: str, directory: str, split: str) -> Any:
        for path in sorted(Path(prefix + repository, directory).glob("*")):
            reject_lfs_pointer(path)
        with wrap_read_errors(prefix + repository, "a Hugging Face dataset"):
            return datasets.load_dataset(prefix + repository, data_dir=directory, split=split)

    train_repository, *test_repositories = HUB_REPOSITORIES
    table = load_table(train_repository, "train", "train")
    validation, test = (
        convert_arrow_table(split, *(load_table(repository, "valandtest", split) for repository in test_repositories))
        for split in ("validation", "test")
    )
    train = convert_arrow_table("train", table, table)
    return Dataset(prefix + train_repository, train, validation, test, format=ARROW_FORMAT)


def find_base_weights(source: str) -> Path | None:
    """Returns the contest's `base.pth` for the data at `source`. For "ioai", it is in the working directory."""
    root = Path(source)
    directories = [Path()] if source == "ioai" else [root, root / "training_set", root / ".."]
    return next(filter(Path.is_file, (directory / "base.pth" for directory in directories)), None)


def read_arrow_layout(root: Path) -> Dataset | None:
    """Reads one `save_to_disk` table, or a directory of tables that are named after their splits."""
    dataset, is_table = Dataset(str(root), format=ARROW_FORMAT), _is_arrow_directory(root)
    for directory in [root] if is_table else list_directory(root):
        if split := "train" if is_table else parse_directory_split(directory.name):
            getattr(dataset, split).extend(_read_arrow_directory(directory))
    return dataset if dataset.splits else None


def convert_arrow_table(name: str, table: Any, labels: Any) -> list[Sample]:
    """Returns one sample per row, named `name[index]`.

    Args:
        table: A `datasets.Dataset` with an `image` column, and optionally `camera`.
        labels: A table of the same length with `points`, `dots` or `density`. It may be `table`.
    """
    import datasets

    if "image" not in table.column_names:
        raise JaxcountError(f"{name}: has no image column, only {', '.join(table.column_names)}")
    if len(labels) != len(table):
        raise JaxcountError(f"{name}: has {len(table)} images but {len(labels)} density maps")

    def read_column(source: Any, *keys: str) -> list[Any]:
        columns = (list(source.with_format(None)[key]) for key in keys if key in source.column_names)
        return next(columns, [None] * len(table))

    # With an Image feature, Arrow returns the encoded bytes, so nothing is decoded here.
    images, is_encoded = table.with_format("arrow")[:]["image"], isinstance(table.features["image"], datasets.Image)
    maps = labels.with_format("numpy", columns=["density"]) if "density" in labels.column_names else None
    rows = zip(read_column(labels, "points", "dots"), read_column(table, "camera"), strict=True)
    samples = []
    for index, (points, camera) in enumerate(rows):
        with wrap_read_errors(row_name := f"{name}[{index}]", "a sample"):
            if not images[index].is_valid:
                raise ValueError("its image is None")
            samples.append(
                Sample(
                    ImageSource(row_name, partial(_read_image_cell, images, index))
                    if is_encoded
                    else replace(ImageSource.from_any(images[index].as_py(), row_name), name=row_name),
                    None if points is None else convert_points(row_name, points),
                    None if maps is None or points is not None else partial(_read_density_cell, row_name, maps, index),
                    camera=None if camera is None else normalize_name(str(camera)),
                )
            )
    return samples


def read_mall_layout(root: Path) -> Dataset | None:
    """Reads `frames/seq_000001.jpg` and the following frames, with their points in `mall_gt.mat`."""
    if not (label_path := root / MALL_LABEL_FILE).is_file():
        return None
    from scipy.io import loadmat

    with wrap_read_errors(label_path, "Mall labels"):
        frames = enumerate(loadmat(label_path, simplify_cells=True)["frame"], 1)
        points = {f"seq_{number:06}": convert_points(str(label_path), frame["loc"]) for number, frame in frames}
    dataset = Dataset(str(root), is_sequential=True, format="Mall")
    for path in find_images(root / "frames"):
        if path.stem not in points:
            raise JaxcountError(f"{path}: is not one of the {len(points)} frames that {label_path} labels")
        is_training = int(path.stem.removeprefix("seq_")) <= MALL_LAST_TRAINING_FRAME
        (dataset.train if is_training else dataset.test).append(Sample(ImageSource.from_any(path), points[path.stem]))
    return dataset


def _is_arrow_directory(directory: Path) -> bool:
    return (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()


def _read_arrow_directory(directory: Path) -> list[Sample]:
    """Takes the labels from `DIRECTORY/labels`, from `DIRECTORY_targets`, or from the table itself."""
    if not _is_arrow_directory(directory):
        return []
    import datasets

    candidates = directory / "labels", directory.absolute().with_name(f"{directory.absolute().name}_targets")
    table_paths = [path.resolve() for path in (directory, *candidates) if _is_arrow_directory(path)][:2]
    for table_path in table_paths:
        for path in list_directory(table_path):
            reject_lfs_pointer(path)
    with wrap_read_errors(directory, "a datasets directory"):
        tables = [datasets.load_from_disk(str(path)) for path in table_paths]
        return convert_arrow_table(str(directory), tables[0], tables[-1])


def _read_image_cell(images: Any, index: int) -> Path | bytes:
    cell = images[index].as_py()
    return cell["bytes"] or Path(cell["path"])


def _read_density_cell(name: str, maps: Any, index: int) -> np.ndarray:
    with wrap_read_errors(name, "a density map"):
        density = np.asarray(maps[index]["density"], np.float32)
        height, width = density.shape if density.ndim == 2 else density.squeeze().shape
        return density.reshape(height, width)
