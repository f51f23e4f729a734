"""Runs an ensemble on the local devices: maps pixels to uncalibrated densities, tile by tile."""

import itertools
import math
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcount.config.model import ModelConfig, Weights
from jaxcount.inference.programs import Stage, get_model_spec, get_program
from jaxcount.inference.tiling import Span, plan_tiles, round_up, split_across_devices
from jaxcount.runs.manifest import PreprocessingConfig
from jaxcount.runtime.devices import get_worker_devices, replicate_to_workers
from jaxcount.runtime.platform import Precision


class EnsembleOutput(NamedTuple):
    """Uncalibrated output for one image or tile.

    Attributes:
        maps: Densities of shape (members, classes, rows, columns) in the cells that overlap the image.
        stride: Side of a cell, in pixels at the working resolution.
        mean_features: Spatial mean of the first member's coarsest features, of shape (channels,).
    """

    maps: np.ndarray
    stride: int
    mean_features: np.ndarray


class Frame:
    """(height, width, 3) uint8 pixels at the working resolution, with a cache of their backbone features."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self._features: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get_features(self, key: Hashable, encode: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._features:
                self._features[key] = encode()
            return self._features[key]


class Engine:
    """Dispatches each tile and flip to the next idle device. Thread-safe."""

    def __init__(self, model: ModelConfig, weights: Weights, precision: Precision) -> None:
        self._model, self._precision = model, precision
        names, self.extents = get_model_spec(model)
        self.devices = get_worker_devices()
        weights = {name: np.asarray(weights[name], np.float32) for name in names}
        self._member_count = len(next(iter(weights.values())))
        # Last in, first out, so that sequential calls reuse one device and its compiled code.
        self._idle_workers: queue.LifoQueue[tuple[Any, Weights]] = queue.LifoQueue()
        for worker in reversed(replicate_to_workers(weights)):
            self._idle_workers.put(worker)

    def run(self, window: Sequence[Frame], view: PreprocessingConfig, use_all_devices: bool) -> EnsembleOutput:
        """Returns the output for the central frame of `window`, averaged over flips.

        Args:
            use_all_devices: Whether to split a tile across devices, which helps only if no other image is queued.
        """
        size, flips = window[0].pixels.shape[:2], (False, True) if view.flip else (False,)
        rows, columns, padded_size = plan_tiles(size, view, self.extents)
        jobs = list(itertools.product(rows, columns, flips))
        devices_per_job = max(1, len(self.devices) // len(jobs)) if use_all_devices else 1

        def run_job(job: tuple[Span, Span, bool]) -> EnsembleOutput:
            row, column, is_flipped = job
            output = self._run_tile(
                window, (row.input_range, column.input_range), padded_size, is_flipped, devices_per_job
            )
            return output._replace(maps=output.maps[..., row.get_cells(output.stride), column.get_cells(output.stride)])

        # While other images occupy the devices, a thread for each flip only adds overhead.
        outputs = _map_in_threads(run_job, jobs, len(self.devices) if use_all_devices or len(jobs) > len(flips) else 1)
        tiles = list(itertools.batched(outputs, len(flips)))
        tile_maps = [np.mean([output.maps for output in tile], axis=0) for tile in tiles]
        maps, stride = np.block(list(map(list, itertools.batched(tile_maps, len(columns))))), outputs[0].stride
        mean_features = np.mean([tile[0].mean_features for tile in tiles], axis=0)
        row_count, column_count = (math.ceil(side / stride) for side in size)
        return EnsembleOutput(maps[..., :row_count, :column_count], stride, mean_features)

    def _run_tile(
        self,
        window: Sequence[Frame],
        crop: tuple[slice, slice],
        padded_size: tuple[int, int],
        is_flipped: bool,
        device_count: int,
    ) -> EnsembleOutput:
        height, width = (round_up(side, self.extents.multiple) for side in window[0].pixels[crop].shape[:2])

        def get_pixels(frame: Frame, shard: Span) -> np.ndarray:
            tile, canvas = frame.pixels[crop], np.zeros((*padded_size, 3), np.uint8)
            target = canvas[:height, :width][:, :: -1 if is_flipped else 1][: len(tile), : tile.shape[1]]
            if is_flipped:
                for channel in range(3):  # NumPy flips one channel at a time much faster.
                    target[..., channel] = tile[..., channel]
            else:
                target[...] = tile
            return canvas[:, shard.input_range]

        def run_shard(shard: Span) -> EnsembleOutput:
            columns = np.clip([shard.output_range.start, shard.output_range.stop], 0, width) - shard.input_range.start
            box = np.array([(0, height), columns], np.int32)
            cache_key = crop[0].start, crop[1].start, is_flipped, shard.input_range.start, shard.input_range.stop
            run_stage = partial(
                self._run_stage, shape=(padded_size[0], shard.input_range.stop - shard.input_range.start, 3)
            )

            def get_features(frame: Frame) -> Any:
                return frame.get_features(cache_key, lambda: run_stage("encode", get_pixels(frame, shard)))

            if len(window) == 1:
                maps, feature_sum = jax.device_get(run_stage("forward", get_pixels(window[0], shard), box))
            else:
                # The newest frame is encoded first, because earlier windows are encoding the others.
                features = list(map(get_features, window[::-1]))[::-1]
                maps, feature_sum = jax.device_get(run_stage("decode", features, box))
            stride = padded_size[0] // maps.shape[2]
            return EnsembleOutput(maps[..., shard.get_cells(stride)], stride, feature_sum / (height * width))

        shards = split_across_devices(padded_size[1], device_count, self.extents)
        shard_maps, (stride, *_), features = zip(*_map_in_threads(run_shard, shards, device_count), strict=True)
        maps = np.concatenate(shard_maps, -1)[..., : height // stride, : width // stride]
        return EnsembleOutput(maps[..., ::-1] if is_flipped else maps, stride, np.sum(features, 0))

    def _run_stage(self, stage: Stage, *arguments: Any, shape: tuple[int, ...]) -> Any:
        function = get_program(stage, self._model, self._precision, self._member_count, shape)
        device, weights = self._idle_workers.get()
        try:
            if stage == "decode":  # Other devices may have encoded the frames.
                arguments = jax.device_put(arguments, device)
            return jax.block_until_ready(function(weights, *arguments))
        finally:
            self._idle_workers.put((device, weights))


def _map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], thread_count: int
) -> list[Result]:
    if min(len(jobs), thread_count) == 1:
        return list(map(function, jobs))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, jobs))
