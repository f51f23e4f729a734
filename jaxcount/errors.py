"""The exception for errors that the user can correct."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"


class JaxcountError(Exception):
    """Its message names the file and the cause. The command line prints it without a traceback."""


def reject_lfs_pointer(path: str | os.PathLike[str]) -> None:
    """Raises `JaxcountError` if `path` is a Git LFS pointer. Other paths, even unreadable ones, are accepted."""
    try:
        if not Path(path).is_file():
            return
        with Path(path).open("rb") as file:
            prefix = file.read(len(LFS_POINTER_PREFIX))
    except OSError:
        return
    if prefix == LFS_POINTER_PREFIX:
        raise JaxcountError(
            f"{path}: is a Git LFS pointer, not the file's content. Install Git LFS and run `git lfs pull` in the clone"
        )


@contextmanager
def wrap_read_errors(source: object, description: str) -> Iterator[None]:
    """Converts any exception to "`source`: cannot be read as `description`", since parsers raise arbitrary types."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(source, str | os.PathLike):
            reject_lfs_pointer(source)
        if isinstance(error, JaxcountError):
            raise
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0] or type(error).__name__
        raise JaxcountError(f"{source}: cannot be read as {description} ({cause})") from error
