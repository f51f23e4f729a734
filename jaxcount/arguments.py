"""Validation of the arguments of public functions. Each check raises `JaxcountError` and names the parameter."""

import math
import numbers
import os
import reprlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from jaxcount.errors import JaxcountError

type PathLike = str | os.PathLike[str]


def build_argument_error(name: str, expected: str, value: object) -> JaxcountError:
    return JaxcountError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def parse_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not isinstance(text := os.fspath(value), str) or "\0" in text:
        raise build_argument_error(name, "a path", value)
    return Path(text)


def parse_optional_path(name: str, value: Any) -> Path | None:
    return None if value is None else parse_path(name, value)


def parse_sources(name: str, value: Any) -> list[PathLike]:
    """Returns one path or an iterable of paths as a list. Strings stay strings, because they may name a dataset."""
    sources = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not sources:
        raise build_argument_error(name, "one or more paths", value)
    for source in sources:
        parse_path(name, source)
    return sources


def parse_positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise build_argument_error(name, "a positive number", value)
    return float(value)


def parse_scale(value: Any) -> float | None:
    return None if value is None else parse_positive_number("scale", value)


def parse_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise build_argument_error(name, f"an integer of at least {minimum}", value)
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Accepts None, which selects the default, or one of `choices`."""
    if value is not None and not (isinstance(value, str) and value in choices):
        raise build_argument_error(name, " or ".join(map(repr, choices)), value)


def check_booleans(**values: Any) -> None:
    """Rejects other types, because a truthy string such as `overwrite="no"` would replace a file."""
    for name, value in values.items():
        if not isinstance(value, bool):
            raise build_argument_error(name, "True or False", value)
