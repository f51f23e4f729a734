"""CVAT XML, for images and for video. It does not store the state of a job, so only a tag marks an image as done."""

import re
from xml.etree.ElementTree import Element

from jaxcount.data.annotations.base import ImageLabels, LabelFile, has_done_marker, is_done_marker, parse_size
from jaxcount.data.sample import get_canonical_split


def read_cvat_labels(file: LabelFile) -> list[ImageLabels] | None:
    if file.xml.tag != "annotations":
        return None
    entries = []
    for image in file.xml.iterfind("image"):
        size = parse_size(image.get("height"), image.get("width"))
        entries.append(labels := _create_entry(file, image.attrib["name"], image.get("subset"), size))
        for shape in image:
            _add_element(labels, shape, shape.get("label"))
    return entries or _read_tracks(file)


def _create_entry(file: LabelFile, name: str, subset: str | None, size: tuple[int, int] | None) -> ImageLabels:
    names = [f"{subset}/{name}" if subset else name]
    return ImageLabels(file.path, names, size, split=get_canonical_split(subset or ""), is_done=False)


def _read_tracks(file: LabelFile) -> list[ImageLabels]:
    """An export lists each track's shape on every frame, so no interpolation is needed."""
    entries: dict[tuple[str | None, int], ImageLabels] = {}
    size = parse_size(*(file.xml.findtext(f"meta/*/original_size/{side}") for side in ("height", "width")))

    def get_frame_labels(subset: str | None, number: int) -> ImageLabels:
        if (subset, number) not in entries:
            entries[subset, number] = _create_entry(file, f"frame_{number:06}", subset, size)
        return entries[subset, number]

    is_project = file.xml.find("meta/project") is not None
    for track in file.xml.iterfind("track"):
        for shape in track.iterfind("*[@frame]"):
            labels = get_frame_labels(track.get("subset") if is_project else None, int(shape.attrib["frame"]))
            _add_element(labels, shape, track.get("label"))
    for labels in entries.values():
        labels.is_frame = True
    return list(entries.values())


def _add_element(labels: ImageLabels, shape: Element, class_name: str | None) -> None:
    def parse_attributes(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    if shape.get("outside") == "1":
        return
    match shape.tag:
        case "tag":
            attributes = {each.get("name", ""): each.text for each in shape.iterfind("attribute")}
            labels.is_done |= is_done_marker(class_name) or has_done_marker(attributes)
        case "points":
            labels.add_points(_parse_points(shape), class_name)
        case "polygon" | "polyline":
            labels.add_shape(_parse_points(shape), class_name, is_closed=shape.tag == "polygon")
        case "box":
            labels.add_shape(parse_attributes("xtl", "ytl", "xbr", "ybr"), class_name)
        case "cuboid":
            corners = parse_attributes("xtl1", "ytl1", "xbr1", "ybr1", "xtl2", "ytl2", "xbr2", "ybr2")
            labels.add_shape(corners, class_name, is_closed=False)
        case "ellipse":
            labels.add_points(parse_attributes("cx", "cy"), class_name)
        case "mask":
            left, top, width, height = parse_attributes("left", "top", "width", "height")
            labels.add_box(left, top, width, height, class_name)
        case "skeleton":
            if joints := [_parse_points(joint) for joint in shape.iterfind("points") if joint.get("outside") != "1"]:
                labels.add_shape(joints, class_name, is_closed=False)


def _parse_points(shape: Element) -> list[float]:
    return [float(value) for value in re.split("[,;]", shape.attrib["points"].strip("; "))]
