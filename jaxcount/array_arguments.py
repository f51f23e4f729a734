"""Validation of the array and PRNG key arguments of the pure functions. Unlike `arguments`, this imports JAX."""

import contextlib
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcount.arguments import build_argument_error
from jaxcount.errors import JaxcountError


def check_pixel_dtype(images: jax.Array | np.ndarray) -> None:
    if images.dtype != np.uint8 and not jnp.issubdtype(images.dtype, jnp.floating):
        raise JaxcountError(f"images must hold floats in 0..1 or uint8, not {images.dtype}")


def check_arrays(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, jax.Array | np.ndarray):
            raise build_argument_error(name, "an array", value)


def check_key(key: Any) -> None:
    is_array = isinstance(key, jax.Array | np.ndarray)
    is_typed_key = is_array and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0
    if not (is_typed_key or (is_array and key.dtype == np.uint32 and key.ndim == 1)):
        raise build_argument_error("key", "one PRNG key, such as jax.random.key(0)", key)


def parse_integers(values: Any) -> list[int]:
    """Returns an empty list unless `values` is a sequence of integers."""
    try:
        return list(map(operator.index, values))
    except TypeError:
        return []


def parse_numbers(name: str, values: Any) -> np.ndarray:
    """Returns `values` as a float array with at least one axis."""
    with contextlib.suppress(TypeError, ValueError):
        if (array := np.asarray(values, float)).ndim:
            return array
    raise build_argument_error(name, "an array of numbers that is not traced", values)
