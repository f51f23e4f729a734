"""Delimited text with columns found by name, and the reader for tables with one row per point."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

from jaxcount.data.annotations.base import ImageLabels, LabelFile, normalize_key
from jaxcount.data.sample import get_canonical_split
from jaxcount.errors import JaxcountError
from jaxcount.text import fold_name, normalize_name

SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 50
IMAGE_TITLES = ("image", "imagename", "imagefile", "imagepath", "filename", "filepath", "file", "photo", "path", "img")
CLASS_TITLES = ("class", "classname", "label", "category", "species")
REQUIRED_COLUMNS = {
    "image": (*IMAGE_TITLES, "imageid", "name"),
    "x": ("x", "xpx", "xpixels", "xcoord", "cx", "centerx", "centrex", "xcenter", "xcentre"),
    "y": ("y", "ypx", "ypixels", "ycoord", "cy", "centery", "centrey", "ycenter", "ycentre"),
}
OPTIONAL_COLUMNS = {
    "class": (*CLASS_TITLES, "classid"),
    "camera": ("camera", "cameraname", "cameraid", "cam"),
    "split": ("split", "subset"),
    "set": ("set", "partition"),
    "count": ("count",),
    "width": ("width", "w"),
    "height": ("height", "h"),
    "center": REQUIRED_COLUMNS["x"][4:],
}
MISSING_VALUES = ("", "na", "n/a", "nan", "null", "none")
"""As spreadsheets, R and pandas write them."""

type Columns = Mapping[str, Sequence[str]]
"""The accepted titles of each column, in order of preference and in the form of `normalize_key`."""
type Rows = Iterator[tuple[int, dict[str, str]]]


def read_rows(file: LabelFile, required: Columns, optional: Columns) -> Rows | None:
    """Returns the line number and the cells of each row, or None if no header has the `required` columns."""
    lines = io.StringIO(file.text, newline="")
    for line_number, line in enumerate(islice(lines, MAX_HEADER_LINE), 1):
        for separator in SEPARATORS:
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            titles = list(map(normalize_key, header))
            matches = {
                column: title
                for column, names in {**required, **optional}.items()
                if (title := next((name for name in names if name in titles), None))
            }
            if matches.keys() >= required.keys():
                if repeated := [title for title in matches.values() if titles.count(title) > 1]:
                    raise JaxcountError(f"{file.path}, line {line_number}: has two columns named {repeated[0]}")
                indices = {column: titles.index(title) for column, title in matches.items()}
                return _iterate_rows(file, lines, line_number, separator, header, indices)
    return None


def read_point_table(file: LabelFile) -> list[ImageLabels] | None:
    """Reads a table with the columns image, x and y. A row with blank x and y declares an empty image."""
    if _is_dotdotgoose_summary(file.text):
        return []
    if (rows := read_rows(file, REQUIRED_COLUMNS, OPTIONAL_COLUMNS)) is None:
        return None
    entries: dict[str, ImageLabels] = {}
    parser = _NumberParser()
    declared_counts: dict[tuple[str, str], int] = {}
    for line_number, row in rows:
        if (name := row["image"]) not in entries:
            entries[name] = ImageLabels(file.path, [name], line_number=line_number)
        try:
            _add_row(entries[name], row, partial(parser.parse_number, line_number=line_number))
        except ValueError as error:
            raise JaxcountError(f"{file.path}, line {line_number}: {error}") from None
        if row.get("count", "1") not in ("", "1", "1.0"):
            declared_counts.setdefault((name, row["count"]), line_number)
    if ambiguity := parser.find_ambiguity():
        raise JaxcountError(f"{file.path}, {ambiguity}")
    for (name, count), line_number in declared_counts.items():
        if count.isdecimal() and int(count) != len(entries[name].points):
            raise JaxcountError(
                f"{file.path}, line {line_number}: has the count {count}, but each row must be one object"
            )
    if not entries:
        raise JaxcountError(f"{file.path}: has no rows below its header")
    values = [value for labels in entries.values() for point in labels.points for value in point]
    if values and max(values) <= 1 and any(value % 1 for value in values):
        raise JaxcountError(f"{file.path}: every x and y is at most 1; they must be pixels, not fractions")
    return list(entries.values())


class _NumberParser:
    """Parses the numbers of one table, whose decimal separator may be a period or a comma."""

    def __init__(self) -> None:
        self._decimal_separators: set[str] = set()
        self._ambiguous: dict[str, str] = {}

    def parse_number(self, text: str, line_number: int) -> float:
        """Raises ValueError if `text` is not a finite number."""
        separator = "," if text.rfind(",") > text.rfind(".") else "."
        if re.fullmatch(r"[1-9]\d?[.,]\d{3}", text):
            self._ambiguous.setdefault(separator, f"line {line_number}: the separator in {text!r}")
        elif separator in text:
            self._decimal_separators.add(separator)
        grouped = re.fullmatch(r"(\d{1,3})(\s|[.,](?=\d{3}[.,]))(\d{3}(?!\2)([.,]\d+)?)", text)
        try:
            value = float((grouped[1] + grouped[3] if grouped else text).replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise ValueError(f"{text!r} is not a position in pixels")
        return value

    def find_ambiguity(self) -> str | None:
        """Returns an error message for a number such as 1,250, unless other numbers have decimal commas."""
        decimal = "," if self._decimal_separators == {","} else "."
        subject = next((subject for separator, subject in self._ambiguous.items() if separator != decimal), None)
        return subject and f"{subject} could mean decimals or thousands; save the numbers without thousands separators"


def _iterate_rows(
    file: LabelFile, lines: Iterator[str], header_line: int, separator: str, header: list[str], indices: dict[str, int]
) -> Rows:
    titles = [title.strip() for title in header]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_number = header_line + 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells[len(titles) :]):
            raise JaxcountError(
                f"{file.path}, line {line_number}: has {len(cells)} cells, but the header has {len(titles)}"
            )
        if any(cell.count(separator) >= len(titles) - 1 and "\n" in cell for cell in cells):
            raise JaxcountError(f"{file.path}, line {line_number}: has a quotation mark that is not closed")
        if any(cells) and cells != titles:
            yield line_number, {column: cells[index] if index < len(cells) else "" for column, index in indices.items()}
        line_number = header_line + reader.line_num + 1


def _is_dotdotgoose_summary(text: str) -> bool:
    """Its export of counts has an integer column per class, and the geographic position of the image as x and y."""
    match = re.match(r"survey id,image,(.+),x,y\b.*\n[^,]*,[^,]*,\d+,", text)
    optional_titles = sum(OPTIONAL_COLUMNS.values(), ())
    return match is not None and not any(normalize_key(title) in optional_titles for title in match[1].split(","))


def _add_row(labels: ImageLabels, row: dict[str, str], parse_number: Callable[[str], float]) -> None:
    if not row["image"]:
        raise ValueError("has no image name")
    if row["x"].lower() not in MISSING_VALUES or row["y"].lower() not in MISSING_VALUES:
        labels.add_point(parse_number(row["x"]), parse_number(row["y"]), row.get("class"))
        # The width and height of an image exceed the coordinates, whereas those of a box mostly do not.
        sides = [row.get(side, "") for side in ("width", "height")]
        if (
            "center" not in row
            and all(sides)
            and any(parse_number(side) < 0.9 * value for side, value in zip(sides, labels.points[-1], strict=True))
        ):
            raise ValueError("x and y could be a box's corner or its center; give the center, as cx and cy")
    if camera := row.get("camera"):
        labels.camera = _merge_value("camera", labels.camera, normalize_name(camera))
    if text := row.get("split") or get_canonical_split(row.get("set", "")):
        if not (split := get_canonical_split(text)):
            raise ValueError(f"the split {text!r} is not train, validation or test")
        labels.split = _merge_value("split", labels.split, split)


def _merge_value(column: str, previous: str | None, value: str) -> str:
    if previous and fold_name(previous) != fold_name(value):
        raise ValueError(f"has the {column} {value!r}, but earlier rows of the same image have {previous!r}")
    return previous or value
