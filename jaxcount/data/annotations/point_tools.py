"""Readers for two manual counting tools: DotDotGoose and ImageJ's Cell Counter."""

from jaxcount.data.annotations.base import ImageLabels, LabelFile, has_done_marker, infer_image_names


def read_dotdotgoose_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Reads a `.pnt` file, which is JSON with the points of each class in each image."""
    if not file.has_keys("classes", "points"):
        return None
    entries = []
    fields = file.json.get("custom_fields", {}).get("data", {})
    for image_name, classes in file.json["points"].items():
        attributes = {name: values[image_name] for name, values in fields.items() if image_name in values}
        entries.append(labels := ImageLabels(file.path, [image_name], is_done=has_done_marker(attributes)))
        for class_name, points in classes.items():
            for point in points:
                labels.add_point(point["x"], point["y"], class_name)
    return entries


def read_imagej_labels(file: LabelFile) -> list[ImageLabels] | None:
    """Reads the XML file of one image. Each marker type is a class."""
    if file.xml.tag != "CellCounter_Marker_File":
        return None
    declared_name = (file.xml.findtext("Image_Properties/Image_Filename") or "").strip()
    labels = ImageLabels(file.path, [name for name in (declared_name, *infer_image_names(file.path)) if name])
    for marker_type in file.xml.iter("Marker_Type"):
        class_name = marker_type.findtext("Name") or f"Type {marker_type.findtext('Type')}"
        for marker in marker_type.iter("Marker"):
            labels.add_point(float(marker.findtext("MarkerX", "")), float(marker.findtext("MarkerY", "")), class_name)
    return [labels]
