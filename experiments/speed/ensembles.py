"""Benchmarks ensembles: several seeds, decoders on a frozen backbone, and whole training runs."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from PIL import Image

import jaxcount
from convert import torch_models
from experiments.speed import workloads
from experiments.speed.models import CONTEST_MODEL, DEFAULT_MODEL
from experiments.speed.timing import (
    MAX_ROUNDS,
    ON_CPU,
    Workload,
    format_duration,
    publish_timings,
    time_call,
    time_workloads,
)
from experiments.speed.workloads import DEVICE, TorchOptions, build_config, generate_images
from jaxcount import ops
from jaxcount.ops.convolution.direct import DIMENSION_NUMBERS
from jaxcount.runtime import platform
from jaxcount.training.feature_cache import FeatureCache

SIZE = (256, 256) if ON_CPU else (720, 1280)
BATCH_SIZE, SEED_COUNT, EPOCHS = 8, 3, 20
DECODERS = ("baseline", "dilated", "csrnet", "upsample")
FREEZE_TITLES = {"nothing": "PyTorch, as the notebook", "backbone": "The same, with its backbone frozen"}


def benchmark_seeds() -> None:
    pixels, rows = generate_images(BATCH_SIZE, (256, 256)), []
    for model, steps in ((CONTEST_MODEL, 1), (DEFAULT_MODEL, 8)):
        configs = {n: build_config(*model, seeds=n, batch_size=BATCH_SIZE) for n in (1, 2, 5)}
        cases = {n: workloads.build_jaxcount_training(config, pixels, steps) for n, config in configs.items()}
        times = time_workloads(cases, rounds=MAX_ROUNDS)
        rows.append(
            [" + ".join(model), format_duration(times[1] / steps), *(f"{times[n] / n / times[1]:.2f}" for n in (2, 5))]
        )
    publish_timings("seeds", ["Model", "One seed's step", "2 seeds / (2 x one)", "5 seeds / (5 x one)"], rows)
    _benchmark_lowerings()


def _benchmark_lowerings() -> None:
    """Times one layer's gradients for five seeds, with the batching rules of `ops.conv` and of `lax`."""
    shape, dtype = (2, 64, 64, 64) if ON_CPU else (8, 180, 320, 128), platform.get_compute_dtype("fast")
    x, kernel = jnp.ones((5, *shape), dtype), jnp.ones((5, 3, 3, shape[-1], shape[-1]), dtype)

    def build_workload(convolve: Callable[..., jax.Array]) -> Workload:
        program = jax.jit(jax.vmap(jax.grad(lambda x, kernel: jnp.square(convolve(x, kernel)).sum(), (0, 1))))
        return lambda: jax.block_until_ready(program(x, kernel))

    lax_conv = partial(
        lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=DIMENSION_NUMBERS
    )
    cases = {"A loop over seeds": build_workload(ops.conv), "A grouped convolution": build_workload(lax_conv)}
    with platform.use_lowerings("fast"):  # Outside this context, `ops.conv` is `lax`'s convolution.
        times = time_workloads(cases)
    publish_timings("lowerings", list(times), [list(map(format_duration, times.values()))])


