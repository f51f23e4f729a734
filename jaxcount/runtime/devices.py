"""Device memory limits, and the assignment of devices to worker threads."""

import contextlib
from pathlib import Path
from typing import Any

import jax
import psutil

CGROUP_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def get_memory_limit() -> int:
    """Returns one device's total memory in bytes. CPU devices share the memory of the host or container."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_bytes()))
    return min(limits)


def get_memory_per_device(device_count: int) -> int:
    """Returns the bytes available to each of `device_count` devices that run concurrently."""
    return get_memory_limit() // (device_count if jax.default_backend() == "cpu" else 1)


def get_worker_devices() -> list[Any]:
    """Returns one device per worker thread.

    With synchronous CPU dispatch, all workers share one device, which avoids compiling for each.
    """
    devices = jax.local_devices()
    is_synchronous = jax.default_backend() == "cpu" and not jax.config.values["jax_cpu_enable_async_dispatch"]
    return devices[:1] * len(devices) if is_synchronous else devices


def replicate_to_workers(arrays: Any) -> list[tuple[Any, Any]]:
    """Returns a (device, copy of the pytree `arrays` on it) pair for each worker thread."""
    copies = {device: jax.device_put(arrays, device) for device in set(get_worker_devices())}
    return [(device, copies[device]) for device in get_worker_devices()]


def has_fast_while_loop() -> bool:
    """Returns False on a GPU, where each iteration of a `while_loop` waits for the host to read its condition."""
    return jax.default_backend() != "gpu"
