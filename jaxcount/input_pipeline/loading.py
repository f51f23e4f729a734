"""Loads the training data onto the devices: whole, or as a cycle of shards of one shape."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from jaxcount.config.training import TrainConfig
from jaxcount.data import Sample
from jaxcount.input_pipeline.geometry import TrainGeometry
from jaxcount.input_pipeline.packing import BufferSizes, PackedDataset, list_context_frames, pack_samples

log = logging.getLogger(__name__)

# Independent of the machine's memory, because a run must sample the same crops wherever it is resumed.
MAX_RESIDENT_BYTES = 2**31
"""The largest packed dataset that stays on the device as one shard."""
SHARD_BYTES = 2**29


class ShardSchedule(NamedTuple):
    """Maps a step to a shard load. It depends only on the total step count, so a resumed run reads the same data."""

    example_count: int
    """The number of examples in all shards."""
    shard_count: int = 1
    steps_per_shard_epoch: float = 1
    """The steps that sample each example of a shard once."""
    amortization_steps: float = 1
    """The steps that amortize the loading of a shard."""

    def count_loads(self, total_steps: int) -> int:
        """Returns whole cycles, which weight all examples equally, unless the run is shorter than an epoch."""
        if self.shard_count == 1:
            return 1
        cycle_count = max(1, round(total_steps / (self.shard_count * self.amortization_steps)))
        return min(cycle_count * self.shard_count, math.ceil(total_steps / max(1, self.steps_per_shard_epoch)))

    def locate_step(self, step: int, total_steps: int) -> tuple[int, int]:
        """Returns the index of the load that `step` reads, and the first step of the next load."""
        load_count = self.count_loads(total_steps)
        load_index = step * load_count // total_steps
        return load_index, -(-(load_index + 1) * total_steps // load_count)


class DataLoader:
    """Holds the current shard in `data`, and prefetches the next in a thread."""

    def __init__(self, load_shard: Callable[[int], Any], schedule: ShardSchedule) -> None:
        """`load_shard` maps a load index to data on the devices."""
        start_time = time.monotonic()
        self._load_shard, self.schedule = load_shard, schedule
        self._load_index, self.data = 0, load_shard(0)
        self.load_seconds = time.monotonic() - start_time
        self._prefetched: dict[int, Future[Any]] = {}

    def select_shard(self, step: int, total_steps: int) -> int:
        """Sets `data` to the shard of `step`, and returns the first step that needs another shard."""
        index, stop_step = self.schedule.locate_step(step, total_steps)
        if index != self._load_index:
            self.data = None  # Freed first, so that at most two shards are in memory.
            self.data = self._prefetched.pop(index).result() if index in self._prefetched else self._load_shard(index)
            self._load_index = index
        if stop_step < total_steps and index + 1 not in self._prefetched:
            executor = ThreadPoolExecutor(1)
            self._prefetched = {index + 1: executor.submit(self._load_shard, index + 1)}
            executor.shutdown(wait=False)
        return stop_step

    def iterate_shards(self) -> Iterator[Any]:
        """Yields the shards of the first cycle, which together hold every example."""
        for index in range(self.schedule.shard_count):
            yield self.data if index == self._load_index else self._load_shard(index)


class ShardedDataset:
    """Assigns samples to shards, and packs them."""

    def __init__(self, samples: Sequence[Sample], geometry: TrainGeometry, config: TrainConfig) -> None:
        self._samples, self._geometry, self._config = samples, geometry, config
        self._with_points = "bayes" in config.loss_weights
        sizes = BufferSizes.from_samples(samples, geometry, self._with_points, config.class_names)
        context_pixels = sum(math.prod(geometry.get_working_size(frame)) for frame in list_context_frames(samples))
        total_bytes = 4 * int(sizes.pixels.sum() + sizes.cells.sum() + context_pixels)
        if total_bytes > MAX_RESIDENT_BYTES:  # A frame's neighbors may be in other shards, so it is packed with copies.
            sizes = sizes._replace(pixels=sizes.pixels * config.frame_span)
            total_bytes = 4 * int(sizes.pixels.sum() + sizes.cells.sum())
        min_shard_count = math.ceil(total_bytes / SHARD_BYTES) if total_bytes > MAX_RESIDENT_BYTES else 1
        self.images_per_shard = max(math.ceil(len(samples) / min_shard_count), min(2, len(samples)))
        """The number of images in each shard. Pretraining needs two."""
        shard_count = math.ceil(len(samples) / self.images_per_shard)

        # A shard takes one image from each size bucket, so the buckets' maxima bound its buffers.
        self._size_order = np.argsort(sizes.pixels, kind="stable")
        bucket_ends = np.minimum(shard_count * np.arange(1, self.images_per_shard + 1), len(samples)) - 1
        bounds = BufferSizes(*(np.maximum.accumulate(size[self._size_order])[bucket_ends] for size in sizes))
        self._buffer_sizes = bounds.compute_total() if shard_count > 1 else None

        # Decoding is amortized once the crops have covered as many pixels as were decoded.
        crop_count = sum(math.prod(sample.image.size) for sample in samples) / shard_count / math.prod(geometry.crop)
        amortization_steps = max(crop_count, self.images_per_shard) / config.batch_size
        self.schedule = ShardSchedule(
            len(samples), shard_count, self.images_per_shard / config.batch_size, amortization_steps
        )

    def get_shard_samples(self, load_index: int) -> list[Sample]:
        """Returns the samples of shard `load_index % shard_count`, reshuffled with `split_seed` after each cycle."""
        if self.schedule.shard_count == 1:
            return list(self._samples)
        cycle, shard_index = divmod(load_index, self.schedule.shard_count)
        rng = np.random.default_rng((self._config.split_seed, cycle))
        repeated = rng.choice(len(self._samples), -len(self._samples) % self.schedule.shard_count, replace=False)
        buckets = rng.permuted(np.append(self._size_order, repeated).reshape(self.images_per_shard, -1), axis=1)
        return [self._samples[index] for index in buckets[:, shard_index]]

    def create_loader(self, replicate_data: Callable[[PackedDataset], Any]) -> DataLoader:
        """Returns a loader that passes each packed shard through `replicate_data`."""
        if self.schedule.shard_count > 1:
            log.info(
                "The dataset is too large to keep decoded, so it is read in shards of %d images.", self.images_per_shard
            )
        return DataLoader(lambda load_index: replicate_data(self.pack_shard(load_index)), self.schedule)

    def pack_shard(self, load_index: int) -> PackedDataset:
        """Returns the packed shard, on the host."""
        samples, classes, with_motion = (
            self.get_shard_samples(load_index),
            self._config.class_names,
            self._config.flow_weight > 0,
        )
        return pack_samples(samples, self._geometry, self._with_points, classes, self._buffer_sizes, with_motion)
