"""Presets, and the layering of settings over them."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxcount.config.model import format_validation_error
from jaxcount.config.training import LENGTH_SETTINGS, TrainConfig
from jaxcount.errors import JaxcountError, wrap_read_errors
from jaxcount.text import decode_text

type ConfigLayer = tuple[object, dict[str, Any]]
"""The origin of some settings, for error messages, and the settings."""

_OFFICIAL = {
    "backbone": "contest",
    "output": "relu",
    "density_scale": 100,
    "freeze": "nothing",
    "precision": "float32",
    "learning_rate": 1e-4,
    "final_rate_share": 1,
    "warmup": 0,
    "backbone_rate_share": 1,
    "optimizer": "adam",
    "weight_decay": 1e-4,
    "clip": 2,
    "averaging": 0,
    "l1_weight": 1,
    "poisson_weight": 0,
    "blocks_weight": 0,
    "resolution": 1,
    "crop": "whole",
    "flip": False,
    "focus": 0,
    "paste": 0,
    "zoom": 1,
    "brightness": 0,
    "contrast": 0,
    "colour": 0,
    "evaluations": "epoch",
    "keep": "training-loss",
    "flip_average": False,
    "count_factor": False,
    "threshold": False,
}

# Of two run lengths the shorter applies: a GPU reaches `steps` long before `minutes`.
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"minutes": 10, "steps": 30_000},
    "accurate": {"backbone": "resnet50", "seeds": 3, "minutes": 20, "steps": 30_000},
    "demo": {
        "backbone": "tiny",
        "seeds": 2,
        "steps": 2000,
        "learning_rate": 6e-3,
        "focus": 0,
        "crop": 64,
        "resolution": 1,
        "zoom": 1.1,
        "colour": 0,
    },
    "robust": {"minutes": 20, "steps": 30_000, "zoom": 2.5, "two_views": True},
    "mpcount": {
        "minutes": 20,
        "steps": 30_000,
        "two_views": True,
        "error_mask": True,
        "memory": 1024,
        "patch_gate": True,
        "loss": "pixel_mse",
    },
    "baseline": _OFFICIAL | {"decoder": "baseline", "batch_size": 8, "epochs": 20},
    "reference": _OFFICIAL | {"decoder": "unet", "density_scale": 300, "batch_size": 1, "epochs": 30},
    "csrnet": _OFFICIAL
    | {
        "decoder": "csrnet",
        "output": "softplus",
        "precision": "fast",
        "epochs": 40,
        "seeds": 3,
        "final_rate_share": 0.01,
        "count_weight": 0.1,
        "flip": True,
        "brightness": 0.2,
        "evaluations": 8,
        "keep": "last",
        "flip_average": True,
    },
}
CONTEST_PRESETS = ("baseline", "reference", "csrnet")


def read_config_file(path: Path | None) -> dict[str, Any]:
    """Returns the unvalidated settings of a TOML file, or none if `path` is None."""
    if path is None:
        return {}
    with wrap_read_errors(path, "TOML"):
        return normalize_setting_names(tomllib.loads(decode_text(path.read_bytes())))


def normalize_setting_names(settings: dict[str, Any]) -> dict[str, Any]:
    """Replaces hyphens in the keys with underscores."""
    return {name.replace("-", "_"): value for name, value in settings.items()}


def merge_config_layers(*layers: dict[str, Any]) -> dict[str, Any]:
    """Merges settings, with later `layers` taking precedence. A layer that sets a run length replaces all others."""
    merged: dict[str, Any] = {}
    for layer in layers:
        replaced = LENGTH_SETTINGS if layer.keys() & LENGTH_SETTINGS else ()
        merged = {name: value for name, value in merged.items() if name not in replaced} | layer
    return merged


def load_config(preset: str, *layers: ConfigLayer, config_class: type[TrainConfig] = TrainConfig) -> Any:
    """Returns the validated `config_class` of `preset`, overridden by `config_class.PRESET` and then each layer."""
    if not isinstance(preset, str) or preset not in PRESETS:
        raise JaxcountError(f"there is no preset named {preset}; choose from {', '.join(PRESETS)}")
    for origin, layer in layers:
        if unused := layer.keys() & config_class.UNUSED:
            raise JaxcountError(f"{origin}: {min(unused)} is not a setting of {config_class.COMMAND}")
        if len(lengths := [name for name in LENGTH_SETTINGS if name in layer]) > 1:
            raise JaxcountError(f"{origin}: give one length, not both {lengths[0]} and {lengths[1]}")
    settings = merge_config_layers(PRESETS[preset], config_class.PRESET, *(layer for _, layer in layers))
    try:
        return config_class.model_validate(settings)
    except ValidationError as error:
        name = next(iter(error.errors()[0]["loc"]), None)
        origins = [f"{origin}: " for origin, layer in layers if name in layer]
        raise JaxcountError("".join(origins[-1:]) + format_validation_error(error)) from error
