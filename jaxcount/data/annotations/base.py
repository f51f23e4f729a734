"""The input and the output of every reader: `LabelFile` and `ImageLabels`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import ArrayLike

from jaxcount.data.sample import MAX_POINTS, build_point_limit_error
from jaxcount.errors import JaxcountError, reject_lfs_pointer
from jaxcount.text import decode_text, normalize_name

MAX_TEXT_BYTES = 500_000_000
DONE_MARKERS = frozenset(
    {"empty", "negative", "background", "noobject", "noobjects", "nothing"}
    | {"done", "complete", "completed", "finished", "checked", "reviewed", "verified", "accepted"}
    | {"annotated", "labelled", "labeled"}
)
"""Tags and attributes that mark an image as fully annotated, in tools that store no such state."""
TRUE_VALUES = ("true", "yes", "y", "1", "x")


@dataclass(frozen=True)
class LabelFile:
    """A file whose parsed content is cached for all readers that try it."""

    path: Path
    cache: dict[Any, Any] = field(default_factory=dict)
    """Shared by the files of one dataset."""

    @cached_property
    def json(self) -> Any:
        return json.loads(self.text, object_pairs_hook=self._build_object)

    @cached_property
    def xml(self) -> Element:
        from defusedxml import ElementTree

        return ElementTree.fromstring(self.text)

    @cached_property
    def text(self) -> str:
        if self.path.stat().st_size > MAX_TEXT_BYTES:
            raise JaxcountError(f"{self.path}: exceeds the limit of {MAX_TEXT_BYTES // 10**6} MB for a label file")
        reject_lfs_pointer(self.path)
        return decode_text(self.path.read_bytes())

    def has_keys(self, *keys: str) -> bool:
        return isinstance(self.json, dict) and all(key in self.json for key in keys)

    def read_directory_metadata[T](self, read: Callable[[Path], T]) -> T:
        """Returns `read(self.path.parent)`, computed once per directory."""
        if (key := (read, self.path.parent)) not in self.cache:
            self.cache[key] = read(self.path.parent)
        return self.cache[key]

    def _build_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Rejects a duplicate key, for which the JSON parser would silently keep only the last value."""
        result = dict(pairs)
        if len(result) < len(pairs) and (key := next((key for key, value in pairs if result[key] != value), None)):
            raise JaxcountError(f"{self.path}: has the key {key!r} twice, with different values")
        return result


class RunLengthMask(NamedTuple):
    size: tuple[int, int]
    run_lengths: np.ndarray
    """In column-major order, alternately outside and inside the mask."""


@dataclass(eq=False)
class ImageLabels:
    """One file's entry for one image, before it is matched to an image file."""

    file: Path
    image_names: list[str]
    """Candidate names, most likely first: any suffix of the image's path, with or without the extension."""
    size: tuple[int, int] | None = None
    """The height and width of the image at the time it was labeled."""
    points: list[tuple[float, float]] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    density: Callable[[], np.ndarray] | None = None
    camera: str | None = None
    split: str | None = None
    line_number: int | None = None
    embedded_image: Callable[[], bytes] | None = None
    is_normalized: bool = False
    """Whether the coordinates are fractions of the image's sides."""
    allows_out_of_bounds: bool = False
    """Published datasets have points far outside their images, and the published counts include them."""
    allows_missing_image: bool = False
    is_frame: bool = False
    is_done: bool = True
    """Whether an entry without objects is a negative. False where a tool also lists unannotated images."""
    is_prediction: bool = False
    """Whether the points are the output of `predict`, neither edited nor accepted."""
    crowd_polygons: list[np.ndarray] = field(default_factory=list)
    crowd_masks: list[RunLengthMask] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not all(isinstance(name, str | int) for name in self.image_names):
            raise JaxcountError(f"{self.file}: an entry has no image name")
        self.image_names = list(map(str, self.image_names))

    @property
    def image_name(self) -> str:
        return self.image_names[0]

    @property
    def has_objects(self) -> bool:
        return not self.is_prediction and bool(self.points or self.density or self.crowd_polygons or self.crowd_masks)

    @property
    def is_labeled(self) -> bool:
        return self.has_objects or (self.is_done and not self.is_prediction)

    @property
    def location(self) -> str:
        return f"{self.file}, line {self.line_number}" if self.line_number else str(self.file)

    def add_point(self, x: float, y: float, class_name: object = None) -> None:
        if len(self.points) >= MAX_POINTS:
            raise build_point_limit_error(f"{self.file}: {self.image_name!r}")
        if x is None or y is None:
            raise JaxcountError(f"{self.file}: a shape in {self.image_name!r} has no position")
        self.points.append((float(x), float(y)))
        self.classes.append("" if class_name is None else normalize_name(str(class_name)))

    def add_points(self, points: ArrayLike, class_name: object = None) -> None:
        for x, y in np.asarray(points, float).reshape(-1, 2).tolist():
            self.add_point(x, y, class_name)

    def add_box(self, left: float, top: float, width: float, height: float, class_name: object = None) -> None:
        self.add_point(float(left) + float(width) / 2, float(top) + float(height) / 2, class_name)

    def add_shape(self, vertices: ArrayLike, class_name: object = None, is_closed: bool = True) -> None:
        """Adds the centroid of a polygon, or the bounding-box center of a polyline or a pair of corners."""
        vertices = np.asarray(vertices, float).reshape(-1, 2)
        if not len(vertices):
            raise JaxcountError(f"{self.file}: a shape in {self.image_name!r} has no points")
        low, high = vertices.min(0), vertices.max(0)
        center = (low + high) / 2
        starts, ends = vertices - center, np.roll(vertices, -1, 0) - center
        areas = starts[:, 0] * ends[:, 1] - ends[:, 0] * starts[:, 1]
        # The signed areas of a self-intersecting polygon cancel.
        if is_closed and abs(areas.sum()) > np.abs(areas).sum() / 20:
            center = (center + areas @ (starts + ends) / (3 * areas.sum())).clip(low, high)
        self.add_point(center[0], center[1], class_name)


def parse_size(height: Any, width: Any) -> tuple[int, int] | None:
    """Returns None for a zero or missing side, which some tools write for an unknown size."""
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None


def infer_image_names(path: Path) -> list[str]:
    """Returns the candidate image names for a label file such as `GT_IMG_1.mat` or `img_1_ann.mat`."""
    affix = r"(gt|ann|anno|density|densitymap|den|dmap|map|points|dots|labels?|cellcounter)"
    stripped = re.sub(rf"^({affix}[_-])+|([_.-]{affix})+$", "", path.stem, flags=re.IGNORECASE)
    return [path.stem] if stripped in ("", path.stem) else [stripped, path.stem]


def normalize_key(key: str) -> str:
    """Returns a column or attribute name in lowercase, with only letters and digits."""
    return re.sub(r"[\W_]", "", key.lower())


def is_done_marker(text: object) -> bool:
    return normalize_key(str(text)).removeprefix("is") in DONE_MARKERS


def has_done_marker(attributes: Mapping[str, object]) -> bool:
    """Returns whether an image's attributes include one such as `empty: yes` or `status: done`.

    A group of checkboxes is a nested mapping. Other attributes, such as `weather: sunny`, do not indicate whether
    the objects were annotated.
    """
    for name, value in attributes.items():
        values = [key for key in value if value[key]] if isinstance(value, Mapping) else [value]
        if any(is_done_marker(name if normalize_key(str(each)) in TRUE_VALUES else each) for each in values):
            return True
    return False
