"""Global JAX configuration, and the precision and lowering settings that depend on the platform."""

import ctypes
import importlib.util
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs

from jaxcount.errors import JaxcountError
from jaxcount.runtime import devices

Precision = Literal["fast", "float32"]

MAX_CPU_DEVICES = 8
CPU_MICROBATCH_PIXELS = 2**18
# Activations and their gradients per input pixel of the largest model, the reference U-Net, in float32.
BYTES_PER_PIXEL = 4000
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.

_tuned_lowerings = jax.make_user_context(False)  # Thread-local, and part of the key of every jit cache.


def configure_runtime() -> None:
    """Configures one CPU device per core, a persistent compilation cache, deterministic GPU operations and malloc.

    Call it before JAX initializes a backend. It keeps a device count or cache directory that the user has set.
    """
    _disable_malloc_trimming()
    flags = os.environ.get("XLA_FLAGS", "")
    if "deterministic_ops" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in flags:
        _configure_cpu_devices()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxcount"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def get_compute_dtype(precision: Precision) -> jnp.dtype:
    """Returns the activation dtype. It is float32 on a CPU, which would convert bfloat16 for every addition."""
    return jnp.dtype(jnp.bfloat16 if precision == "fast" and not _on_cpu() else jnp.float32)


@contextmanager
def use_lowerings(precision: Precision = "float32", *, tuned: bool = True) -> Iterator[None]:
    """Selects the convolution lowerings and the matmul precision of all code that is traced in the context.

    Outside it, convolution and max-pooling are stock `lax` operations, which support every JAX transformation.

    Args:
        precision: `"fast"` lets large matmuls round their operands to bfloat16 on a CPU with AVX-512 BF16.
            On a GPU, either value disables TensorFloat-32.
        tuned: Whether to use the tuned lowerings. They are several times faster to train with on a CPU, and support
            `jit`, `vmap` and first-order reverse mode only. Nest `tuned=False` for `jvp` or second derivatives.
    """
    cpu_precision = "bfloat16" if precision == "fast" and _cpu_has_bfloat16() else None
    with jax.default_matmul_precision(cpu_precision if _on_cpu() else "highest"), _tuned_lowerings(tuned):
        yield


def uses_tuned_lowering(x: jax.Array) -> bool:
    """Returns whether the tuned lowerings are enabled and apply to `x`: they need a static shape."""
    return _tuned_lowerings.value and not has_symbolic_shape(x)


def uses_bfloat16_matmul() -> bool:
    """Returns whether the matmul precision is bfloat16. XLA ignores it on a CPU, so the convolution applies it."""
    return jax.config.values["jax_default_matmul_precision"] == "bfloat16"


def has_symbolic_shape(x: jax.Array) -> bool:
    """Returns whether `x` has a symbolic dimension, as it does during ONNX export."""
    return any(map(jax.export.is_symbolic_dim, x.shape))


def get_max_microbatch_pixels() -> int:
    """Returns the maximum input pixels in one device's microbatch, summed over images and ensemble members."""
    if _on_cpu():
        return CPU_MICROBATCH_PIXELS
    return devices.get_memory_limit() // BYTES_PER_PIXEL


def allocate_aligned_zeros(length: int, dtype: type | np.dtype) -> np.ndarray:
    """Returns a 1-D array aligned to 64 bytes, which all CPU devices can share without copying."""
    values: np.ndarray = np.zeros(length + 64, dtype)
    return values[-values.ctypes.data % 64 // values.itemsize :][:length]


def _configure_cpu_devices() -> None:
    """Creates one single-threaded device per core. Intra-op threads or asynchronous dispatch cost up to a third."""
    core_count = os.process_cpu_count() or 1
    try:
        jax.config.update("jax_num_cpu_devices", min(core_count, MAX_CPU_DEVICES))
    except RuntimeError as error:
        raise JaxcountError(
            "JAX has already initialized its devices. Call jaxcount.configure() before any JAX operation; "
            "in a notebook, restart the kernel first"
        ) from error
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if core_count <= MAX_CPU_DEVICES and not importlib.util.find_spec("jax_plugins"):
        os.environ.setdefault("PJRT_NPROC", "1")  # With a GPU plugin, this would also limit the GPU's host threads.


def _disable_malloc_trimming() -> None:
    """Makes malloc reuse freed pages. XLA allocates scratch space per call; page faults cost a quarter of the time."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in {M_ARENA_MAX: 1, M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}.items():
            ctypes.CDLL(None).mallopt(option, value)


@cache
def _cpu_has_bfloat16() -> bool:
    cpuinfo_path = Path("/proc/cpuinfo")
    return cpuinfo_path.exists() and "avx512_bf16" in cpuinfo_path.read_text()


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
