"""Compares the output of each layer of an imported model with that of its PyTorch reference."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

from convert.torch_models import build_contest_model
from jaxcount.conversion.naming import get_torch_keys
from jaxcount.models.functional_model import get_functional_model
from jaxcount.models.layers import Conv, ConvNorm, ConvTranspose
from jaxcount.runs.manifest import RunManifest
from jaxcount.runtime import platform

TOLERANCE = 1e-4
# Large enough for the Winograd lowering, and odd at the U-Net's deeper levels.
IMAGE_SHAPE = (1, 180, 212, 3)


def compute_layer_errors(
    manifest: RunManifest, weights: Mapping[str, np.ndarray], tensors: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """Returns the relative error of each layer on a random image, by PyTorch module name, in execution order.

    Args:
        weights: The imported weights, with a leading ensemble axis.
        tensors: The source state dictionary.
    """
    config, has_decoder = manifest.model, manifest.status != "backbone"
    image = np.random.default_rng(0).random(IMAGE_SHAPE, np.float32)
    expected = _run_reference_model(config.decoder if has_decoder else None, tensors, image)
    torch_keys = get_torch_keys(config, "backbone") | (get_torch_keys(config, "decoder") if has_decoder else {})
    model = get_functional_model(config)
    member = {
        name: weights[name][0] if name in torch_keys else np.zeros(shape, np.float32)
        for name, shape in model.shapes.items()
    }

    outputs: dict[str, jax.Array] = {}
    layers: dict[str, nnx.Module] = {}

    def record_output(key: str, layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        outputs[key] = layer(x)
        return outputs[key]

    @jax.jit
    def run_model(member: dict[str, Any], image: jax.Array) -> dict[str, jax.Array]:
        network = model.build_network(member)
        for path, layer in nnx.iter_modules(network):
            # A layer matches the PyTorch module that has its bias: for `ConvNorm`, the batch norm.
            if isinstance(layer, Conv | ConvNorm | ConvTranspose) and (
                bias := torch_keys.get(".".join(map(str, (*path, "bias"))))
            ):
                key = bias.removesuffix(".bias")
                layers[key] = layer
                _wrap_layer_call(layer, partial(record_output, key))
        outputs["output"] = (
            network(image).density * config.density_scale if has_decoder else network.backbone(image)[-1]
        )
        return outputs

    with platform.use_lowerings("float32"):
        actual = run_model(member, image)
    return {
        key: compute_relative_error(actual[key], _apply_fused_operations(expected[key], layers.get(key)))
        for key in expected
        if key in actual
    }


def _apply_fused_operations(output: torch.Tensor, layer: nnx.Module | None) -> np.ndarray:
    """Applies the ReLU and max-pool that `layer` fuses to a PyTorch output, and returns it as NHWC."""
    output = output.relu() if getattr(layer, "relu", False) else output
    output = torch.max_pool2d(output, 2) if getattr(layer, "pool", False) else output
    return output.permute(0, 2, 3, 1).numpy()


def compute_relative_error(actual: Any, expected: np.ndarray) -> float:
    """Returns the maximum absolute error, divided by the maximum magnitude of `expected`."""
    return float(np.abs(np.asarray(actual) - expected).max() / max(np.abs(expected).max(), np.finfo(np.float32).tiny))


def _wrap_layer_call(layer: Any, wrapper: Callable[..., jax.Array]) -> None:
    """Routes calls of `layer` through `wrapper`. Python resolves `__call__` on the class, so it creates a subclass."""
    original = partial(type(layer).__call__, layer)
    subclass = type("Recorded", (type(layer),), {"__call__": lambda _, x: wrapper(original, x)})
    object.__setattr__(layer, "__class__", subclass)


def _run_reference_model(
    decoder: str | None, tensors: Mapping[str, np.ndarray], image: np.ndarray
) -> dict[str, torch.Tensor]:
    reference = build_contest_model(decoder).eval()
    reference.load_state_dict({name: torch.from_numpy(tensor) for name, tensor in tensors.items()}, strict=False)
    outputs = {}

    def record_output(name: str, _module: torch.nn.Module, _inputs: Any, output: torch.Tensor) -> None:
        outputs[name or "output"] = output

    for name, module in reference.named_modules():
        module.register_forward_hook(partial(record_output, name))
    with torch.no_grad():
        reference(torch.from_numpy(image).permute(0, 3, 1, 2))
    return outputs
