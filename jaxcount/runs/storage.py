"""Reads and writes flat dictionaries of arrays with Orbax."""

import asyncio
import errno
import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxcount import files
from jaxcount.errors import JaxcountError, reject_lfs_pointer, wrap_read_errors


class _ErrorCollectingHandler(ocp.type_handlers.NumpyHandler):
    """Awaits every array's read or write, even after one fails.

    Orbax would close its event loop at the first failure. Each pending operation then prints a traceback, and a write
    can recreate the directory after it has been deleted.
    """

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[ValueError] = []

    async def _open_and_write(self, *args: Any, **kwargs: Any) -> None:
        try:
            await super()._open_and_write(*args, **kwargs)
        except ValueError as error:
            self.errors.append(error)

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any] | None = None) -> list[np.ndarray]:
        read_arrays = super().deserialize
        reads = (read_arrays([info], args and [args[index]]) for index, info in enumerate(infos))
        arrays: list[np.ndarray] = []
        for result in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            arrays += result
        return arrays


def save_arrays(directory: Path, arrays: Mapping[str, Any]) -> None:
    # NumPy arrays carry no sharding, so they load on any devices.
    tree = {name: np.asarray(array) for name, array in arrays.items()}
    # In a worker thread, so that Ctrl-C waits for Orbax's threads before their directory is deleted.
    with files.write_atomically(directory) as path, ThreadPoolExecutor(1) as executor:
        executor.submit(_write_tree, path, tree).result()
        # Orbax records the absolute path here, which a shared run would disclose.
        (path / "commit_success.txt").write_text("Checkpoint commit was successful")


def _write_tree(path: Path, tree: Mapping[str, np.ndarray]) -> None:
    """Raises a failed write as one `OSError`, with none of Orbax's log records."""
    handler, orbax_log = _ErrorCollectingHandler(), logging.getLogger("absl")
    was_disabled, orbax_log.disabled = orbax_log.disabled, True
    try:
        with _create_checkpointer(handler) as checkpointer:
            checkpointer.save(path, tree)
    except ValueError as error:
        handler.errors.append(error)
    finally:
        orbax_log.disabled = was_disabled
    if handler.errors:
        # TensorStore raises ValueError, with the operating system's error number in the message.
        if match := re.search(r"os_error_code='(\d+)'", str(handler.errors[0])):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from handler.errors[0]
        raise OSError(errno.EIO, str(handler.errors[0]).partition("\n")[0]) from handler.errors[0]


def load_arrays(directory: Path) -> dict[str, np.ndarray]:
    try:
        with (
            wrap_read_errors(directory, "saved weights"),
            _create_checkpointer(_ErrorCollectingHandler()) as checkpointer,
        ):
            return checkpointer.restore(directory.resolve())
    except JaxcountError:
        for path in sorted(directory.rglob("*")):
            reject_lfs_pointer(path)
        raise


def _create_checkpointer(array_handler: _ErrorCollectingHandler) -> ocp.Checkpointer:
    """Returns a checkpointer for this host only. Orbax's default waits for every host to make the same call."""
    single_host = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    # No `jax.Array` is stored, but Orbax logs a warning if the registry lacks its handler.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, array_handler), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=single_host, type_handler_registry=registry)
    return ocp.Checkpointer(handler, multiprocessing_options=single_host)
