"""A run directory during training. Every write is atomic, so a kill loses only the steps since the last checkpoint."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxcount import files
from jaxcount.config.model import Weights
from jaxcount.errors import JaxcountError, wrap_read_errors
from jaxcount.runs import transaction
from jaxcount.runs.manifest import CHECKPOINTS, MANIFEST, METRICS, SUBMISSION, TENSORBOARD, WEIGHTS, RunManifest
from jaxcount.runs.provenance import list_differences
from jaxcount.runs.storage import load_arrays, save_arrays
from jaxcount.runs.transaction import REPLACEMENT, STATE, list_checkpoints
from jaxcount.runtime import hosts

log = logging.getLogger(__name__)


class RunDirectory:
    """Checkpoints and metrics go to `path`: `root`, or its `REPLACEMENT` while `root` holds the previous run.

    With several hosts, every method that reads returns the first host's data.
    """

    def __init__(self, path: Path) -> None:
        self.root = self.path = path

    @classmethod
    @contextmanager
    def lock(cls, path: Path, may_exist: bool, hint: str = "--resume or --overwrite") -> Iterator["RunDirectory"]:
        """Locks `path` on the first host, and gives each other host a temporary directory.

        Args:
            may_exist: Whether `path` may already hold a run.
            hint: The options that set `may_exist`, for the error message.
        """
        if not hosts.is_primary_host():
            with cls.create_temporary(path) as directory:
                yield directory
            return
        with transaction.lock_run(path, may_exist, hint):
            try:
                yield cls(path)
            except JaxcountError:
                if not list_checkpoints(path / REPLACEMENT):  # It has nothing to resume from.
                    files.remove_atomically(path / REPLACEMENT)
                raise

    @staticmethod
    @contextmanager
    def create_temporary(reported_path: Path) -> Iterator["RunDirectory"]:
        """Yields a directory that stores no weights, and that error messages call `reported_path`."""
        with tempfile.TemporaryDirectory(prefix="jaxcount-") as path:
            directory = _TemporaryRunDirectory(Path(path))
            directory.root = reported_path
            yield directory

    def read_manifest(self) -> RunManifest | None:
        return _broadcast_manifest(self.path)

    def find_resumable_run(self, expected: RunManifest, overwrite: bool) -> RunManifest | None:
        """Returns the stored run that matches `expected`. An interrupted replacement takes precedence.

        Raises:
            JaxcountError: If a different run is stored and `overwrite` is false.
        """
        replacement, current = _broadcast_manifest(self.path / REPLACEMENT), self.read_manifest()
        if replacement and not list_differences(replacement, expected):
            self.path /= REPLACEMENT
            return replacement
        if current is None or not list_differences(current, expected):
            return current
        if overwrite:
            return None
        differences = list_differences(replacement or current, expected)
        raise JaxcountError(f"{self.root}: cannot be resumed by this command: {'; '.join(differences)}")

    def start_run(self, manifest: RunManifest) -> None:
        """Starts a run at step 0. An existing run in `root` is unchanged until `save_run`."""
        if (self.path / MANIFEST).exists():
            log.info("%s keeps its current run until the new one is complete.", self.root)
            self.path /= REPLACEMENT
            files.remove_atomically(self.path)
        manifest.write(self.path)

    def save_checkpoint(self, step: int, weights: Weights, state: Any) -> None:
        """Writes a checkpoint, and then removes the older ones."""
        older_checkpoints = list_checkpoints(self.path)
        with files.write_atomically(self.path / CHECKPOINTS / str(step)) as staging:
            save_arrays(staging / WEIGHTS, weights)
            save_arrays(staging / STATE, _flatten_by_path(state))
        for checkpoint in older_checkpoints:
            transaction.remove_checkpoint(self.path, checkpoint)

    def restore_checkpoint[Tree](self, initial_state: Tree) -> tuple[int, Tree]:
        """Returns the step and state of the last checkpoint, or 0 and `initial_state`."""
        step, state = 0, initial_state
        if checkpoints := list_checkpoints(self.path):
            arrays = load_arrays(checkpoints[-1] / STATE)
            with wrap_read_errors(checkpoints[-1], "this run's checkpoint"):
                step, leaves = int(checkpoints[-1].name), [arrays[name] for name in _flatten_by_path(initial_state)]
                state = jax.tree.unflatten(jax.tree.structure(initial_state), leaves)
        return hosts.broadcast_json(step), hosts.broadcast_arrays(state)

    def restore_weights(self, initial_weights: Weights) -> Weights:
        """Returns the weights of the last checkpoint, or `initial_weights`."""
        checkpoints = list_checkpoints(self.path)
        return hosts.broadcast_arrays(load_arrays(checkpoints[-1] / WEIGHTS) if checkpoints else initial_weights)

    def read_metrics(self, max_step: int) -> list[dict[str, Any]]:
        """Returns this host's rows of `METRICS` up to `max_step`."""
        path = self.path / METRICS
        with wrap_read_errors(path, "JSON Lines"):
            rows = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
            return [row for row in rows if row["step"] <= max_step]

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        files.write_text(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows))

    def save_run(
        self,
        manifest: RunManifest,
        weights: Weights,
        keep_checkpoint: bool = False,
        write_reports: Callable[[Path], None] | None = None,
    ) -> None:
        """Atomically makes this the run in `root`, unless it has failed and `root` holds an earlier result.

        Args:
            write_reports: Adds files to the given directory, which are committed with the weights.
        """
        is_replacement = self.path != self.root
        if manifest.status == "failed" and (is_replacement or transaction.has_final_weights(self.root)):
            log.warning("%s keeps its previous weights.", self.root)
        else:
            retained = [self.path / name for name in (METRICS, SUBMISSION, TENSORBOARD)]
            retained += list_checkpoints(self.path)[-1:] if keep_checkpoint else []
            with transaction.commit_run(self.root) as staging:
                save_arrays(staging / WEIGHTS, weights)
                manifest.write(staging)
                for path in filter(Path.exists, retained):
                    transaction.copy_synced(path, staging / path.relative_to(self.path))
                if write_reports:
                    write_reports(staging)
        if is_replacement:
            files.remove_atomically(self.path)
            self.path = self.root


class _TemporaryRunDirectory(RunDirectory):
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Stores nothing, because the directory is never resumed."""

    def save_run(self, *args: Any, **kwargs: Any) -> None:
        """Stores nothing, because the caller uses the result in memory."""


def _broadcast_manifest(directory: Path) -> RunManifest | None:
    stored = RunManifest.read(directory).model_dump_json() if (directory / MANIFEST).exists() else None
    return RunManifest.model_validate_json(text) if (text := hosts.broadcast_json(stored)) else None


def _flatten_by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }
