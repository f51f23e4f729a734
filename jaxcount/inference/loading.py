"""Loads a run directory for prediction."""

from pathlib import Path

from jaxcount.config.plugins import reject_plugins
from jaxcount.errors import JaxcountError
from jaxcount.inference.counter import Counter
from jaxcount.inference.programs import get_model_spec
from jaxcount.runs.manifest import RunManifest
from jaxcount.runs.transaction import load_weights
from jaxcount.runtime.platform import Precision


def load_counter(directory: Path, precision: Precision | None = None, allow_code: bool = False) -> Counter:
    manifest = RunManifest.read(directory)
    if manifest.status == "backbone":
        raise JaxcountError(f"{directory}: holds only a backbone, which cannot count. Train with --init {directory}")
    if manifest.status == "failed":
        raise JaxcountError(f"{directory}: is a failed run, whose model counts zero everywhere")
    if not allow_code:
        reject_plugins(directory, manifest.model.plugin_names)
    weights = load_weights(directory)
    if RunManifest.read(directory).model_dump_json() != manifest.model_dump_json():
        raise JaxcountError(f"{directory}: was replaced while it was loading; repeat the command")
    for name, shape in get_model_spec(manifest.model).shapes.items():
        if name not in weights or weights[name].shape[1:] != tuple(shape):
            raise JaxcountError(f"{directory}: its weights do not fit its model ({name})")
    return Counter(manifest, weights, precision or "float32")
