"""Benchmarks a training step and prediction for each model."""

import math
from itertools import product
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from experiments.speed import SIZES, workloads
from experiments.speed.timing import (
    ON_CPU,
    Workload,
    format_duration,
    measure_matmul_flops,
    publish_timings,
    time_workloads,
)
from experiments.speed.workloads import TorchOptions, build_config, generate_images
from jaxcount.config.model import BackboneName, DecoderName

CONTEST_MODEL, DEFAULT_MODEL = ("contest", "dilated"), ("mobilenetv4", "pyramid")
LIGHT_BACKBONES = ("mobilenetv4", "tiny")
UHD = SIZES["3840x2160"]
OPERATIONS = ("train", "predict")
TORCH_OPTIONS = [TorchOptions(bf16, compiled) for bf16 in (False, True) for compiled in (False, True)]
COLUMNS = ("float32", "fast", "Best f32 PyTorch", "Best PyTorch")


class BenchmarkCase(NamedTuple):
    model: tuple[str, str]
    operation: str
    image_count: int
    size: tuple[int, int]

    @property
    def steps(self) -> int:
        """Steps per timed call: enough for a light model's steps to outweigh the call overhead."""
        is_light = not ON_CPU or (self.model[0] in LIGHT_BACKBONES and self.size != UHD)
        return 8 if self.operation == "train" and is_light else 1

    @property
    def is_too_large(self) -> bool:
        """At 4K, one image's activations in a heavy model take PyTorch over 10 GiB."""
        is_heavy = self.model[0] not in LIGHT_BACKBONES or self.model[1] == "unet"
        return self.operation == "train" and self.size == UHD and is_heavy

    def build_jaxcount_workload(self, precision: str) -> Workload:
        config = build_config(*self.model, batch_size=self.image_count, precision=precision)
        pixels = generate_images(self.image_count, self.size)
        if self.operation == "train":
            return workloads.build_jaxcount_training(config, pixels, self.steps)
        return workloads.build_jaxcount_prediction(config, pixels)

    def build_torch_workload(self, options: TorchOptions) -> Workload:
        config, pixels = build_config(*self.model), generate_images(self.image_count, self.size)
        if self.operation == "train":
            return workloads.build_torch_training(config, pixels, self.steps, options)
        return workloads.build_torch_prediction(config, pixels, options)

    def measure_seconds(self, torch_options: list[TorchOptions]) -> tuple[float, float, float, float]:
        """Returns jaxcount's times in float32 and fast, and PyTorch's best in float32 and at any precision."""
        torch.compiler.reset()
        cases: dict[str | TorchOptions, Workload] = {
            precision: self.build_jaxcount_workload(precision) for precision in ("float32", "fast")
        }
        with workloads.enable_cudnn_autotuning():
            call_seconds = time_workloads(
                cases | {options: self.build_torch_workload(options) for options in torch_options}
            )
        times = {name: time / self.steps for name, time in call_seconds.items()}
        jax.clear_caches()
        best_float32 = min(times[options] for options in torch_options if not options.bf16)
        return times["float32"], times["fast"], best_float32, min(times[options] for options in torch_options)

    def count_flops(self) -> float:
        """Returns the floating-point operations with direct convolution, as PyTorch counts them."""
        workload = self._replace(image_count=1).build_torch_workload(TorchOptions(bf16=False, compiled=False))
        corrections = {torch.ops.aten.convolution_backward: _count_gradient_flops}
        with FlopCounterMode(display=False, custom_mapping=corrections) as counter:
            workload()
        return counter.get_total_flops() * self.image_count / self.steps


def benchmark_headline(brief: bool, sizes: list[str]) -> None:
    models, rows = {"Contest": CONTEST_MODEL, "Default": DEFAULT_MODEL}, []
    for (name, model), operation, size in product(models.items(), OPERATIONS, sizes):
        image_counts = {"256x256": 8, "1280x720": 2 if ON_CPU else 8, "3840x2160": 2 if operation == "train" else 1}
        case = BenchmarkCase(model, operation, image_counts.get(size, 2), SIZES[size])
        if not case.is_too_large:
            options = [o for o in TORCH_OPTIONS if not (brief and o.compiled and (size != "1280x720" or not o.bf16))]
            columns = _format_columns(*case.measure_seconds(options))
            rows.append([name, operation, f"{case.image_count} of {size}", *columns])
            print(*rows[-1], flush=True)
    publish_timings("headline", ["Model", "Operation", "Images", *COLUMNS], rows)


def benchmark_models(brief: bool, size: str) -> None:
    """Times the contest model, each other backbone with the default decoder, and each decoder on the default one."""
    backbones = [name for name in get_args(BackboneName) if name not in (CONTEST_MODEL[0], DEFAULT_MODEL[0])]
    pairs = [CONTEST_MODEL, *((backbone, DEFAULT_MODEL[1]) for backbone in backbones)]
    pairs += [(DEFAULT_MODEL[0], decoder) for decoder in get_args(DecoderName)]
    torch_options = [options for options in TORCH_OPTIONS if not (brief and options.compiled)]
    rate, rows = measure_matmul_flops(np.dtype(jnp.float32)), []
    for pair, operation in product(pairs, OPERATIONS):
        case = BenchmarkCase(pair, operation, 4 if size == "256x256" else 2, SIZES[size])
        if not case.is_too_large:
            seconds = case.measure_seconds(torch_options)
            utilization = case.count_flops() / seconds[0] / rate
            rows.append([" + ".join(pair), operation, *_format_columns(*seconds), f"{utilization:.0%}"])
            print(*rows[-1], flush=True)
    publish_timings(f"models-{size}", ["Model", "Operation", *COLUMNS, "Fraction of matmul rate"], rows)


def _count_gradient_flops(dy: torch.Size, x: torch.Size, kernel: torch.Size, *settings: Any, **_: Any) -> int:
    """Each gradient costs as much as the convolution. PyTorch's own formula counts a depthwise layer as dense."""
    *_others, transposed, _padding, _groups, output_mask = settings
    images, _channels, *sides = x if transposed else dy
    return 2 * images * math.prod(sides) * math.prod(kernel) * sum(output_mask[:2])


def _format_columns(float32: float, fast: float, best_float32: float, best: float) -> list[str]:
    return [
        format_duration(float32),
        format_duration(fast),
        f"{format_duration(best_float32)} ({best_float32 / float32:.2f}x, {best_float32 / fast:.2f}x)",
        f"{format_duration(best)} ({best / fast:.2f}x)",
    ]
