"""`python -m convert.backbones`: checks each pretrained backbone against its timm or transformers reference."""

import sys
from collections.abc import Mapping

import jax
import numpy as np
import torch

from convert.parity import TOLERANCE, compute_relative_error
from jaxcount.cli.common import print_table
from jaxcount.config.model import ModelConfig
from jaxcount.conversion import pretrained
from jaxcount.conversion.naming import import_weights
from jaxcount.conversion.tensors import read_tensors
from jaxcount.models.functional_model import get_functional_model
from jaxcount.models.layers import normalize_imagenet


def load_reference_model(backbone: str) -> torch.nn.Module:
    repository = pretrained.REPOSITORIES[backbone]
    if backbone == "dinov2-small":
        import transformers

        return transformers.Dinov2Model.from_pretrained(repository).eval()
    import timm

    return timm.create_model(repository.removeprefix("timm/"), pretrained=True).eval()


def compute_feature_errors(
    backbone: str,
    reference: torch.nn.Module,
    tensors: Mapping[str, np.ndarray],
    image_size: tuple[int, int] = (224, 336),
) -> list[float]:
    """Returns the relative error of each feature map of `backbone`, imported from `tensors`, against `reference`."""
    config = ModelConfig.model_validate({"backbone": backbone})
    model = get_functional_model(config)
    zeros = {name: np.zeros(shape, np.float32) for name, shape in model.shapes.items()}
    weights = zeros | import_weights(backbone, tensors, config, "backbone")
    image = np.random.default_rng(0).random((1, *image_size, 3), np.float32)
    normalized = np.array(normalize_imagenet(jax.numpy.asarray(image)))
    pixels = torch.from_numpy(normalized).permute(0, 3, 1, 2)

    with torch.no_grad():
        if backbone == "dinov2-small":
            actual = [jax.jit(lambda w, x: model.build_network(w).backbone.encode(x))(weights, normalized)]
            expected = [reference(pixels).last_hidden_state[:, 1:].reshape(actual[0].shape)]
        else:
            actual = jax.jit(lambda w, x: model.build_network(w).backbone(x))(weights, image)
            maps = reference.forward_intermediates(pixels, indices=(1, 2, 3), intermediates_only=True)  # type: ignore[operator]
            expected = [features.permute(0, 2, 3, 1) for features in maps]
    return [compute_relative_error(result, target.numpy()) for result, target in zip(actual, expected, strict=True)]


def main() -> int:
    errors = {
        name: max(
            compute_feature_errors(
                name, load_reference_model(name), read_tensors(pretrained.fetch_backbone_weights(name))
            )
        )
        for name in pretrained.REPOSITORIES
    }
    print_table(["backbone", "relative error"], ([name, f"{error:.1e}"] for name, error in errors.items()))
    return 0 if all(error < TOLERANCE for error in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
