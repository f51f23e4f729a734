import jax
import pytest

from jaxcount import JaxcountError
from jaxcount.runtime import hosts, platform


def test_configuring_devices_after_jax_has_initialized_them_raises_jaxcount_error(monkeypatch):
    monkeypatch.setattr(platform, "MAX_CPU_DEVICES", len(jax.devices("cpu")) + 1)
    monkeypatch.setattr("os.process_cpu_count", lambda: platform.MAX_CPU_DEVICES)
    with pytest.raises(JaxcountError, match="before any JAX operation"):
        platform._configure_cpu_devices()


def test_host_count_must_be_an_integer():
    with pytest.raises(JaxcountError, match="hosts must be an integer"):
        hosts.initialize_hosts("no port", "2", 0)
