"""Label Studio's JSON and JSON-MIN exports, whose coordinates are percentages of the image size."""

import math
from typing import Any
from urllib.parse import unquote

import numpy as np

from jaxcount.data.annotations.base import ImageLabels, LabelFile, parse_size
from jaxcount.data.images import IMAGE_SUFFIXES
from jaxcount.errors import JaxcountError

type Json = dict[str, Any]


def read_label_studio_labels(file: LabelFile) -> list[ImageLabels] | None:
    tasks = file.json if isinstance(file.json, list) else [file.json]
    if not any(isinstance(task, dict) and (_is_full_export(task) or "annotation_id" in task) for task in tasks):
        return None
    entries = []
    for task in tasks:
        regions = _get_full_regions(task) if _is_full_export(task) else _get_minimal_regions(task)
        names = _parse_image_names(file, task.get("data", task))
        entries.append(labels := ImageLabels(file.path, names, is_normalized=True, is_done=regions is not None))
        for region in regions or ():
            _add_region(labels, region)
    return entries


def _is_full_export(task: Json) -> bool:
    return "data" in task and "annotations" in task


def _is_skipped(annotation: Json) -> bool:
    return bool(annotation.get("was_cancelled") or annotation.get("skipped"))


def _get_full_regions(task: Json) -> list[Json] | None:
    """Returns the regions of the ground truth or the latest annotation, or None for an unfinished task."""
    finished = [annotation for annotation in task["annotations"] if not _is_skipped(annotation)]
    if not finished:
        return None
    annotation = max(finished[::-1], key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or ""))
    # A shape and its label may be two results with one id.
    regions: dict[object, Json] = {}
    for index, result in enumerate(annotation["result"]):
        regions.setdefault(result.get("id") or index, {}).update(result | (result.get("value") or {}))
    return list(regions.values())


def _get_minimal_regions(task: Json) -> list[Json] | None:
    if not task.get("annotation_id") or _is_skipped(task):
        return None
    return [item for value in task.values() if isinstance(value, list) for item in value if isinstance(item, dict)]


def _parse_image_names(file: LabelFile, data: Json) -> list[str]:
    for value in (data.get("image"), *data.values()):
        # Such as /data/upload/3/8f2a1c0d-pen.jpg, /data/local-files/?d=farm/pen.jpg, or a signed URL.
        path = unquote(str(value).split("?d=")[-1].partition("?")[0]).strip()
        if path.lower().endswith(IMAGE_SUFFIXES):
            return [path]
    raise JaxcountError(f"{file.path}: a task has no image name")


def _add_region(labels: ImageLabels, region: Json) -> None:
    labels.size = parse_size(region.get("original_height"), region.get("original_width")) or labels.size
    class_name = next((value[0] for key, value in region.items() if key.endswith("labels") and value), None)
    region_type = str(region.get("type", "")).removesuffix("labels")
    if "rle" in region or region_type in ("brush", "bitmask", "vector"):
        raise JaxcountError(
            f"{labels.file}: {labels.image_name!r} has a {region_type or 'brush'} region; use points or boxes"
        )
    if "points" in region or region_type == "polygon":
        labels.add_shape(np.asarray(region["points"], float) / 100, class_name)
    elif "x" in region or region_type in ("keypoint", "rectangle", "ellipse"):
        x, y = float(region["x"]), float(region["y"])
        if "height" in region:
            # A rectangle is rotated about its top left corner, in pixel coordinates.
            width, height = float(region["width"]) / 2, float(region["height"]) / 2
            angle = math.radians(float(region.get("rotation") or 0))
            aspect = labels.size[0] / labels.size[1] if labels.size else 1
            x += width * math.cos(angle) - height * math.sin(angle) * aspect
            y += height * math.cos(angle) + width * math.sin(angle) / aspect
        labels.add_point(x / 100, y / 100, class_name)
