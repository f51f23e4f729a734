"""Writes a run as an ONNX model, or as a `.pth` state dictionary for the contest's PyTorch models."""

import importlib.util
import io
import logging
from pathlib import Path

import numpy as np

from jaxcount import files
from jaxcount.config import plugins
from jaxcount.config.model import Weights
from jaxcount.conversion.checkpoints import OFFICIAL_DENSITY_SCALES
from jaxcount.conversion.naming import get_torch_axes, get_torch_keys
from jaxcount.errors import JaxcountError
from jaxcount.inference import loading
from jaxcount.runs.manifest import RunManifest

log = logging.getLogger(__name__)

REQUIRED_LIBRARIES = {".onnx": "onnx", ".pth": "torch"}


def export_run(
    run: Path,
    path: Path,
    scale: float | None = None,
    member: int | None = None,
    overwrite: bool = False,
    allow_code: bool = False,
    resize: bool = False,
) -> None:
    """Exports the run directory `run` to `path`, whose suffix selects the format.

    Args:
        scale: A fixed scale for every input image.
        member: The index of the one ensemble member to export. Defaults to all members.
        overwrite: Whether to replace an existing file.
        allow_code: Whether to import the plugin modules that the run names.
        resize: Whether the ONNX model resizes every image with the training images' aspect ratio to their size.
            Without it or `scale`, such an image is a runtime error if its size differs by more than 10%.

    Raises:
        JaxcountError: An argument is invalid, or the format cannot represent the run.
    """
    if not (library := REQUIRED_LIBRARIES.get(path.suffix.lower())):
        raise JaxcountError(f"{path}: the name must end in {' or '.join(REQUIRED_LIBRARIES)}")
    if not importlib.util.find_spec(library):
        raise JaxcountError(f"{path}: writing it requires {library}. Install it with: pip install {library}")
    if path.is_dir() or (path.exists() and not overwrite):
        raise JaxcountError(
            f"{path}: already exists. Choose another name{'' if path.is_dir() else ', or add --overwrite'}"
        )
    if resize and (scale is not None or library != "onnx"):
        raise JaxcountError("--resize requires an .onnx file, and cannot be combined with --scale")
    counter = loading.load_counter(run, allow_code=allow_code)
    manifest, weights = counter.manifest, counter.weights
    if resize and not manifest.view.photo_size:
        raise JaxcountError(f"{run}: has no single training image size for --resize. Omit it, or use --scale")
    if member is not None:
        if not 0 <= member < counter.member_count:
            raise JaxcountError(f"{run}: has the members 0 to {counter.member_count - 1}, and no member {member}")
        weights = {name: array[member : member + 1] for name, array in weights.items()}

    if library == "onnx":
        from jaxcount.export.onnx_model import build_onnx_model

        if manifest.model.frames > 1:
            log.warning("The run fuses video frames, but the ONNX model takes one and counts it as a still image.")
        with plugins.wrap_plugin_errors(*manifest.model.plugin_names):
            serialized = build_onnx_model(manifest, weights, scale, resize).SerializeToString()
    else:
        import torch

        _validate_pth_export(run, manifest, counter.member_count if member is None else 1, scale)
        buffer = io.BytesIO()  # `torch.save` reports a failed write to a path as a RuntimeError with no cause.
        torch.save({key: torch.tensor(array) for key, array in _build_state_dict(manifest, weights).items()}, buffer)
        serialized = buffer.getvalue()
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialized)


def _validate_pth_export(run: Path, manifest: RunManifest, member_count: int, scale: float | None) -> None:
    """Rejects a run that the contest's models would compute incorrectly, and logs the steps that the file omits."""
    model, preprocessing, decoders = manifest.model, manifest.view, OFFICIAL_DENSITY_SCALES
    if (model.backbone, model.output, model.channels) != ("contest", "relu", 1) or model.decoder not in decoders:
        raise JaxcountError(
            f"{run}: is {model.backbone} + {model.decoder} with a {model.output} output. A .pth file supports only the "
            f"contest's models: its backbone, one class, a relu output and one of {', '.join(decoders)}. Use .onnx"
        )
    if model.memory or model.error_mask or model.patch_gate or model.frames > 1:
        raise JaxcountError(f"{run}: has MPCount or temporal layers, which the contest's models lack. Use .onnx")
    if member_count > 1:
        raise JaxcountError(f"{run}: has {member_count} members; a .pth file stores one. Add --member 0, or use .onnx")
    if scale not in (None, 1):
        raise JaxcountError("a .pth file cannot resize images, so --scale must be 1. Use .onnx")
    if scale is None and preprocessing.scale != 1:
        raise JaxcountError(
            f"{run}: resizes images by {preprocessing.scale:g}, which a .pth file cannot do, so it would miscount. "
            "Use .onnx, or add --scale 1 and resize the images yourself"
        )
    steps = {
        f"resizes images by {preprocessing.scale:g}": preprocessing.scale != 1,
        "averages over a horizontal flip": preprocessing.flip,
        "zeroes blocks below a threshold": manifest.calibration.threshold > 0,
    }
    if omitted := [step for step, is_enabled in steps.items() if is_enabled]:
        log.warning("A .pth file stores only weights, but the run also %s. Use .onnx for that.", " and ".join(omitted))


def _build_state_dict(manifest: RunManifest, weights: Weights) -> dict[str, np.ndarray]:
    """Returns member 0 in PyTorch layout, with the count factor and official density scale folded into `out`."""
    model, tensors = manifest.model, {}
    gain = manifest.calibration.factor * OFFICIAL_DENSITY_SCALES[model.decoder] / model.density_scale
    for name, key in (get_torch_keys(model, "backbone") | get_torch_keys(model, "decoder")).items():
        array = weights[name][0] * np.float32(gain if name.startswith("decoder.out.") else 1)
        tensors[key] = np.ascontiguousarray(array.transpose(get_torch_axes(name, array.ndim)))
        if key.endswith("running_mean"):
            tensors[key.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    return tensors
