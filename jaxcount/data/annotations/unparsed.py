"""Distinguishes unrelated files from label files that could not be parsed."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from json import JSONDecodeError
from pathlib import Path

from jaxcount.data.annotations.base import infer_image_names, normalize_key
from jaxcount.data.annotations.registry import UnrecognizedFileError
from jaxcount.data.annotations.tables import MAX_HEADER_LINE
from jaxcount.data.images import IMAGE_SUFFIXES, ImageSource
from jaxcount.data.sample import parse_file_split
from jaxcount.errors import JaxcountError
from jaxcount.text import fold_name

log = logging.getLogger(__name__)

type ParseErrors = Mapping[Path, UnrecognizedFileError]

TEXT_SUFFIXES = (".csv", ".tsv", ".json", ".xml")
PREFIX_BYTES = 1_000_000
LABEL_FILE_NAME = re.compile(r"annotation|label|instances|points|dots|coco|^via[_-]", re.IGNORECASE)
LABEL_SYNTAX = re.compile(
    r"""["'](shapes|annotations?|annotation_id|file_name|imagePath|regions|points|_via_\w+)["']\s*:"""
    r"|<(annotations|CellCounter_Marker_File)\b"
)
COORDINATE_TITLE = re.compile(
    r"(c|cent(er|re)|pos(ition)?|point|pixel|coord|loc(ation)?|bbox|min)?([xy])"
    r"([01]|[mu]m|min|px|pix(els?)?|pos(ition)?|c(o?ord(inate)?)?|cent(er|re))?"
)
RESULT_TITLES = {"count", "predicted", "true"}
NUMBER = re.compile(r"-?\d+([.,]\d+)?")


def select_parse_error(files: ParseErrors, images: Sequence[Path]) -> UnrecognizedFileError | None:
    """Returns the error to report for a dataset without labels."""
    stems = {path.stem for path in images}

    def rank_file(path: Path) -> tuple[bool, ...]:
        suffix = path.suffix.lower()
        return stems.isdisjoint(infer_image_names(path)), suffix != ".csv", not files[path].is_damaged, suffix == ".txt"

    return files[min(files, key=rank_file)] if files else None


def reject_unparsed_labels(files: ParseErrors, images: Sequence[Path]) -> None:
    """Raises the parse error of the first file whose content or name shows that it contains labels."""
    stems = {fold_name(path.stem) for path in images}
    for path, error in files.items():
        if _contains_labels(path, error.is_damaged, stems):
            raise JaxcountError(f"{error}. Correct the file or, if it contains no labels, move it") from error


def reject_misnamed_files(files: ParseErrors, used: Collection[Path], unlabeled: Sequence[ImageSource]) -> None:
    """Checks the unparsed files that have the suffix of a file in `used`.

    Raises:
        JaxcountError: If one is corrupt, or is named like a file in `used`, a split or an unlabeled image.
    """
    names, suffixes = {path.name for path in used}, {path.suffix.lower() for path in used}
    unlabeled_stems = {fold_name(Path(image.name).stem) for image in unlabeled}
    for path, error in files.items():
        suffix = path.suffix.lower()
        if suffix not in suffixes or (suffix == ".csv" and _is_result_header(next(iter(_read_rows(path)), []))):
            continue
        if suffix != ".txt" and (cause := _describe_corruption(path, error)):
            raise JaxcountError(f"{cause}. Restore the file or, if it contains no labels, move it") from error
        is_split = suffix != ".txt" and parse_file_split(path) and (unlabeled or error.is_damaged)
        if path.name in names or is_split or not unlabeled_stems.isdisjoint(map(fold_name, infer_image_names(path))):
            raise error
        if unlabeled and (error.is_damaged or suffix != ".txt"):
            log.warning("Skipped %s.", error)


def _describe_corruption(path: Path, error: UnrecognizedFileError) -> str | None:
    """Returns a message for a blank, truncated or undecodable file, whose content cannot show that it is unrelated."""
    if not _read_prefix(path).strip():
        return f"{path}: is empty"
    cause = error.__cause__
    # JSON Lines and JSON with comments are intact files of other programs.
    is_dialect = isinstance(cause, JSONDecodeError) and (
        cause.msg == "Extra data" or cause.doc.startswith("/", cause.pos)
    )
    return str(error) if error.is_damaged and not is_dialect and path.suffix.lower() in TEXT_SUFFIXES else None


def _contains_labels(path: Path, is_damaged: bool, image_stems: set[str]) -> bool:
    suffix = path.suffix.lower()
    has_image_name = not image_stems.isdisjoint(map(fold_name, infer_image_names(path)))
    has_label_name = suffix != ".txt" and LABEL_FILE_NAME.search(path.stem)
    if suffix == ".pnt" or (is_damaged and (has_image_name or has_label_name)):
        return True
    if suffix in (".json", ".xml"):
        text = _read_prefix(path)
        return bool(LABEL_SYNTAX.search(text)) if is_damaged else '"annotations"' in text and '"bbox"' in text
    return suffix in (".csv", ".tsv", ".txt") and _is_point_table(path, image_stems, has_image_name)


def _is_point_table(path: Path, image_stems: Collection[str], has_image_name: bool) -> bool:
    """Returns whether a table gives positions in the images, as opposed to one row of metadata per image."""
    rows = _read_rows(path)
    images = [_find_image(row, image_stems) for row in rows]
    if any(map(_has_coordinate_titles, rows[:MAX_HEADER_LINE])):
        return has_image_name or any(images)
    if not any(images) or _is_result_header(rows[0]):
        return False
    has_header = images[0] is None
    return max(Counter(filter(None, images)).values()) > 1 or (not has_header and path.suffix.lower() != ".txt")


def _find_image(row: Sequence[str], image_stems: Collection[str]) -> str | None:
    """Returns the image that a row names, if the row also has at least two numbers."""
    if sum(bool(NUMBER.fullmatch(cell)) for cell in row) < 2:
        return None
    names = (cell for cell in row if not NUMBER.fullmatch(cell))
    return next(
        (name for name in names if name.lower().endswith(IMAGE_SUFFIXES) or fold_name(name) in image_stems), None
    )


def _has_coordinate_titles(row: Sequence[str]) -> bool:
    return {match[5] for cell in row if (match := COORDINATE_TITLE.fullmatch(normalize_key(cell)))} == {"x", "y"}


def _is_result_header(row: Sequence[str]) -> bool:
    """Returns whether `row` is the header of a table of counts, such as those of `predict` and `evaluate`."""
    return not RESULT_TITLES.isdisjoint(map(normalize_key, row))


def _read_rows(path: Path) -> list[list[str]]:
    """Splits the first lines at any separator, since the dialect of the table is unknown."""
    lines = itertools.islice(filter(str.strip, _read_prefix(path).splitlines()), 1000)
    return [
        [cell.strip(" \"'\ufeff\ufffd") for cell in re.split(r"[,;\t|]" if re.search(r"[,;\t|]", line) else " +", line)]
        for line in lines
    ]


def _read_prefix(path: Path) -> str:
    """Recovers at least the ASCII characters of a file that may be valid in no encoding."""
    with path.open("rb") as file:
        return file.read(PREFIX_BYTES).replace(b"\0", b"").decode(errors="replace")
