"""Detects the architecture of a checkpoint and imports its weights."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from jaxcount.config.model import BackboneName, ModelConfig
from jaxcount.conversion import pretrained
from jaxcount.conversion.naming import BACKBONE_RULES, get_torch_keys, import_weights
from jaxcount.conversion.tensors import read_tensors
from jaxcount.errors import JaxcountError
from jaxcount.runs.manifest import WEIGHTS, Calibration, PreprocessingConfig, RunManifest
from jaxcount.runs.storage import save_arrays
from jaxcount.runs.transaction import commit_run, load_weights, lock_run

log = logging.getLogger(__name__)

# A .pth file does not record its density scale, so each decoder defaults to that of its official training script.
OFFICIAL_DENSITY_SCALES: dict[str, float] = {"baseline": 100, "dilated": 100, "unet": 300}


class PretrainedModel(NamedTuple):
    """Weights with a leading ensemble axis. If `manifest.status` is "backbone", they include no decoder."""

    manifest: RunManifest
    weights: dict[str, np.ndarray]


def convert_checkpoint(
    source: Path, output_directory: Path, scale: float | None, overwrite: bool, backbone_only: bool
) -> RunManifest:
    """Writes `import_checkpoint(source, scale, backbone_only)` as a run directory, and returns its manifest."""
    with lock_run(output_directory, overwrite, "--overwrite"):
        manifest, weights = import_checkpoint(source, scale, backbone_only)
        with commit_run(output_directory) as staging:
            save_arrays(staging / WEIGHTS, weights)
            manifest.write(staging)
    return manifest


def read_pretrained_model(path: Path) -> PretrainedModel:
    """Reads the `--init` path: a run directory, converted weights, a Hugging Face model directory or a checkpoint."""
    if (path / pretrained.WEIGHTS_FILENAME).is_file():
        return import_checkpoint(path / pretrained.WEIGHTS_FILENAME)
    return PretrainedModel(RunManifest.read(path), load_weights(path)) if path.is_dir() else import_checkpoint(path)


def import_checkpoint(path: Path, scale: float | None = None, backbone_only: bool = False) -> PretrainedModel:
    """Imports a `.pth` or safetensors file as a one-member ensemble.

    Args:
        scale: The density scale that the decoder was trained with. Defaults to its entry in `OFFICIAL_DENSITY_SCALES`.
        backbone_only: Whether to ignore a decoder in the file.

    Raises:
        JaxcountError: The file is unreadable, has no known backbone, or has a missing or invalid tensor.
    """
    tensors = read_tensors(path)
    config = ModelConfig(backbone=_detect_backbone(path, tensors))
    manifest, weights = RunManifest(status="backbone", model=config), import_weights(path, tensors, config, "backbone")
    if (
        config.backbone == "contest"
        and not backbone_only
        and (full_config := _detect_contest_model(path, tensors, scale))
    ):
        try:
            weights |= import_weights(path, tensors, full_config, "decoder")
        except JaxcountError as error:
            raise JaxcountError(f"{error}. To omit the decoder, use jaxcount convert --backbone-only") from error
        calibration = Calibration(why_no_interval="a converted model has no held-out images to calibrate on")
        manifest = RunManifest(
            status="finished", model=full_config, view=PreprocessingConfig(exact=True), calibration=calibration
        )
    return PretrainedModel(manifest, {name: array[None] for name, array in weights.items()})


def _detect_contest_model(path: Path, tensors: Mapping[str, np.ndarray], scale: float | None) -> ModelConfig | None:
    for decoder, default_scale in OFFICIAL_DENSITY_SCALES.items():
        config = ModelConfig(backbone="contest", decoder=decoder, output="relu", density_scale=scale or default_scale)
        keys = set(get_torch_keys(config, "decoder").values())
        if not keys & tensors.keys():
            continue
        prefix = min(keys).partition(".")[0] + "."
        extra_kernels = [
            key for key in tensors if key.startswith(prefix) and key not in keys and tensors[key].ndim == 4
        ]
        if not extra_kernels:
            return config
        log.warning("%s has an unknown decoder (%s), so only its backbone is imported.", path, extra_kernels[0])
    return None


def _detect_backbone(path: Path, tensors: Mapping[str, np.ndarray]) -> BackboneName:
    candidates = [name for name in get_args(BackboneName) if name in BACKBONE_RULES]
    keys = {name: set(get_torch_keys(ModelConfig(backbone=name), "backbone").values()) for name in candidates}
    match_fractions = {name: np.mean([key in tensors for key in keys[name]]) for name in candidates}
    # ResNet-50 has every key that ResNet-18 has, so ties resolve to the later entry.
    best = max(reversed(candidates), key=lambda name: match_fractions[name])
    if not match_fractions[best]:
        raise JaxcountError(
            f"{path}: contains no known backbone. The contest backbone has feature_extraction.conv1.weight "
            f"and so on; this file has {', '.join(list(tensors)[:3]) or 'no tensors'}"
        )
    # A deeper ResNet also has these keys, and would load without its additional blocks.
    if extra_keys := [
        key for key in tensors if re.fullmatch(r"layer[123]\.\d+\.conv1\.weight", key) and key not in keys[best]
    ]:
        raise JaxcountError(f"{path}: contains a ResNet other than ResNet-18 and ResNet-50 (it has {extra_keys[0]})")
    return best
