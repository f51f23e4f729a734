"""Count objects in images by density estimation.

Importing this is cheap, and changes none of JAX's settings.
"""

from jaxcount.api import convert_weights, evaluate, export_run, inspect_data, load, predict, score, submit
from jaxcount.errors import JaxcountError
from jaxcount.training_api import adapt, fit, pretrain, sweep

__all__ = ["JaxcountError", "adapt", "configure", "fit", "load", "pretrain", "sweep"]
__all__ += ["convert_weights", "evaluate", "export_run", "inspect_data", "predict", "score", "submit"]
__version__ = "0.2.0"


def configure(coordinator: str | None = None, hosts: int | None = None, host: int | None = None) -> None:
    """Sets JAX's global options as the command line does: a CPU device for each core, and a compilation cache.

    Call it before JAX computes anything. On a CPU it makes training up to twice as fast.

    Args:
        coordinator: For multi-host training, the "address:port" of host 0.
        hosts: The number of hosts.
        host: The index of this host.
    """
    from jaxcount.runtime import platform

    platform.configure_runtime()
    if (coordinator, hosts, host) != (None, None, None):
        from jaxcount.runtime.hosts import initialize_hosts

        initialize_hosts(coordinator, hosts, host)
