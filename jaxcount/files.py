"""Atomic, durable writes and directory locks."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxcount.errors import JaxcountError

STAGING_PREFIX = ".partial-"
STAGING_NAME = re.compile(rf"{re.escape(STAGING_PREFIX)}[a-z0-9_]{{8}}")
"""Matches the names that `tempfile` generates from the prefix."""
LOCK = ".lock"


class WriteError(JaxcountError, OSError):
    """`path` could not be written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: cannot be written ({cause})")
        self.path, self.cause = path, cause


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Converts an `OSError`, which names a temporary file or none, to a `WriteError` that names `path`."""
    try:
        yield
    except (WriteError, BrokenPipeError):
        raise
    except OSError as error:
        raise WriteError(path, error.strerror or str(error)) from error


@contextmanager
def write_atomically(destination: Path, reported_path: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, then syncs it and renames it to `destination`.

    Raises:
        WriteError: Names `reported_path` (by default `destination`) or a file in it. `destination` is unchanged.
    """
    reported_path = reported_path or destination
    with wrap_write_errors(reported_path):
        make_directories(destination.parent)
        with tempfile.TemporaryDirectory(
            prefix=STAGING_PREFIX, dir=destination.parent, ignore_cleanup_errors=True
        ) as staging:
            path = Path(staging).resolve() / destination.name
            try:
                yield path
            except WriteError as error:
                if not error.path.is_relative_to(path):
                    raise
                raise WriteError(reported_path / error.path.relative_to(path), error.cause) from error
            sync_tree(path)
            path.replace(destination)
        sync_path(destination.parent)


@contextmanager
def lock_directory(directory: Path, conflict_message: str) -> Iterator[None]:
    """Creates and locks `directory`, or raises `conflict_message` if another process holds the lock."""
    from filelock import FileLock, Timeout

    with wrap_write_errors(directory):
        make_directories(directory)
        try:
            lock = FileLock(directory / LOCK).acquire(blocking=False)
        except Timeout:
            raise JaxcountError(f"{directory}: {conflict_message}") from None
    try:
        with lock:
            remove_temporary_files(directory)
            yield
    finally:
        (directory / LOCK).unlink(missing_ok=True)


def write_text(destination: Path, text: str) -> None:
    with write_atomically(destination) as path:
        path.write_text(text, encoding="utf-8")


def make_directories(path: Path) -> None:
    """Creates `path` and its missing parents, and syncs their directory entries."""
    missing = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for directory in missing:
        sync_path(directory.parent)


def sync_path(path: Path) -> None:
    """Flushes a file's contents, or a directory's entries, to the storage device."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a directory.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # The file system does not implement fsync.
            raise
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    """Syncs a file, or a directory and everything in it."""
    for child in path.iterdir() if path.is_dir() else ():
        sync_tree(child)
    sync_path(path)


def remove_atomically(path: Path) -> None:
    """Unlinks a file or directory tree atomically. It needs no free space."""
    if path.exists():
        hidden = path.rename(path.with_name(STAGING_PREFIX + os.urandom(4).hex()))
        sync_path(path.parent)
        _delete_tree(hidden)


def remove_temporary_files(directory: Path) -> None:
    """Deletes the incomplete writes of a killed process."""
    for path in directory.glob(f"{STAGING_PREFIX}*"):
        if STAGING_NAME.fullmatch(path.name):
            _delete_tree(path)


def list_contents(directory: Path) -> list[Path]:
    """Returns the entries of `directory`, except its lock and incomplete writes."""
    return [path for path in directory.iterdir() if not STAGING_NAME.fullmatch(path.name) and path.name != LOCK]


def _delete_tree(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
