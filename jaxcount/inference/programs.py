"""A disk cache of traced forward passes, beside JAX's compilation cache.

The compilation cache avoids compiling but not tracing. With both, a command neither traces nor imports Flax.
"""

import contextlib
import hashlib
import json
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxcount import files
from jaxcount.config.model import Extents, ModelConfig
from jaxcount.runtime import platform

Stage = Literal["forward", "encode", "decode"]

_tracing_lock = threading.Lock()


class ModelSpec(NamedTuple):
    """The shape of each of one member's variables, and the network's tiling constraints."""

    shapes: dict[str, list[int]]
    extents: Extents


@cache
def get_model_spec(model: ModelConfig) -> ModelSpec:
    def serialize_spec() -> bytes:
        from jaxcount.models.functional_model import get_functional_model

        return json.dumps([get_functional_model(model).shapes, get_functional_model(model).extents]).encode()

    shapes, extents = json.loads(_load_or_build(model, "spec", serialize_spec))
    return ModelSpec(shapes, Extents(*extents))


def get_program(
    stage: Stage, model: ModelConfig, precision: platform.Precision, member_count: int, shape: tuple[int, ...]
) -> Callable:
    """Returns the jitted `stage` of the forward pass for pixels of `shape`. It runs on any local device."""
    with _tracing_lock:
        return _load_program(stage, model, precision, member_count, shape)


@cache
def _load_program(
    stage: Stage, model: ModelConfig, precision: platform.Precision, member_count: int, shape: tuple[int, ...]
) -> Callable:
    def export_stage() -> bytes:
        from jaxcount.inference.forward import decode_window, encode_frame, run_forward_pass

        functions: dict[Stage, Callable] = {
            "forward": run_forward_pass,
            "encode": encode_frame,
            "decode": decode_window,
        }
        shapes = get_model_spec(model).shapes
        weights = {name: jax.ShapeDtypeStruct((member_count, *shapes[name]), np.float32) for name in shapes}
        inputs: Any = jax.ShapeDtypeStruct(shape, np.uint8)
        box = [] if stage == "encode" else [np.zeros((2, 2), np.int32)]
        if stage == "decode":
            inputs = [jax.eval_shape(partial(encode_frame, model, precision), weights, inputs)] * model.frames
        export = jax.export.export(jax.jit(partial(functions[stage], model, precision)))
        return bytes(export(weights, inputs, *box).serialize())

    with platform.use_lowerings(precision):
        key = stage, precision, member_count, shape, jax.default_backend(), platform.uses_bfloat16_matmul()
    return jax.jit(jax.export.deserialize(bytearray(_load_or_build(model, key, export_stage))).call)


def _load_or_build(model: ModelConfig, key: Any, build: Callable[[], bytes]) -> bytes:
    """Returns `build()`, from the disk cache unless `model` has plugin code, whose changes cannot be detected."""
    directory = Path(jax.config.values["jax_compilation_cache_dir"] or "")
    if model.plugin_names or not (directory.is_absolute() and jax.config.values["jax_enable_compilation_cache"]):
        return build()
    path = directory / "programs" / hashlib.sha256(f"{_compute_code_version()} {model!r} {key!r}".encode()).hexdigest()
    with contextlib.suppress(OSError):
        return path.read_bytes()
    contents = build()
    with contextlib.suppress(OSError), files.write_atomically(path) as staging:
        staging.write_bytes(contents)
    return contents


@cache
def _compute_code_version() -> str:
    """Hashes the whole package, so that no list of the modules that a trace depends on can become stale."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return f"{hashlib.sha256(code).hexdigest()} {jax.__version__} {version('flax')}"
