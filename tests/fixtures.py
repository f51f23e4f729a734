"""Small synthetic datasets and models that the tests share."""

import datasets
import numpy as np
import torch

from convert.torch_models import build_contest_model
from jaxcount.config.model import ModelConfig
from jaxcount.data import synthetic
from jaxcount.inference.counter import Counter
from jaxcount.input_pipeline.targets import render_sample_density
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runs.manifest import RunManifest

IMAGE_SIZE = (48, 64)
SYNTHETIC_DATASET = synthetic.generate_flock((16, 12, 6), IMAGE_SIZE)
SMALL_CONFIG = {"backbone": "tiny", "decoder": "baseline", "seeds": 2, "steps": 60, "crop": 32, "resolution": 1}


def format_flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def build_arrow_dataset(samples, *columns):
    maps = [render_sample_density(sample, IMAGE_SIZE, 4) for sample in samples]
    features = datasets.Features({"image": datasets.Image(), "density": datasets.Array2D(maps[0].shape, "float32")})
    dataset = datasets.Dataset.from_dict(
        {"image": [sample.image.source for sample in samples], "density": maps}, features
    )
    return dataset.select_columns(list(columns))


def write_contest(root, train="train", tests=("test_a", "test_b"), labels="{}_targets"):
    build_arrow_dataset(SYNTHETIC_DATASET.train, "image", "density").save_to_disk(root / train)
    for name, samples in zip(tests, (SYNTHETIC_DATASET.validation, SYNTHETIC_DATASET.test), strict=True):
        build_arrow_dataset(samples, "image").save_to_disk(root / name)
        if labels:
            build_arrow_dataset(samples, "density").save_to_disk(root / labels.format(name))
    torch.save(build_torch_model(None).state_dict(), (root / train).parent / "base.pth")
    return root


def write_points(directory, samples):
    directory.mkdir(parents=True, exist_ok=True)
    rows = ["image,x,y"]
    for index, sample in enumerate(samples):
        sample.image.source.save(directory / f"{index:02}.png")
        rows += [f"{index:02}.png,{x},{y}" for x, y in sample.points]
    (directory / "points.csv").write_text("\n".join(rows))
    return directory


def build_torch_model(decoder):
    """Returns a PyTorch contest model with variance-preserving weights and non-trivial batch-norm statistics."""
    torch.manual_seed(0)
    model = build_contest_model(decoder).eval()
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight)
                if module.out_channels == 1:
                    module.bias.fill_(1.0)
                    module.weight.mul_(0.3)
        randomize_batch_norms(model)
    return model


def randomize_batch_norms(model):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.running_var, module.weight.data):
                tensor.uniform_(0.7, 1.3)
            for tensor in (module.running_mean, module.bias.data):
                tensor.normal_(0, 0.2)


def assert_same_weights(actual, expected, tolerance=0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def build_random_counter(backbone, decoder, output="softplus", channels=1, **manifest):
    model = ModelConfig(backbone=backbone, decoder=decoder, output=output, channels=channels)
    rng, weights = np.random.default_rng(0), {}
    for name, shape in get_functional_model(model).shapes.items():
        values = rng.standard_normal((1, *shape), np.float32)
        is_gain = name.endswith(("scale", "variance"))
        weights[name] = (
            values / np.sqrt(np.prod(shape[:-1], dtype=np.float32)) if len(shape) > 1 else is_gain + values / 9
        )
    return Counter(RunManifest(status="finished", model=model, **manifest), weights)
