"""Benchmarks whole commands, from process start to exit."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from experiments.common import run_jaxcount
from experiments.speed.models import DEFAULT_MODEL
from experiments.speed.timing import MAX_ROUNDS, format_duration, publish_timings, time_call, time_workloads
from experiments.speed.torch_networks import TorchNetwork
from experiments.speed.workloads import build_config
from jaxcount import load
from jaxcount.data import synthetic
from jaxcount.inference.counter import Counter
from jaxcount.outputs.video import count_video, open_video_writer
from jaxcount.runs.manifest import WEIGHTS, PreprocessingConfig, RunManifest
from jaxcount.runs.storage import save_arrays
from jaxcount.training import initialization

IMAGE_SIZE, FRAME_SIZE = (720, 1280), (480, 640)
CLIP_FRAMES = (100, 1000)


def benchmark_commands() -> None:
    with (
        tempfile.TemporaryDirectory() as temporary,
        patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=f"{temporary}/cache"),
    ):
        directory = Path(temporary)
        run = _write_untrained_run(directory / "run", IMAGE_SIZE)
        rows = [*_time_startup(run, directory), *_time_mixed_sizes(run, directory), *_time_scaling(run, directory)]
    publish_timings("commands", ["Command", "Time", "Baseline", "Baseline time", "Ratio"], rows)


def benchmark_video() -> None:
    """Measures frames per second, with decoding: through Python, then by command on a short and a long clip."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        short, long = (_write_video(directory / f"{frames}.mp4", frames) for frames in CLIP_FRAMES)
        runs = {
            fusion: _write_untrained_run(directory / fusion, FRAME_SIZE, temporal=fusion)
            for fusion in ("center", "mean", "conv", "conv3d")
        }
        times = time_workloads(
            {fusion: partial(_count_frames, load(run), short) for fusion, run in runs.items()}, rounds=MAX_ROUNDS
        )
        rows = [
            [f"`{fusion}`", f"{CLIP_FRAMES[0] / time:.1f}", f"{time / times['center']:.2f}", ""]
            for fusion, time in times.items()
        ]
        for frames, clip in zip(CLIP_FRAMES, (short, long), strict=True):
            result = run_jaxcount("predict", runs["center"], clip)
            title = f"`center`, the whole command, {frames} frames"
            rows.append([title, f"{frames / result.seconds:.1f}", "", f"{result.peak_gib:.2f} GiB"])
    publish_timings("video", ["Fusion", "Frames per second", "Time relative to `center`", "Peak memory"], rows)


def _write_untrained_run(run: Path, size: tuple[int, int], **settings: str) -> Path:
    config = build_config(*DEFAULT_MODEL, **settings)
    view, training = PreprocessingConfig(photo_size=size, flip=True), {"recipe": config.model_dump(mode="json")}
    RunManifest(status="finished", model=config.model, view=view, training=training).write(run)
    save_arrays(run / WEIGHTS, initialization.init_ensemble_weights(config, "random", None))
    return run


def _write_video(path: Path, frames: int) -> Path:
    scenes, _ = synthetic.generate_clip("", 0, 25, FRAME_SIZE, np.random.default_rng(0))
    with open_video_writer(path) as write_frame:
        for index in range(frames):
            write_frame(Image.fromarray(scenes[abs(index % 48 - 24)].image.read_pixels()), index / 25)
    return path


def _count_frames(counter: Counter, clip: Path) -> None:
    for _ in count_video(counter, clip):
        pass


def _time_startup(run: Path, directory: Path) -> list[list[str]]:
    (image,) = _write_images(directory / "one", [IMAGE_SIZE]).iterdir()
    torch.save(TorchNetwork(*DEFAULT_MODEL).state_dict(), directory / "torch.pth")
    cases = {
        "help": partial(_run_module, "jaxcount", "--help"),
        "jaxcount": partial(_run_module, "jaxcount", "predict", run, image),
        "torch": partial(_run_module, "experiments.speed.torch_predict", directory / "torch.pth", image),
    }
    first, times = time_call(cases["jaxcount"]), time_workloads(cases)
    return [
        ["`--help`", format_duration(times["help"]), "", "", ""],
        _format_row("`predict` on one image, first run", first, "A PyTorch script", times["torch"]),
        _format_row("The same, second run", times["jaxcount"], "A PyTorch script", times["torch"]),
    ]


def _time_mixed_sizes(run: Path, directory: Path) -> list[list[str]]:
    """Uses images with sides from 400 to 1000 pixels, at their native resolution."""
    sizes = np.random.default_rng(0).integers(400, 1000, (50, 2))
    side = round(np.sqrt(sizes.prod(1).mean()))
    directories = (
        _write_images(directory / "mixed", [(height, width) for height, width in sizes.tolist()] * 4),
        _write_images(directory / "same", [(side, side)] * 200),
    )
    mixed, same = (partial(run_jaxcount, "predict", run, images, "--scale", 1) for images in directories)
    first = time_call(mixed), time_call(same)
    times = time_workloads({"mixed": mixed, "same": same}, warm_up=False)
    return [
        _format_row("200 images of 50 sizes, first run", first[0], f"200 of {side}x{side}", first[1]),
        _format_row("The same, second run", times["mixed"], f"200 of {side}x{side}", times["same"]),
    ]


def _time_scaling(run: Path, directory: Path) -> list[list[str]]:
    pairs = {
        ("200 images", "20 images"): ([IMAGE_SIZE] * 200, [IMAGE_SIZE] * 20),
        ("100 megapixels", "10 megapixels"): ([(10_000, 10_000)], [(3162, 3162)]),
    }
    rows = []
    for names, sizes in pairs.items():
        directories = [_write_images(directory / name, group) for name, group in zip(names, sizes, strict=True)]
        run_jaxcount("predict", run, directories[1])  # Compiles.
        large, small = (run_jaxcount("predict", run, images) for images in directories)
        labels = [
            f"{name} (peak {result.peak_gib:.2f} GiB)" for name, result in zip(names, (large, small), strict=True)
        ]
        rows.append(_format_row(labels[0], large.seconds, labels[1], small.seconds))
    return rows


def _write_images(directory: Path, sizes: list[tuple[int, int]]) -> Path:
    directory.mkdir()
    scene = synthetic.generate_flock((1, 0, 0), (256, 256)).train[0].image.read_pixels()
    for index, (height, width) in enumerate(sizes):
        tiled = np.tile(scene, (height // 256 + 1, width // 256 + 1, 1))
        Image.fromarray(tiled[:height, :width]).save(directory / f"{index}.jpg")
    return directory


def _run_module(module: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True, capture_output=True)


def _format_row(name: str, seconds: float, baseline: str, baseline_seconds: float) -> list[str]:
    ratio = seconds / baseline_seconds
    return [name, format_duration(seconds), baseline, format_duration(baseline_seconds), f"{ratio:.2f}"]
