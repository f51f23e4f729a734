"""COCO JSON. Each annotation is one object or a crowd region. The format cannot mark an image as empty."""

from typing import Any

import numpy as np

from jaxcount.data import decoding
from jaxcount.data.annotations.base import ImageLabels, LabelFile, RunLengthMask, parse_size
from jaxcount.errors import JaxcountError


def read_coco_labels(file: LabelFile) -> list[ImageLabels] | None:
    if not file.has_keys("images", "annotations") or any("caption" in each for each in file.json["annotations"][:1]):
        return None
    classes = {_normalize_id(category["id"]): category["name"] for category in file.json.get("categories") or []}
    entries: dict[str, ImageLabels] = {}
    for image in file.json["images"]:
        size = parse_size(image.get("height"), image.get("width"))
        labels = ImageLabels(file.path, [image["file_name"]], size, is_done=False)
        if entries.setdefault(_normalize_id(image["id"]), labels) is not labels:
            raise JaxcountError(f"{file.path}: two images have the id {image['id']!r}")
    for annotation in file.json["annotations"]:
        if (image_id := _normalize_id(annotation["image_id"])) not in entries:
            raise JaxcountError(f"{file.path}: an annotation is for the image id {image_id!r}, which is not listed")
        category = _normalize_id(annotation.get("category_id", ""))
        if _is_crowd(annotation):
            _add_crowd(entries[image_id], annotation)
        else:
            _add_annotation(entries[image_id], annotation, classes.get(category, category))
    if (annotations := file.json["annotations"]) and all(
        _is_crowd(each) and "attributes" in each for each in annotations
    ):
        raise JaxcountError(
            f"{file.path}: every annotation has iscrowd=1, which CVAT also sets for single objects drawn as masks. "
            "Export them as CVAT XML, or set iscrowd to 0"
        )
    return list(entries.values())


def _normalize_id(value: object) -> str:
    """Returns the same string for 1, 1.0 and "1"."""
    return "" if value is None else str(value).strip().removesuffix(".0")


def _add_annotation(labels: ImageLabels, annotation: dict[str, Any], class_name: str) -> None:
    box, polygons = annotation.get("bbox") or [], annotation.get("segmentation")
    keypoints = np.asarray(annotation.get("keypoints") or [], float).reshape(-1, 3)
    visible_keypoints = keypoints[keypoints[:, 2] > 0, :2]
    if any(box):
        left, top, width, height = box[:4]
        labels.add_box(left, top, width, height, class_name)
    elif len(visible_keypoints):
        labels.add_shape(visible_keypoints, class_name, is_closed=False)
    elif polygons and isinstance(polygons, list):
        labels.add_shape(max(polygons, key=len), class_name)
    else:
        raise JaxcountError(f"{labels.file}: an annotation of {labels.image_name!r} has no bbox, keypoints or polygon")


def _is_crowd(annotation: dict[str, Any]) -> bool:
    return any(_normalize_id(annotation.get(key)).lower() in ("1", "true") for key in ("iscrowd", "ignore"))


def _add_crowd(labels: ImageLabels, annotation: dict[str, Any]) -> None:
    box, segmentation = annotation.get("bbox") or [], annotation.get("segmentation") or []
    if isinstance(segmentation, dict):
        labels.crowd_masks.append(_parse_rle(labels, segmentation))
    elif polygons := [np.asarray(polygon, float).reshape(-1, 2) for polygon in segmentation if np.size(polygon) >= 6]:
        labels.crowd_polygons += polygons
    elif any(box):
        left, top, width, height = map(float, box[:4])
        labels.crowd_polygons.append(np.add([[0, 0], [width, 0], [width, height], [0, height]], [left, top]))
    else:
        raise JaxcountError(
            f"{labels.file}: an iscrowd annotation of {labels.image_name!r} has no segmentation or bbox"
        )


def _parse_rle(labels: ImageLabels, segmentation: dict[str, Any]) -> RunLengthMask:
    (height, width), counts = map(int, segmentation["size"]), segmentation["counts"]
    run_lengths = _decompress_counts(counts) if isinstance(counts, str) else list(map(int, counts))
    if min(height, width) < 1 or height * width > decoding.MAX_PIXELS:
        raise JaxcountError(f"{labels.file}: an iscrowd mask of {labels.image_name!r} has the size {width}x{height}")
    if sum(run_lengths) != height * width or min(run_lengths) < 0:
        raise JaxcountError(
            f"{labels.file}: the counts of an iscrowd mask of {labels.image_name!r} do not sum to {width}x{height}"
        )
    return RunLengthMask((height, width), np.array(run_lengths))


def _decompress_counts(text: str) -> list[int]:
    """Decodes COCO's signed variable-length integers, which have 5 value bits and a continuation bit per character.

    From the fourth on, each integer is the difference to the run length two indices earlier.
    """
    run_lengths: list[int] = []
    value = bit_count = 0
    for character in text:
        has_more, bits = divmod(ord(character) - ord("0"), 32)
        value, bit_count = value + (bits << bit_count), bit_count + 5
        if has_more not in (0, 1) or bit_count > 64:
            raise ValueError("the counts of an iscrowd mask are not compressed RLE")
        if not has_more:
            value -= (bits >= 16) << bit_count
            run_lengths.append(value + (run_lengths[-2] if len(run_lengths) > 2 else 0))
            value = bit_count = 0
    return run_lengths
