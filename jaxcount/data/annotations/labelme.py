"""LabelMe JSON, with one file per image."""

import base64
import hashlib
import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxcount.data.annotations.base import ImageLabels, LabelFile, parse_size

PREDICTION_KEY = "jaxcountPrediction"
"""Stores the digest of the shapes that `predict` wrote. LabelMe preserves unknown top-level keys when it saves."""
ACCEPTED_FLAG = "accepted"
"""LabelMe shows each key of `flags` as a checkbox."""


def read_labelme_labels(file: LabelFile) -> list[ImageLabels] | None:
    if not file.has_keys("shapes"):
        return None
    document = file.json
    names = [name for name in (document.get("imagePath"), file.path.stem) if name]
    labels = ImageLabels(file.path, names, parse_size(document.get("imageHeight"), document.get("imageWidth")))
    if document.get("imageData"):
        labels.embedded_image = partial(_read_embedded_image, file.path)
    if PREDICTION_KEY in document and not (document.get("flags") or {}).get(ACCEPTED_FLAG):
        labels.is_prediction = document[PREDICTION_KEY] == compute_shapes_digest(document["shapes"])
    for shape in _select_instances(document["shapes"]):
        shape_type = (shape.get("shape_type") or "polygon").strip().lower()
        points, class_name = shape["points"], shape.get("label")
        if shape_type in ("point", "points"):
            labels.add_points(points, class_name)
        else:
            # A circle is stored as its center and a point on its circumference.
            vertices = points[:1] if shape_type == "circle" else points
            labels.add_shape(vertices, class_name, is_closed=shape_type == "polygon")
    return [labels]


def compute_shapes_digest(shapes: Iterable[dict[str, Any]]) -> str:
    """Hashes the labels and positions, which do not depend on the order or formatting that an editor saves."""
    rows = [
        (str(shape.get("label")), np.rint(np.multiply(shape["points"], 10)).astype(int).tolist()) for shape in shapes
    ]
    return hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest()[:16]


def _select_instances(shapes: Iterable[dict[str, Any]]) -> Iterable[dict[str, Any]]:
    """Polygons with the same label and `group_id` are parts of one occluded object. Keeps the first of each."""
    instances: dict[object, dict[str, Any]] = {}
    for index, shape in enumerate(shapes):
        is_part = shape.get("group_id") is not None and shape.get("shape_type") in ("polygon", None)
        instances.setdefault((shape.get("label"), shape["group_id"]) if is_part else index, shape)
    return instances.values()


def _read_embedded_image(path: Path) -> bytes:
    return base64.b64decode(LabelFile(path).json["imageData"])
