"""Writers of the output file formats: NPZ, CSV, LabelMe and HTML."""

import csv
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcount import files
from jaxcount.data import ImageSource
from jaxcount.data.annotations.labelme import ACCEPTED_FLAG, PREDICTION_KEY, compute_shapes_digest
from jaxcount.data.sample import get_density_shape
from jaxcount.errors import JaxcountError
from jaxcount.outputs.peaks import find_peaks
from jaxcount.outputs.results import FRAME_FIELDS, ImageResult

NPZ_MEMBERS = ["names.npy", "sizes.npy", "classes.npy", "density.npy"]
NPZ_OPTIONAL_MEMBERS = ["scales.npy", "flags.npy"]
"""Files from earlier versions lack these."""
MAX_PADDING_RATIO, SMALL_ARRAY_CELLS = 10, 2**26
"""Padding may enlarge the density array by this ratio, or by any ratio up to this number of cells."""
CSV_ENCODING = "utf-8-sig"
"""Excel needs the byte-order mark to read names that are not ASCII."""
LEADING_COLUMNS = ("name", "count", "low", "high")


@contextmanager
def open_density_writer(
    path: Path, images: Sequence[ImageSource], classes: Sequence[str]
) -> Iterator[Callable[[ImageResult], None]]:
    """Streams density maps to an NPZ file. Yields a function to call with the result of each image in order.

    Smaller maps are padded with zeros, which conserves their sums. The map and scale of a failed image are NaN.
    """
    sizes = [image.size_if_readable or (0, 0) for image in images]
    shapes = np.array([get_density_shape(size) for size in sizes])
    shape = len(classes), *shapes.max(0).tolist()
    if len(images) * math.prod(shape[1:]) > max(SMALL_ARRAY_CELLS, MAX_PADDING_RATIO * shapes.prod(1).sum()):
        largest = images[shapes.prod(1).argmax()]
        raise JaxcountError(
            f"{path}: would be nearly all padding, as {largest.name} is far larger than the other images; "
            "count it separately"
        )

    scales, flags = [], []
    with files.write_atomically(path) as staging, zipfile.ZipFile(staging, "w") as archive:
        _add_arrays(archive, names=[image.name for image in images], sizes=sizes, classes=classes)
        with archive.open("density.npy", "w", force_zip64=True) as density:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(images), *shape)}
            np.lib.format.write_array_header_1_0(density, header)

            def add_result(result: ImageResult) -> None:
                padded = np.full(shape, np.nan if result.maps is None else 0, "<f4")
                if result.maps is not None:
                    padded[:, : result.maps.shape[1], : result.maps.shape[2]] = result.maps
                density.write(padded.tobytes())
                scales.append(result.scale or np.nan)
                flags.append(result.flag or "")

            yield add_result
        _add_arrays(archive, scales=scales, flags=flags)


def is_density_npz(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() in (NPZ_MEMBERS, NPZ_MEMBERS + NPZ_OPTIONAL_MEMBERS)
    except zipfile.BadZipFile:
        return False


def _add_arrays(archive: zipfile.ZipFile, **arrays: ArrayLike) -> None:
    for name, values in arrays.items():
        with archive.open(f"{name}.npy", "w") as member:
            np.save(member, np.array(values), allow_pickle=False)


def write_counts_csv(path: Path, results: Sequence[ImageResult]) -> None:
    """Writes a row for each result, and none for the total, which would double the sum of a column."""
    breakdown_columns = dict.fromkeys(column for result in results for column in result.get_breakdown())
    frame_columns = [key for key in FRAME_FIELDS if any(getattr(result, key) is not None for result in results)]
    write_csv_rows(
        path,
        [result.to_json() | result.get_breakdown() for result in results],
        [*LEADING_COLUMNS, *frame_columns, *breakdown_columns, "unfamiliar", "error", "flag", "scale"],
    )


def write_csv_rows(
    path: Path, rows: Sequence[Mapping[str, object]], columns: Sequence[str] = (), digits: int = 3
) -> None:
    """Writes `rows` with floats rounded to `digits` decimals. `columns` defaults to every key of any row."""
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    with path.open("w", encoding=CSV_ENCODING, errors="backslashreplace", newline="") as file:
        # All text is quoted, because a spreadsheet that splits at semicolons would start a cell within a name.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_format_csv_cell(column, digits) for column in columns)
        writer.writerows([_format_csv_cell(row.get(column), digits) for column in columns] for row in rows)


def is_counts_csv(path: Path) -> bool:
    prefix = ",".join(f'"{column}"' for column in LEADING_COLUMNS).encode(CSV_ENCODING)
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix


def _format_csv_cell(value: object, digits: int) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # Prevents a spreadsheet from evaluating it as a formula.
    return round(value, digits) if isinstance(value, float) else value


def write_labelme_points(path: Path, image: ImageSource, classes: Iterable[str], maps: np.ndarray) -> None:
    """Writes the peaks of `maps` as points that are labels only once they are edited or accepted.

    The file refers to the image by a relative path, because a copy among the inputs would be counted again.
    """
    (height, width), source = image.size, Path(image.name)
    try:
        peaks = [find_peaks(density).clip(0, (width - 0.5, height - 0.5)).round(1) for density in maps]
    except JaxcountError as error:
        raise JaxcountError(f"{image.name}: {error}") from error
    shapes: list[dict[str, object]] = [
        {"label": name, "points": [point], "group_id": None, "shape_type": "point", "flags": {}}
        for name, points in zip(classes, peaks, strict=True)
        for point in points.tolist()
    ]
    document: dict[str, object] = {
        "version": "5.7.0",
        "flags": {ACCEPTED_FLAG: False},
        "shapes": shapes,
        "imagePath": Path(os.path.relpath(source.parent.resolve(), path.parent.resolve()), source.name).as_posix(),
        "imageData": None,
        "imageHeight": height,
        "imageWidth": width,
        PREDICTION_KEY: compute_shapes_digest(shapes),
    }
    files.write_text(path, json.dumps(document))


def write_html_page(path: Path, template: str, **values: Any) -> None:
    """Renders `template` to a self-contained HTML file, with `values` escaped."""
    import jinja2

    loader = jinja2.PackageLoader("jaxcount.outputs")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    # A file name need not be valid Unicode.
    files.write_text(path, templates.get_template(template).render(values).encode(errors="replace").decode())
