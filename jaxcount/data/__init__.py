"""Reads files and in-memory data into samples, in NumPy."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from jaxcount.data.images import ImageLike, ImageSource
from jaxcount.data.sample import Dataset, Sample

if TYPE_CHECKING:
    import datasets

__all__ = ["DataSource", "Dataset", "ImageLike", "ImageSource", "Sample", "read_dataset", "read_datasets"]

type SampleLike = tuple[ImageLike, ArrayLike] | Sample
"""An image with its (n, 2) points as x, y in pixels, or with a 2-D density map that sums to its count."""
type DataSource = "str | os.PathLike[str] | Iterable[SampleLike] | Dataset | datasets.Dataset | datasets.DatasetDict"


def read_dataset(source: DataSource, require_labels: bool = True) -> Dataset:
    """Reads one dataset.

    Args:
        source: A directory, a label file, "ioai", "synthetic", a sequence of (image, points or density) pairs, a
            `Dataset`, or a `datasets.Dataset` or `DatasetDict` with the columns `image` and `points` or `density`.
        require_labels: If False, a directory without labels is accepted, and its images are listed as unlabeled.

    Raises:
        JaxcountError: If `source` is invalid. The message names the file or the index.
    """
    return _read_source(source, "data", require_labels)


def read_datasets(sources: DataSource | Sequence[DataSource]) -> list[Dataset]:
    """Reads one source or a sequence of sources; see `read_dataset`. An empty sequence gives an empty list.

    A repeated source is read once, since its images would otherwise be on both sides of a validation split.
    """
    from jaxcount.data import in_memory

    unique_sources = {
        Path(source).resolve() if isinstance(source, str | os.PathLike) else id(source): source
        for source in in_memory.list_sources(sources)
    }
    return [
        _read_source(source, "data" if len(unique_sources) == 1 else f"data[{index}]")
        for index, source in enumerate(unique_sources.values())
    ]


def _read_source(source: DataSource, name: str, require_labels: bool = True) -> Dataset:
    from jaxcount.data import in_memory, sources

    if isinstance(source, str | os.PathLike):
        dataset = sources.read_path(source, require_labels)
    else:
        dataset = in_memory.convert_dataset(source, name)
    splits: dict[str, Any] = {
        split: [sample.remove_masked_points() for sample in samples] for split, samples in dataset.splits.items()
    }
    return replace(dataset, **splits)
