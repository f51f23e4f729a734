"""Converts Python objects to datasets. An image without a path is named after its index, as in `<data[3]>`."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcount.data.annotations.coordinates import BOUNDS_MARGIN, has_same_aspect_ratio, is_out_of_bounds
from jaxcount.data.images import ImageSource
from jaxcount.data.layouts import convert_arrow_table
from jaxcount.data.sample import STRIDE, Dataset, Sample, convert_points, parse_directory_split
from jaxcount.errors import JaxcountError, wrap_read_errors

FORMAT = "in memory"
MAX_TABLE_COLUMNS = 6
"""An array with so few columns is a table of boxes, or of points with attributes, rather than a density map."""


def list_sources(value: Any) -> list[Any]:
    """Returns the items of `value` if it is a sequence of data sources, and `[value]` if it is a single source."""
    if _is_source(value) or not isinstance(value, Iterable) or isinstance(value, Mapping):
        return [value]
    items = _list_items(value, "data")
    if items and not _is_source(items[0]):
        return [items]
    for index, item in enumerate(items):
        if not _is_source(item):
            raise JaxcountError(
                f"data[{index}]: expected a path or a dataset, like data[0], but got {type(item).__name__}. "
                "Pass samples as [(image, points), ...]"
            )
    return items


def convert_dataset(source: Any, name: str) -> Dataset:
    """Converts any `DataSource` other than a path. `name` is the prefix of image names and error messages."""
    if isinstance(source, Dataset):
        return _assign_unique_names(source, name)
    dataset = Dataset(f"<{name}>", format=FORMAT)
    if _is_arrow_dataset(source, "DatasetDict"):
        for key, table in source.items():
            if (split := parse_directory_split(str(key))) is None:
                raise JaxcountError(f"{name}: the split {key!r} is not train, validation or test")
            getattr(dataset, split).extend(_convert_table(table, f"{name}[{key!r}]"))
    elif _is_arrow_dataset(source, "Dataset"):
        dataset.train.extend(_convert_table(source, name))
    else:
        items = _list_items(source, name)
        dataset.train.extend(_convert_pair(item, f"{name}[{index}]") for index, item in enumerate(items))
    samples = [sample for samples in dataset.splits.values() for sample in samples]
    if not samples:
        raise JaxcountError(f"{name}: has no samples")
    points = np.concatenate([np.empty((0, 2)), *(sample.points for sample in samples if sample.points is not None)])
    if (points <= 1).all() and (points % 1).any():
        raise JaxcountError(f"{name}: every x and y is at most 1; they must be pixels, not fractions")
    return _assign_unique_names(dataset, name)


def _is_arrow_dataset(value: object, class_name: str) -> bool:
    """Does not import `datasets`, which is slow: an instance can only exist if it is imported already."""
    return isinstance(value, getattr(sys.modules.get("datasets"), class_name, ()))


def _is_source(value: object) -> bool:
    if isinstance(value, list | tuple):  # The first item of a pair is an image, which is neither of these types.
        return bool(value) and isinstance(value[0], list | tuple | Sample) and not _is_nested(value[0])
    is_arrow = _is_arrow_dataset(value, "Dataset") or _is_arrow_dataset(value, "DatasetDict")
    return is_arrow or isinstance(value, str | os.PathLike | Dataset)


def _is_nested(item: Sequence[Any] | Sample) -> bool:
    """Returns whether `item` is not a sample: it is a sequence of samples, or of numbers."""
    return not isinstance(item, Sample) and (not item or isinstance(item[0], list | tuple | Sample | int | float))


def _list_items(value: Any, name: str) -> list[Any]:
    is_sequence = isinstance(value, Iterable) or (hasattr(value, "__getitem__") and hasattr(value, "__len__"))
    if not is_sequence or isinstance(value, Mapping | bytes) or hasattr(value, "shape"):
        raise JaxcountError(
            f"{name}: expected a path, a dataset or a sequence of (image, points or density) pairs, "
            f"but got {type(value).__name__}"
        )
    return list(value) if isinstance(value, Iterable) else [value[index] for index in range(len(value))]


def _convert_pair(item: Any, name: str) -> Sample:
    if isinstance(item, Sample):
        return item
    if not isinstance(item, tuple | list) or len(item) != 2:
        actual = f"{len(item)} items" if isinstance(item, tuple | list) else type(item).__name__
        raise JaxcountError(f"{name}: expected an (image, points or density) pair, but got {actual}")
    try:
        with wrap_read_errors(f"<{name}>", "an image"):
            image = ImageSource.from_any(item[0], f"<{name}>")
        with wrap_read_errors(f"<{name}>", "points or a density map"):
            if item[1] is None:
                raise ValueError("the labels are None; pass [] for an image without objects")
            labels = np.array(item[1], np.float32)
        if labels.size <= 2 or (labels.ndim == 2 and labels.shape[1] == 2):
            return _check_bounds(Sample(image, convert_points(image.name, labels)))
        return Sample(image, density=_convert_density(image, labels))
    except JaxcountError as error:
        raise JaxcountError(f"{name}: {str(error).removeprefix(f'<{name}>: ')}") from error


def _convert_density(image: ImageSource, array: np.ndarray) -> np.ndarray:
    density, (height, width) = array.squeeze() if array.ndim > 2 else array, image.size
    if (
        density.ndim != 2
        or not has_same_aspect_ratio((density.shape[0], density.shape[1]), image.size)
        or density.shape[1] < min(MAX_TABLE_COLUMNS + 1, width // STRIDE)
    ):
        raise JaxcountError(
            f"{image.name}: the labels have the shape {array.shape}; expected (n, 2) points, or a density map with "
            f"the aspect ratio of the image, whose height and width are {(height, width)}"
        )
    return density


def _convert_table(table: Any, name: str) -> list[Sample]:
    with wrap_read_errors(name, "a datasets.Dataset"):
        samples = convert_arrow_table(name, table, table)
    return [
        _check_bounds(sample.with_image(replace(sample.image, name=f"<{sample.image.name}>"))) for sample in samples
    ]


def _check_bounds(sample: Sample) -> Sample:
    if sample.points is not None:
        height, width = sample.image.size
        if (is_outside := is_out_of_bounds(sample.points, (height, width), BOUNDS_MARGIN)).any():
            x, y = sample.points[is_outside][0]
            raise JaxcountError(
                f"{sample.image.name}: the point at x={x:g}, y={y:g} is far outside the {width}x{height} image; "
                "points are x, y in pixels"
            )
    return sample


def _assign_unique_names(dataset: Dataset, name: str) -> Dataset:
    """Renames in-memory images that share a name, since splitting and reports identify an image by its name."""
    for split, samples in dataset.splits.items():
        for index, sample in enumerate(samples):
            if not isinstance(sample, Sample) or not isinstance(sample.image, ImageSource):
                raise JaxcountError(
                    f"{name}.{split}[{index}]: expected a Sample whose image has the type {ImageSource.__name__}"
                )
    name_counts = Counter(sample.image.name for samples in dataset.splits.values() for sample in samples)

    def rename_image(sample: Sample, split: str, index: int) -> Sample:
        if name_counts[sample.image.name] == 1 or isinstance(sample.image.source, os.PathLike):
            return sample
        # Only a name without angle brackets is parsed for a frame number.
        template = "{}/{}/{}" if dataset.is_sequential else "<{}.{}[{}]>"
        return sample.with_image(replace(sample.image, name=template.format(name, split, index)))

    renamed: dict[str, Any] = {
        split: [rename_image(sample, split, index) for index, sample in enumerate(samples)]
        for split, samples in dataset.splits.items()
    }
    return replace(dataset, **renamed) if max(name_counts.values(), default=1) > 1 else dataset
