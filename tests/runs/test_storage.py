"""Damaged weight files give one error, and no traceback."""

import asyncio

import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxcount.errors import LFS_POINTER_PREFIX, JaxcountError
from jaxcount.runs.storage import load_arrays, save_arrays


@pytest.fixture
def directory(tmp_path):
    save_arrays(tmp_path / "weights", {name: np.arange(3) for name in "abc"})
    return tmp_path / "weights"


def test_loading_logs_no_warning(directory, caplog):
    assert load_arrays(directory)["b"].tolist() == [0, 1, 2]
    assert not caplog.records


def test_git_lfs_pointer_in_the_weights_is_reported(directory):
    (path,) = (directory / "d").iterdir()
    path.write_bytes(LFS_POINTER_PREFIX + b"v1\n")
    with pytest.raises(JaxcountError, match=f"{path.name}: is a Git LFS pointer.*git lfs pull"):
        load_arrays(directory)


def test_failed_read_awaits_the_other_reads(directory, monkeypatch):
    completed_names = []

    async def read_arrays(self, infos, args):
        if infos[0].name == "a":
            raise ValueError("truncated")
        await asyncio.sleep(0.05)
        completed_names.extend(info.name for info in infos)
        return [np.arange(3)] * len(infos)

    monkeypatch.setattr(ocp.type_handlers.NumpyHandler, "deserialize", read_arrays)
    with pytest.raises(JaxcountError, match=r"cannot be read as saved weights \(truncated\)"):
        load_arrays(directory)
    assert sorted(completed_names) == ["b", "c"]
