"""Matches the image names in label files to image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from jaxcount.data.annotations.base import ImageLabels
from jaxcount.data.images import IMAGE_SUFFIXES
from jaxcount.data.sample import parse_file_split, parse_path_split
from jaxcount.errors import JaxcountError

LABEL_DIRECTORY_PREFIXES = ("annotation", "label", "ground", "gt", "dots", "densit")
"""The images of such a directory are in a sibling directory."""
UPLOAD_PREFIX = re.compile(r"(^|/)[0-9a-f]{8}-(?=[^/]+$)")
"""Label Studio prepends it to each file name, in all its exports."""

type SuffixTable = dict[tuple[str, ...], list[Path]]


def is_label_directory(directory: Path) -> bool:
    return directory.name.lower().startswith(LABEL_DIRECTORY_PREFIXES)


def normalize_path(name: str) -> tuple[str, ...]:
    """Returns the components of a path, independent of separators, case, Unicode normalization and spaces."""
    return PureWindowsPath(unicodedata.normalize("NFC", name).strip().casefold().replace(" ", "_")).parts


class ImageIndex:
    """Finds the longest matching path suffix, under the label file's nearest ancestor that contains images."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self._root = root
        self._by_absolute_path = {_get_absolute_path(path): path for path in paths}
        self._descendants: dict[Path, list[Path]] = defaultdict(list)
        self._directory_names = {part for path in paths for part in normalize_path(path.parent.name)}
        self._suffix_tables: dict[Path, SuffixTable] = {}
        for path in paths:
            for directory in self._get_ancestors(path):
                self._descendants[directory].append(path)

    def find_image(self, labels: ImageLabels) -> Path | None:
        """Returns the image of `labels`, or None. Raises `JaxcountError` if its name is ambiguous."""
        names = labels.image_names
        for name in dict.fromkeys([*names, *(UPLOAD_PREFIX.sub(r"\1", name) for name in names)]):
            literal_path = labels.file.parent / name.replace("\\", "/")
            if path := self._by_absolute_path.get(_get_absolute_path(literal_path)):
                return path
            if name.startswith("..") and _is_existing_image(literal_path):
                return Path(os.path.normpath(literal_path))
            if path := self._search_suffixes(labels, name):
                return path
            # An absolute path may refer to an older copy of the directory, so it is tried last.
            if _is_existing_image(literal_path):
                return literal_path
        return None

    def _search_suffixes(self, labels: ImageLabels, name: str) -> Path | None:
        split = parse_path_split(labels.file, self._root)
        for directory in filter(self._descendants.__contains__, self._get_ancestors(labels.file)):
            table = self._get_suffix_table(directory)
            # The label file's directories are prepended, so that `labels/pen/a.txt` matches `images/pen/a.jpg`.
            parts = normalize_path(str(labels.file.parent.relative_to(directory))) + normalize_path(name)
            # Cameras reuse file names, so `pen1/a.jpg` must not match `pen2/a.jpg` if `pen1` exists.
            requires_directory = len(normalize_path(name)) > 1 and parts[-2] in self._directory_names
            for start in range(len(parts) - requires_directory):
                matches = table.get(parts[start:], [])
                if matches := [
                    path for path in matches if not split or parse_path_split(path, self._root) in (None, split)
                ]:
                    return self._select_match(labels, name, matches, depth=len(directory.parts) + len(parts) - start)
            if not is_label_directory(directory):
                break
        return None

    def _select_match(self, labels: ImageLabels, name: str, matches: list[Path], depth: int) -> Path:
        if len(matches) > 1:
            split, file_name = labels.split or parse_file_split(labels.file), PureWindowsPath(name).name
            for is_preferred in (
                lambda path: len(path.parts) == depth,
                lambda path: split and parse_path_split(path, self._root) == split,
                lambda path: file_name in (path.name, path.stem),
            ):
                matches = list(filter(is_preferred, matches)) or matches
        if len(matches) > 1:
            raise JaxcountError(f"{labels.location}: {name!r} could be {matches[0]} or {matches[1]}")
        return matches[0]

    def _get_suffix_table(self, directory: Path) -> SuffixTable:
        if directory not in self._suffix_tables:
            table = self._suffix_tables[directory] = defaultdict(list)
            for path in self._descendants[directory]:
                *parents, name = normalize_path(str(path.relative_to(directory)))
                for start in range(len(parents) + 1):
                    for file_name in (name, name.rpartition(".")[0]):
                        table[(*parents[start:], file_name)].append(path)
        return self._suffix_tables[directory]

    def _get_ancestors(self, path: Path) -> Sequence[Path]:
        return path.parents[: len(path.parts) - len(self._root.parts)]


def _get_absolute_path(path: Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (`resolve` would follow symlinks.)


def _is_existing_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(path)  # noqa: PTH113 (The name may be any text.)
