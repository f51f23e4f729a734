"""Reads a PyTorch state dictionary as NumPy arrays, without executing code from the file."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (registers the NumPy bfloat16 dtype, which safetensors looks up)
import numpy as np
import safetensors.numpy

from jaxcount.errors import JaxcountError, reject_lfs_pointer, wrap_read_errors

WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "net")


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of a `.pth` or safetensors file as float32 arrays, with `WRAPPER_PREFIXES` removed."""
    if not path.is_file():
        raise JaxcountError(f"{path}: no such file")
    reject_lfs_pointer(path)
    if path.suffix.lower() == ".safetensors":
        with wrap_read_errors(path, "safetensors"):
            tensors = safetensors.numpy.load_file(path)
    else:
        tensors = _read_pth(path)
    tensors = {_strip_wrapper_prefixes(name): tensor.astype(np.float32) for name, tensor in tensors.items()}
    if "conv1.bias" in tensors:  # The contest backbone, saved as the root module. A ResNet's conv1 has no bias.
        return {f"feature_extraction.{name}": tensor for name, tensor in tensors.items()}
    return tensors


def _read_pth(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError as error:
        raise JaxcountError(
            f"{path}: reading a .pth file requires PyTorch. Install it with: pip install torch"
        ) from error

    with wrap_read_errors(path, "a PyTorch checkpoint"):
        try:
            state: Any = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise JaxcountError(
                f"{path}: is corrupt, or contains Python objects that would run code when loaded. "
                "Save the model's state_dict() instead"
            ) from error
    while isinstance(state, Mapping) and (keys := [k for k in WRAPPER_KEYS if isinstance(state.get(k), Mapping)]):
        state = state[keys[0]]
    if not isinstance(state, Mapping):
        raise JaxcountError(f"{path}: contains a {type(state).__name__}, not a dictionary of tensors")
    return {str(name): value.detach().float().numpy() for name, value in state.items() if torch.is_tensor(value)}


def _strip_wrapper_prefixes(name: str) -> str:
    while name.startswith(WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name
