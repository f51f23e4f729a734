import json
import logging
import os
import tempfile

import jax
import pytest
from hypothesis import settings

# Tests and their subprocesses share one compilation cache, which is separate from the user's.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", (_cache := tempfile.TemporaryDirectory()).name)
os.environ |= {
    "JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS", "cpu"),
    "HF_HUB_OFFLINE": "1",
    "JAX_NUM_CPU_DEVICES": "2",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    "PJRT_NPROC": "1",
}
# Compilation dominates the test time.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true --xla_backend_optimization_level=1")
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_enable_async_dispatch", False)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _propagate_logs():
    """Restores the propagation that `caplog` needs and that each CLI command disables."""
    logging.getLogger("jaxcount").propagate = True


@pytest.fixture
def cli(capsys):
    """Returns a function that runs a command in-process and returns its parsed JSON or, if `fails`, its error line."""
    from jaxcount.cli import main

    def run_command(*arguments, fails=False):
        capsys.readouterr()
        status = main([*map(str, arguments), "--json"])
        stdout, run_command.err = capsys.readouterr()
        assert (status != 0) == fails, run_command.err
        if fails:
            assert not stdout
            (line,) = (line for line in run_command.err.splitlines() if line.startswith("error: "))
            return line
        return json.loads(stdout)

    return run_command


@pytest.fixture(scope="session")
def contest(tmp_path_factory):
    """A synthetic dataset directory in the contest's layout."""
    from tests.fixtures import write_contest

    return write_contest(tmp_path_factory.mktemp("contest"))


@pytest.fixture(scope="session")
def run(contest, tmp_path_factory):
    """The directory of a small finished run with two ensemble members."""
    import jaxcount
    from tests.fixtures import SMALL_CONFIG

    run_directory = tmp_path_factory.mktemp("runs") / "run"
    jaxcount.fit(contest, run_directory, **SMALL_CONFIG)
    return run_directory
