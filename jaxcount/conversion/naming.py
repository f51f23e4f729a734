"""The mapping between Flax weight names and layouts and those of a PyTorch state dictionary."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from jaxcount.config.model import ModelConfig
from jaxcount.errors import JaxcountError
from jaxcount.models.functional_model import get_functional_model

Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "variance": "running_var"}


def _map_conv_norm(pattern: str, conv: str, norm: str) -> Rules:
    """Returns the rules that map the `ConvNorm` at `pattern` to the PyTorch modules `conv` and `norm`."""
    return [(pattern + r"(?=\.kernel)", conv), (pattern + r"(?=\.(scale|bias|mean|variance))", norm)]


_RESNET_RULES: Rules = [
    *_map_conv_norm("^stem", "conv1", "bn1"),
    (r"^stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    *[rule for i in range(3) for rule in _map_conv_norm(rf"body\.layers\.{i}", f"conv{i + 1}", f"bn{i + 1}")],
    *_map_conv_norm("downsample", "downsample.0", "downsample.1"),
]

# Regular-expression substitutions, applied in order to a name without its "backbone." or "decoder." prefix.
BACKBONE_RULES: dict[str, Rules] = {
    "contest": [("^", "feature_extraction.")],
    "mobilenetv4": [
        *_map_conv_norm("^stem", "conv_stem", "bn1"),
        *_map_conv_norm(r"\.layers(\.\d)", r"\1.conv", r"\1.bn1"),
        *_map_conv_norm(r"\.layers(\.\d\.\w+)", r"\1.conv", r"\1.bn"),
    ],
    "resnet18": _RESNET_RULES,
    "resnet50": _RESNET_RULES,
    "dinov2-small": [
        ("^patch_", "embeddings.patch_embeddings.projection."),
        ("^(cls_token|position_embeddings)", r"embeddings.\1"),
        ("^blocks", "encoder.layer"),
        ("(query|key|value)", r"attention.attention.\1"),
        ("output", "attention.output.dense"),
        (r"(fc\d)", r"mlp.\1"),
        (r"(layer_scale\d)", r"\1.lambda1"),
    ],
}
DECODER_RULES: dict[str, Rules] = {
    "baseline": [("^out", "feature_decoder.conv5")],
    "dilated": [(r"^body\.layers\.(\d)", lambda match: f"b{int(match[1]) + 1}"), ("^", "decoder.")],
    "unet": [
        (r"^downs\.(\d)", lambda match: f"down{int(match[1]) + 1}.maxpool_conv.1"),
        (r"^ups\.(\d)", lambda match: f"up{int(match[1]) + 1}"),
        ("block", "conv"),
        *_map_conv_norm(r"layers\.0", "double_conv.0", "double_conv.1"),
        *_map_conv_norm(r"layers\.1", "double_conv.3", "double_conv.4"),
        ("^out", "outc.conv"),
        ("^", "unet."),
    ],
}


def get_torch_keys(config: ModelConfig, part: str) -> dict[str, str]:
    """Returns the state-dictionary key of each weight name of `part`, which is "backbone" or "decoder"."""
    rules = BACKBONE_RULES[config.backbone] if part == "backbone" else DECODER_RULES[config.decoder]
    names = {}
    for name in get_functional_model(config).shapes:
        if name.startswith(part):
            renamed = name.partition(".")[2]
            for pattern, replacement in rules:
                renamed = re.sub(pattern, replacement, renamed)
            layer, _, leaf = renamed.rpartition(".")
            names[name] = f"{layer}.{LEAF_NAMES.get(leaf, leaf)}"
    return names


def get_torch_axes(name: str, rank: int) -> tuple[int, ...]:
    """Returns the axis permutation from the Flax layout of the weight `name` to PyTorch's."""
    if not name.endswith("kernel"):
        return tuple(range(rank))
    if rank == 2:
        return 1, 0
    return (2, 3, 0, 1) if name.endswith(".up.kernel") else (3, 2, 0, 1)


def import_weights(
    source: object, tensors: Mapping[str, np.ndarray], config: ModelConfig, part: str
) -> dict[str, np.ndarray]:
    """Returns the Flax weights of `part` from the state dictionary `tensors`, ignoring extra keys.

    Raises:
        JaxcountError: A tensor is missing, has the wrong shape or is not finite. The message starts with `source`.
    """
    shapes, weights, errors = get_functional_model(config).shapes, {}, []
    for name, key in get_torch_keys(config, part).items():
        axes = get_torch_axes(name, len(shapes[name]))
        expected_shape = tuple(shapes[name][axis] for axis in axes)
        if key not in tensors:
            errors.append(f"{key} is missing")
        elif tensors[key].shape != expected_shape:
            errors.append(f"{key} has the shape {tensors[key].shape}, not {expected_shape}")
        elif not np.isfinite(tensors[key]).all():
            errors.append(f"{key} contains non-finite values")
        else:
            weights[name] = np.ascontiguousarray(tensors[key].transpose(np.argsort(axes).tolist()))
    if errors:
        suffix = f"; and {len(errors) - 8} more" if len(errors) > 8 else ""
        raise JaxcountError(f"{source}: {'; '.join(errors[:8])}{suffix}")
    return weights
