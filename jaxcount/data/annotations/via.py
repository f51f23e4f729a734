"""The VGG Image Annotator, versions 1 and 2: projects, and exports as JSON or CSV."""

import json
from typing import Any

import numpy as np

from jaxcount.data.annotations.base import ImageLabels, LabelFile, has_done_marker, normalize_key
from jaxcount.data.annotations.tables import CLASS_TITLES, read_rows
from jaxcount.errors import wrap_read_errors

REQUIRED_COLUMNS = {"image": ("filename",), "shape": ("regionshapeattributes",), "attributes": ("regionattributes",)}


def read_via_json(file: LabelFile) -> list[ImageLabels] | None:
    records = _list_values(file.json["_via_img_metadata"] if file.has_keys("_via_img_metadata") else file.json)
    if not any(isinstance(record, dict) and {"filename", "regions"} <= record.keys() for record in records):
        return None
    entries = []
    for record in records:
        is_done = has_done_marker(record.get("file_attributes") or {})
        entries.append(labels := ImageLabels(file.path, [record["filename"]], is_done=is_done))
        for region in _list_values(record["regions"]):
            _add_region(labels, region["shape_attributes"], region.get("region_attributes") or {})
    return entries


def read_via_table(file: LabelFile) -> list[ImageLabels] | None:
    if (rows := read_rows(file, REQUIRED_COLUMNS, {"file_attributes": ("fileattributes",)})) is None:
        return None
    entries: dict[str, ImageLabels] = {}
    for line_number, row in rows:
        labels = entries.setdefault(
            row["image"], ImageLabels(file.path, [row["image"]], line_number=line_number, is_done=False)
        )
        with wrap_read_errors(f"{file.path}, line {line_number}", "a VIA region"):
            labels.is_done |= has_done_marker(json.loads(row.get("file_attributes") or "{}"))
            if shape := json.loads(row["shape"] or "{}"):
                _add_region(labels, shape, json.loads(row["attributes"] or "{}"))
    return list(entries.values())


def _list_values(collection: Any) -> list[Any]:
    """Version 1 stores its regions in an object, and version 2 in a list."""
    if isinstance(collection, dict):
        return list(collection.values())
    return collection if isinstance(collection, list) else []


def _add_region(labels: ImageLabels, shape: dict[str, Any], attributes: dict[str, Any]) -> None:
    class_name = _get_class_name(attributes)
    if "all_points_x" in shape:
        vertices = np.column_stack([shape["all_points_x"], shape["all_points_y"]])
        labels.add_shape(vertices, class_name, is_closed=shape.get("name") != "polyline")
    elif "width" in shape:
        labels.add_box(shape["x"], shape["y"], shape["width"], shape["height"], class_name)
    else:
        labels.add_point(shape["cx"], shape["cy"], class_name)


def _get_class_name(attributes: dict[str, Any]) -> str | None:
    """Attribute names are user-defined. Returns the attribute with a name such as "class", or else the only one."""
    values = {normalize_key(key): value for key, value in attributes.items()}
    titles = [title for title in (*CLASS_TITLES, "type", "name") if title in values]
    if not titles and (len(values) != 1 or values.keys() & {"id", "note", "notes", "comment", "description"}):
        return None
    value = values[(titles or list(values))[0]]
    # A group of checkboxes is an object.
    return "+".join(sorted(key for key in value if value[key])) if isinstance(value, dict) else value
