"""Which files of a run directory are jaxcount's, and how they are replaced in one transaction.

A new version is written and synced under a temporary name, and renamed to `COMMITTED`: that rename is the commit.
Readers prefer `COMMITTED` while it exists. Its files are then copied over the previous version, an idempotent step
that the next writer repeats after a crash, and it is removed. The directory itself and the user's files never move.
"""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from jaxcount import files
from jaxcount.errors import JaxcountError
from jaxcount.runs.manifest import (
    CHECKPOINTS,
    COMMITTED,
    MANIFEST,
    METRICS,
    PREVIEW,
    REPORT,
    SUBMISSION,
    TENSORBOARD,
    WEIGHTS,
    RunManifest,
    get_active_directory,
)
from jaxcount.runs.storage import load_arrays

log = logging.getLogger(__name__)

STATE = "state"
REPLACEMENT = ".replacement"
"""The subdirectory in which a run trains while the run that it will replace stays usable."""

_ORBAX_METADATA = "_METADATA"
_ORBAX_PATH = (
    rf"({_ORBAX_METADATA}|_CHECKPOINT_METADATA|_sharding|commit_success\.txt|array_metadatas(/process_\d+)?"
    r"|ocdbt\.process_\d+|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d(/[0-9a-f]{32})?))"
)
_OWNED_PATH = re.compile(
    rf"{WEIGHTS}(/{_ORBAX_PATH})?|{CHECKPOINTS}(/\d+(/({WEIGHTS}|{STATE})(/{_ORBAX_PATH})?)?)?"
    rf"|{TENSORBOARD}(/events\.out\.tfevents\.[^/]+\.jaxcount-\d+)?"
    + "".join(f"|{re.escape(name)}" for name in (METRICS, PREVIEW, REPORT, SUBMISSION)),
    re.ASCII,
)
"""Relative paths that belong to one version of a run, except the manifest. Every other path is the user's."""


@contextmanager
def lock_run(directory: Path, may_exist: bool, hint: str) -> Iterator[None]:
    """Creates and locks `directory`, and completes an interrupted commit.

    Args:
        may_exist: Whether `directory` may hold a run. Any other non-empty directory is refused, unmodified.
        hint: The options that set `may_exist`, for the error message.
    """
    _check_destination(directory, may_exist, hint)
    is_new = not directory.exists()
    try:
        with files.lock_directory(directory, "another process is writing this run"):
            _check_destination(directory, may_exist, hint)  # Another process may have written before the lock.
            for subdirectory in (CHECKPOINTS, REPLACEMENT, f"{REPLACEMENT}/{CHECKPOINTS}"):
                files.remove_temporary_files(directory / subdirectory)
            _install_committed(directory)
            yield
    except JaxcountError:
        # After Ctrl-C the empty directory stays, so that --resume finds this run and not an older one.
        if is_new and directory.is_dir() and not any(directory.iterdir()):
            directory.rmdir()
        raise


@contextmanager
def commit_run(directory: Path) -> Iterator[Path]:
    """Yields an empty directory, whose contents then atomically replace the run in `directory`."""
    with files.write_atomically(directory / COMMITTED, reported_path=directory) as staging:
        staging.mkdir()
        yield staging
    _install_committed(directory)


def has_final_weights(directory: Path) -> bool:
    """Whether `directory` has any Orbax file in `WEIGHTS`, which may also hold only the user's files."""
    return any(_is_owned(directory, path) for path in (directory / WEIGHTS).glob("*"))


def list_checkpoints(directory: Path) -> list[Path]:
    """Returns the complete checkpoints in ascending order of step, which is each one's name."""
    paths = (path.parents[1] for path in (directory / CHECKPOINTS).glob(f"*/{STATE}/{_ORBAX_METADATA}"))
    return sorted((path for path in paths if _is_owned(directory, path)), key=lambda path: int(path.name))


def load_weights(run: Path) -> dict[str, np.ndarray]:
    """Returns the final weights of `run` or, if it was interrupted, those of its last checkpoint."""
    directory = get_active_directory(run)
    if has_final_weights(directory):
        return load_arrays(directory / WEIGHTS)
    if not (checkpoints := list_checkpoints(directory)):
        raise JaxcountError(f"{run}: has no weights yet. Repeat its train command with --resume")
    log.warning("%s is unfinished: using its checkpoint at step %s.", run, checkpoints[-1].name)
    return load_arrays(checkpoints[-1] / WEIGHTS)


def remove_checkpoint(directory: Path, checkpoint: Path) -> None:
    (checkpoint / STATE / _ORBAX_METADATA).unlink()  # First, so that `list_checkpoints` never returns a partial one.
    _remove_owned(directory, checkpoint)


def copy_synced(source: Path, destination: Path) -> None:
    """Copies a file, or merges a directory into `destination`."""
    with files.wrap_write_errors(destination):
        if source.is_dir():
            destination.mkdir(parents=True, exist_ok=True)
            for child in source.iterdir():
                copy_synced(child, destination / child.name)
        else:
            shutil.copyfile(source, destination)
        files.sync_path(destination)


def _check_destination(directory: Path, may_exist: bool, hint: str) -> None:
    if not directory.exists() or (directory.is_dir() and not files.list_contents(directory)):
        return
    refusal = f"{directory}: already exists and is not a run that jaxcount can replace; choose another directory"
    if not (get_active_directory(directory) / MANIFEST).is_file():
        raise JaxcountError(refusal)
    try:
        RunManifest.read(directory)
    except JaxcountError as error:
        raise JaxcountError(f"{refusal}. {error}") from error
    if not may_exist:
        raise JaxcountError(f"{directory}: already holds a run. Choose another directory, or add {hint}")


def _install_committed(directory: Path) -> None:
    if (committed := get_active_directory(directory)) == directory:
        return
    with files.wrap_write_errors(directory):
        (directory / MANIFEST).unlink(missing_ok=True)
        for path in list(directory.iterdir()):
            _remove_owned(directory, path)
        copy_synced(committed, directory)
        files.remove_atomically(committed)


def _is_owned(directory: Path, path: Path) -> bool:
    return _OWNED_PATH.fullmatch(path.relative_to(directory).as_posix()) is not None


def _remove_owned(directory: Path, path: Path) -> None:
    """Deletes `path` recursively, except the user's files and their parents. Symbolic links are not followed."""
    if not _is_owned(directory, path):
        return
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    for child in list(path.iterdir()):
        _remove_owned(directory, child)
    if not any(path.iterdir()):
        path.rmdir()
