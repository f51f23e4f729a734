"""The table of label formats. Each reader returns None for a file of another format."""

from collections.abc import Callable
from json import JSONDecodeError
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

from jaxcount.data.annotations.arrays import read_hdf5_labels, read_matlab_labels, read_numpy_labels
from jaxcount.data.annotations.base import ImageLabels, LabelFile
from jaxcount.data.annotations.coco import read_coco_labels
from jaxcount.data.annotations.cvat import read_cvat_labels
from jaxcount.data.annotations.label_studio import read_label_studio_labels
from jaxcount.data.annotations.labelme import read_labelme_labels
from jaxcount.data.annotations.point_tools import read_dotdotgoose_labels, read_imagej_labels
from jaxcount.data.annotations.tables import read_point_table
from jaxcount.data.annotations.via import read_via_json, read_via_table
from jaxcount.data.annotations.yolo import read_yolo_labels
from jaxcount.errors import JaxcountError, reject_lfs_pointer, wrap_read_errors


class LabelFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    read: Callable[[LabelFile], list[ImageLabels] | None]
    is_generic: bool = False
    """Other programs write such files too, so only a matching image name identifies one as labels."""
    is_mergeable: bool = False
    """A file covers many images, so a dataset may have one file per class."""


LABEL_FORMATS = (
    LabelFormat("YOLO", (".txt",), read_yolo_labels, is_generic=True),
    LabelFormat("points CSV", (".csv", ".tsv", ".txt"), read_point_table, is_mergeable=True),
    LabelFormat("VIA", (".csv",), read_via_table, is_mergeable=True),
    LabelFormat("VIA", (".json",), read_via_json, is_mergeable=True),
    LabelFormat("COCO", (".json",), read_coco_labels, is_mergeable=True),
    LabelFormat("LabelMe", (".json",), read_labelme_labels),
    LabelFormat("Label Studio", (".json",), read_label_studio_labels, is_mergeable=True),
    LabelFormat("DotDotGoose", (".pnt", ".json"), read_dotdotgoose_labels, is_mergeable=True),
    LabelFormat("CVAT", (".xml",), read_cvat_labels, is_mergeable=True),
    LabelFormat("ImageJ Cell Counter", (".xml",), read_imagej_labels),
    LabelFormat("MATLAB points", (".mat",), read_matlab_labels),
    LabelFormat("HDF5 densities", (".h5", ".hdf5"), read_hdf5_labels, is_generic=True),
    LabelFormat("NumPy arrays", (".npy",), read_numpy_labels, is_generic=True),
)
LABEL_SUFFIXES = frozenset(suffix for label_format in LABEL_FORMATS for suffix in label_format.suffixes)


class UnrecognizedFileError(JaxcountError):
    """No reader accepts the file. It is either unrelated or a malformed label file."""

    def __init__(self, message: str, is_damaged: bool = False) -> None:
        super().__init__(message)
        self.is_damaged = is_damaged


def read_label_file(file: LabelFile) -> tuple[LabelFormat, list[ImageLabels]]:
    """Returns the first format that accepts `file`, and the entries in it."""
    path, suffix = file.path, file.path.suffix.lower()
    candidates = [label_format for label_format in LABEL_FORMATS if suffix in label_format.suffixes]
    reject_lfs_pointer(path)
    with wrap_read_errors(path, "labels"):
        try:
            for label_format in candidates:
                if (entries := label_format.read(file)) is not None:
                    return label_format, entries
        except KeyError as error:
            raise JaxcountError(f"{path}: an entry lacks {error}, which {label_format.name} requires") from error
        except (UnicodeError, JSONDecodeError, ParseError) as error:
            raise UnrecognizedFileError(f"{path}: cannot be read as labels ({error})", is_damaged=True) from error
        except JaxcountError as error:
            if label_format.is_generic:
                raise UnrecognizedFileError(str(error), is_damaged=True) from error
            raise
    if suffix in (".csv", ".tsv"):
        raise UnrecognizedFileError(f"{path}: found no header with the columns image, x and y")
    names = " or ".join(dict.fromkeys(label_format.name for label_format in candidates)) or "any supported format"
    raise UnrecognizedFileError(f"{path}: contains no labels in {names}")
