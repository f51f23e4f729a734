"""Readers for one array file per image: MATLAB points, HDF5 density maps, and NumPy points or density maps."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from jaxcount.data.annotations.base import ImageLabels, LabelFile, infer_image_names
from jaxcount.data.decoding import MAX_PIXELS
from jaxcount.errors import JaxcountError, wrap_read_errors

MATLAB_VARIABLES = ("image_info", "annPoints")
"""Those of ShanghaiTech, and of UCF-QNRF and NWPU."""


def read_matlab_labels(file: LabelFile) -> list[ImageLabels] | None:
    import h5py

    points = _load_matlab_v73(file.path) if h5py.is_hdf5(file.path) else _load_matlab_v5(file.path)
    if points is None:
        return None
    if points.size and points.shape[-1:] != (2,):
        raise JaxcountError(f"{file.path}: its points have the shape {points.shape}, not (n, 2)")
    labels = ImageLabels(file.path, infer_image_names(file.path), allows_out_of_bounds=True)
    labels.add_points(points)
    return [labels]


def read_hdf5_labels(file: LabelFile) -> list[ImageLabels] | None:
    import h5py

    def load_array() -> np.ndarray:
        with h5py.File(path) as arrays:
            return arrays[keys[0]][()]

    with h5py.File(path := file.path) as arrays:
        keys = ["density"] if "density" in arrays else list(arrays)
        if len(keys) != 1 or not isinstance(array := arrays[keys[0]], h5py.Dataset):
            return None
        return _build_density_labels(path, array.shape, load_array)


def read_numpy_labels(file: LabelFile) -> list[ImageLabels] | None:
    try:
        array = np.load(file.path, mmap_mode="r")
    except ValueError as error:
        if "Python objects" in str(error):
            return None  # A pickle, which could execute code.
        raise
    # Bayesian Loss and DM-Count store points in such files: x, y and optionally a distance.
    if not array.size or (array.ndim == 2 and array.shape[1] in (2, 3)):
        labels = ImageLabels(file.path, infer_image_names(file.path))
        labels.add_points(array[:, :2] if array.size else [])
        return [labels]
    return _build_density_labels(file.path, array.shape, partial(np.load, file.path))


def _build_density_labels(
    path: Path, shape: tuple[int, ...], load_array: Callable[[], np.ndarray]
) -> list[ImageLabels] | None:
    """The density map stays on disk until it is used."""
    sides = shape if len(shape) == 2 else tuple(side for side in shape if side != 1)
    if len(sides) != 2:
        return None
    if math.prod(sides) > MAX_PIXELS:
        raise JaxcountError(f"{path}: exceeds the limit of {MAX_PIXELS // 10**6} million cells")

    def load_density() -> np.ndarray:
        with wrap_read_errors(path, "a density map"):
            return np.asarray(load_array(), np.float32).reshape(sides)

    return [ImageLabels(path, infer_image_names(path), (sides[0], sides[1]), density=load_density)]


def _load_matlab_v5(path: Path) -> np.ndarray | None:
    from scipy.io import loadmat

    variables = loadmat(path, simplify_cells=True, variable_names=MATLAB_VARIABLES)
    if "image_info" in variables:
        return np.asarray(variables["image_info"]["location"])
    return np.asarray(variables["annPoints"]) if "annPoints" in variables else None


def _load_matlab_v73(path: Path) -> np.ndarray | None:
    """Version 7.3 is HDF5. It stores a cell as references, a struct as a group, and a matrix transposed."""
    import h5py

    with h5py.File(path) as file:
        node = next((file[name] for name in MATLAB_VARIABLES if name in file), None)
        if node is None:
            return None
        for _ in range(3):  # At most a cell, a struct, and a reference to its field.
            if isinstance(node, h5py.Group):
                node = node["location"]
            elif h5py.check_ref_dtype(node.dtype):
                node = file[node[()].flat[0]]
        # The data of an empty matrix is its shape.
        return np.empty((0, 2)) if node.attrs.get("MATLAB_empty") else node[()].T
