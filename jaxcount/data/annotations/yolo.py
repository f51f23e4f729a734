"""YOLO: one text file per image, with a class and a normalized box or polygon per line, and its split lists."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxcount.data.annotations.base import ImageLabels, LabelFile
from jaxcount.data.annotations.matching import ImageIndex
from jaxcount.data.images import find_images
from jaxcount.data.sample import get_canonical_split, parse_file_split
from jaxcount.errors import JaxcountError, wrap_read_errors

OBJECT_LINE = re.compile(r"^[ \t]*\d+(\.0*)?([ \t]+[-+.\deE]+){4}", re.MULTILINE)
CLASS_LIST_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
MAX_ANCESTORS = 5
"""From `labels/train/farm/pen/a.txt` to `data.yaml`."""


def read_yolo_labels(file: LabelFile) -> list[ImageLabels] | None:
    is_empty = not file.text.strip()
    if not is_empty and not OBJECT_LINE.search(file.text):
        return None
    labels = ImageLabels(file.path, [file.path.stem], is_normalized=True, allows_missing_image=is_empty)
    labels.is_done = not file.read_directory_metadata(_is_tool_export)
    class_names, has_keypoints = file.read_directory_metadata(_read_class_names)
    for line_number, line in enumerate(file.text.splitlines(), 1):
        if not line.strip():
            continue
        with wrap_read_errors(location := f"{file.path}, line {line_number}", "a YOLO object"):
            index, *values = map(float, line.split())
            class_name = class_names.get(int(index), int(index))
        # A fifth value is a confidence.
        if len(values) in (4, 5) or (has_keypoints and len(values) > 5):
            labels.add_point(values[0], values[1], class_name)
        elif len(values) > 5 and len(values) % 2 == 0:
            labels.add_shape(values, class_name)
        else:
            raise JaxcountError(f"{location}: has {len(values)} values after the class; expected a box or a polygon")
        if max(map(abs, labels.points[-1])) > 1.5:
            raise JaxcountError(f"{location}: YOLO positions are fractions of the image size, but these exceed 1")
    return [labels]


def read_listed_splits(root: Path, files: Iterable[Path], index: ImageIndex) -> dict[Path, str]:
    """Returns the split of each image that `data.yaml`, or one of `files` such as `train.txt`, lists.

    An image in two splits is held out, unless the held-out split contains the whole training split.
    """
    members: dict[str, set[Path]] = {}
    for split, paths in (*_iterate_config_splits(root), *_iterate_list_splits(files, index)):
        members.setdefault(split, set()).update(paths)
    train = members.pop("train", set())
    held_out = {path: split for split, paths in members.items() if not train or not train <= paths for path in paths}
    return dict.fromkeys(train, "train") | held_out


def _iterate_config_splits(root: Path) -> Iterator[tuple[str, list[Path]]]:
    for key, value in _read_config(root).items():
        if str(key) in ("train", "val", "test") and (split := get_canonical_split(key)):
            for name in value if isinstance(value, list) else [value]:
                # Roboflow writes `../train/images` for a directory that is a sibling of the file.
                if name and (directory := root / re.sub(r"^(\.\./)+", "", str(name))).is_dir():
                    yield split, find_images(directory)


def _iterate_list_splits(files: Iterable[Path], index: ImageIndex) -> Iterator[tuple[str, list[Path]]]:
    """`train.txt` and `autosplit_val.txt` have one image path per line."""
    for file in files:
        if file.suffix.lower() == ".txt" and (split := parse_file_split(file)):
            with wrap_read_errors(file, "a list of images"):
                names = filter(None, map(str.strip, LabelFile(file).text.splitlines()))
            yield split, [path for name in names if (path := index.find_image(ImageLabels(file, [name])))]


def _read_config(directory: Path) -> dict[str, Any]:
    """Returns the first YAML file in `directory` that has `names`, preferably `data.yaml`, or an empty dictionary."""
    for path in sorted(directory.glob("[!.]*.y*ml"), key=lambda path: (path.stem not in ("data", "dataset"), path)):
        with wrap_read_errors(path, "a YOLO dataset config"):
            if re.search(r"(?m)^names\s*:", text := LabelFile(path).text):
                import yaml

                return dict(yaml.safe_load(text))
    return {}


def _is_tool_export(directory: Path) -> bool:
    """CVAT and Label Studio write an empty file for each unannotated image."""
    directory = directory.absolute()
    notes = directory.parent / "notes.json"
    is_cvat = any(re.fullmatch(r"obj_\w+_data", part) for part in directory.parts[-MAX_ANCESTORS:])
    return is_cvat or (notes.is_file() and b'"Label Studio"' in notes.read_bytes())


def _read_class_names(label_directory: Path) -> tuple[dict[int, str], bool]:
    """Returns the class names from the nearest file that lists them, and whether keypoints follow each box."""
    for directory in (label_directory.absolute(), *label_directory.absolute().parents)[:MAX_ANCESTORS]:
        if config := _read_config(directory):
            with wrap_read_errors(directory, "a YOLO directory with a list of names"):
                names = config["names"] if isinstance(config["names"], dict) else dict(enumerate(config["names"]))
                if any(isinstance(name, list | dict) for name in names.values()):
                    raise ValueError("a class name must be text")
                return {int(index): str(name) for index, name in names.items()}, "kpt_shape" in config
        for path in filter(Path.is_file, (directory / name for name in CLASS_LIST_FILES)):
            with wrap_read_errors(path, "a list of classes"):
                return dict(enumerate(LabelFile(path).text.splitlines())), False
    return {}, False
