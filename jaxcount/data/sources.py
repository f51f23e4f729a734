"""Resolves a `--data` argument to a dataset."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxcount.data import layouts, synthetic
from jaxcount.data.annotations import assembly
from jaxcount.data.annotations.matching import is_label_directory
from jaxcount.data.annotations.registry import LABEL_SUFFIXES, UnrecognizedFileError
from jaxcount.data.images import ImageSource, find_images, is_image_file, list_directory, walk_files
from jaxcount.data.sample import Dataset, parse_directory_split, parse_path_split
from jaxcount.errors import JaxcountError

NAMED_DATASETS: dict[str, Callable[[], Dataset]] = {
    "synthetic": synthetic.generate_flock,
    "ioai": layouts.read_hub_dataset,
}
LAYOUT_READERS = (layouts.read_contest_layout, layouts.read_arrow_layout, layouts.read_mall_layout)


def read_path(source: str | os.PathLike[str], require_labels: bool = True) -> Dataset:
    """Reads a directory, a label file or a key of `NAMED_DATASETS`."""
    if isinstance(source, str) and source in NAMED_DATASETS:
        return NAMED_DATASETS[source]()
    path = Path(source)
    if not path.exists():
        raise JaxcountError(f"{path}: no such file or directory")
    if path.is_file() and (path.suffix.lower() in (".yaml", ".yml") or path.name == layouts.MALL_LABEL_FILE):
        path = path.parent
    if path.is_dir() and (dataset := _read_layout(path)):
        return dataset

    root = path if path.is_dir() else path.parent
    all_paths = list(walk_files(root))
    label_paths = [each for each in all_paths if each.suffix.lower() in LABEL_SUFFIXES] if path.is_dir() else [path]
    image_paths = list(filter(is_image_file, all_paths))
    if not image_paths and (image_root := _get_image_root(root.absolute())):
        root, label_paths, image_paths = image_root, [each.absolute() for each in label_paths], find_images(image_root)
    return assembly.assemble_dataset(path, root, image_paths, label_paths, require_labels)


def read_training_images(source: str) -> list[ImageSource]:
    """Returns the images of `source`, labeled or not, other than those of a validation or test split."""
    path = Path(source)
    assembly.log.disabled = True  # It would warn that the unlabeled images are excluded.
    try:
        dataset = read_path(source)
        unlabeled = [image for image in dataset.unlabeled if dataset.unlabeled_splits[image] == "train"]
        images = [sample.image for sample in dataset.train] + unlabeled
    except (assembly.NoLabelsError, UnrecognizedFileError):
        images = list(map(ImageSource.from_any, find_images(path) if path.is_dir() else filter(is_image_file, [path])))
    finally:
        assembly.log.disabled = False
    if not (images := [image for image in images if parse_path_split(Path(image.name), path) in (None, "train")]):
        raise JaxcountError(f"{source}: contains no images outside the validation and test splits")
    return images


def _read_layout(root: Path) -> Dataset | None:
    if dataset := next(filter(None, (read_layout(root) for read_layout in LAYOUT_READERS)), None):
        if dataset.format == layouts.ARROW_FORMAT:
            _add_image_directories(dataset, list_directory(root))
            _add_image_directories(dataset, layouts.get_external_test_directories(root))
        return dataset
    # An unpacked archive often has one extra level of directories.
    directories = [path for path in list_directory(root) if path.is_dir() and not path.is_symlink()]
    return _read_layout(directories[0]) if len(directories) == 1 else None


def _add_image_directories(dataset: Dataset, directories: Iterable[Path]) -> None:
    """Adds each directory of image files that is named after a split that `dataset` does not have yet."""
    existing_splits = {*dataset.splits, *dataset.unlabeled_splits.values()}
    for directory in filter(Path.is_dir, directories):
        split = parse_directory_split(directory.name)
        if split and split not in existing_splits and find_images(directory):
            subset = read_path(directory, require_labels=False)
            getattr(dataset, split).extend(sample for samples in subset.splits.values() for sample in samples)
            dataset.unlabeled.extend(subset.unlabeled)
            dataset.unlabeled_splits.update(dict.fromkeys(subset.unlabeled, split))


def _get_image_root(directory: Path) -> Path | None:
    """Returns the parent of a directory such as `annotations/` or `labels/train/`, whose images are in a sibling."""
    directory = directory.parent if parse_directory_split(directory.name) else directory
    return directory.parent if is_label_directory(directory) else None