def benchmark_frozen() -> None:
    """Times one batch for all twelve models. The cost of the features is amortized over `EPOCHS` epochs."""
    pixels, cache, steps = generate_images(BATCH_SIZE, SIZE), FeatureCache(), 4
    cases: dict[tuple[str, str], Workload] = {}
    for decoder in DECODERS:
        config = build_config(
            "contest", decoder, freeze="backbone", seeds=SEED_COUNT, batch_size=BATCH_SIZE, precision="float32"
        )
        cases["jaxcount", decoder] = workloads.build_jaxcount_training(config, pixels, steps, cache)
        for freeze in FREEZE_TITLES:
            torch_config = build_config("contest", decoder, freeze=freeze)
            options = TorchOptions(bf16=False, compiled=False, channels_first=True)
            cases[freeze, decoder] = workloads.build_torch_training(torch_config, pixels, 1, options)
    cases["features", ""] = lambda: workloads.build_jaxcount_training(config, pixels, steps, FeatureCache())
    times = time_workloads(cases)
    costs = {
        d: np.array([times["jaxcount", d] / steps, *(SEED_COUNT * times[freeze, d] for freeze in FREEZE_TITLES)])
        for d in DECODERS
    }
    costs["all, with the features"] = sum(costs.values(), np.array([times["features", ""] / EPOCHS, 0, 0]))
    rows = []
    for name, (jax_time, *torch_times) in costs.items():
        torch_cells = [f"{format_duration(time)} ({time / jax_time:.1f}x)" for time in torch_times]
        rows.append([name, format_duration(jax_time), *torch_cells])
    publish_timings("frozen", ["Decoder", f"{SEED_COUNT} seeds", *FREEZE_TITLES.values()], rows)


@contextmanager
def _use_empty_caches() -> Iterator[None]:
    """Uses empty JAX and Inductor compilation caches, so that repeating the benchmark does not skip compilation."""
    previous_directory = jax.config.values["jax_compilation_cache_dir"]
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=directory):
        compilation_cache.set_cache_dir(directory)
        compilation_cache.reset_cache()
        yield
    compilation_cache.set_cache_dir(previous_directory)
    compilation_cache.reset_cache()


@_use_empty_caches()
def benchmark_recipes() -> None:
    """Times whole runs, with compilation. A CPU gets fewer and smaller images than the contest's."""
    pixels = generate_images(16, (128, 192)) if ON_CPU else generate_images(100, (720, 1280))
    with tempfile.TemporaryDirectory() as temporary:
        data = Path(temporary, "data")
        for split, images in (("train", pixels), ("val", 255 - pixels[:2])):
            (data / split).mkdir(parents=True)
            for index, (image, density) in enumerate(zip(images, workloads.generate_densities(images), strict=True)):
                Image.fromarray(image).save(data / split / f"{index}.bmp")
                np.save(data / split / f"{index}.npy", density)
        # Softplus, since a ReLU can die on noise and so fail the run.
        fit = partial(jaxcount.fit, data, preset="baseline", init="random", output="softplus", precision="fast")
        starter = time_call(lambda: fit(Path(temporary, "one"))), time_call(lambda: _run_notebook_training(pixels))
        ensemble = time_call(lambda: fit(Path(temporary, "five"), seeds=5))
    config, steps = build_config("contest", "baseline"), EPOCHS * len(pixels) // BATCH_SIZE
    workload = workloads.build_torch_training(
        config, pixels[:BATCH_SIZE], steps, TorchOptions(bf16=True, compiled=True)
    )
    with workloads.enable_cudnn_autotuning():
        compiled = time_call(workload) + 4 * time_call(workload)
    pairs = {
        "The starter, against its notebook": starter,
        "Five seeds, against five compiled bf16 runs": (ensemble, compiled),
    }
    rows = [[name, *map(format_duration, pair), f"{pair[1] / pair[0]:.1f}x"] for name, pair in pairs.items()]
    publish_timings("recipes", ["Run", "jaxcount", "PyTorch", "Speedup"], rows)


def _run_notebook_training(pixels: np.ndarray) -> None:
    """Runs the official training loop, with its evaluation after each epoch, on images that are already in memory."""
    model = torch_models.build_contest_model("baseline").to(DEVICE)
    optimizer = torch_models.build_official_optimizer(model)
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).contiguous()
    targets = 100 * torch.from_numpy(workloads.generate_densities(pixels)[:, None])
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(pixels)).split(BATCH_SIZE):
            torch_models.run_official_step(model, optimizer, images[batch].to(DEVICE), targets[batch].to(DEVICE))
        with torch.no_grad():
            for batch, target in zip(images.split(BATCH_SIZE), targets.split(BATCH_SIZE), strict=True):
                (model(batch.to(DEVICE)) - target.to(DEVICE)).abs().sum().item()
