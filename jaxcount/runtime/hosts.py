"""Collectives for multi-host training. All hosts run one program; host 0 decides what depends on a clock or a disk.

A host that blocks in a collective cannot detect another's failure. So every multi-host computation starts with an
all-gather, which delivers a failed host's error message. With one host, the collectives return their input.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcount.arguments import parse_integer
from jaxcount.errors import JaxcountError

SHUTDOWN_TIMEOUT_SECONDS = 20
"""How long an interrupted host waits for the others before all are stopped."""


class _RemoteHostError(JaxcountError):
    """An error that has already been sent to all hosts."""


def initialize_hosts(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Initializes `jax.distributed` as process `host` of `hosts`, and blocks until all have connected."""
    if coordinator is None or hosts is None or host is None:
        raise JaxcountError("training on several hosts needs all of coordinator, hosts and host")
    hosts, host = parse_integer("hosts", hosts, 1), parse_integer("host", host, 0)
    address, _, port = str(coordinator).rpartition(":")
    if not (address and port.isdecimal() and 0 < int(port) < 2**16):
        raise JaxcountError(f"the coordinator must be ADDRESS:PORT, not {coordinator}")
    if host >= hosts:
        raise JaxcountError(f"with {hosts} hosts, host must be from 0 to {hosts - 1}, not {host}")
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    jax.distributed.initialize(
        coordinator,
        hosts,
        host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,  # By default JAX binds all interfaces, without authentication.
        shutdown_timeout_seconds=SHUTDOWN_TIMEOUT_SECONDS,
    )
    if len(set(counts := [len(jax.local_devices(index)) for index in range(hosts)])) > 1:
        raise JaxcountError(
            f"the hosts have {', '.join(map(str, counts))} devices, but need the same number each. "
            "Set JAX_NUM_CPU_DEVICES or CUDA_VISIBLE_DEVICES"
        )
    with _redirect_stdout_descriptor():
        all_gather_json()


def is_primary_host() -> bool:
    """Returns whether this is host 0."""
    return jax.process_index() == 0


def all_gather_json(value: Any = None) -> list[Any]:
    """Returns the JSON-serializable `value` of every host, or raises a failed host's error."""
    if jax.process_count() == 1:
        return [value]
    messages = _gather_messages({"value": value})
    for host, message in enumerate(messages):
        if "error" in message:
            raise _RemoteHostError(f"host {host}: {message['error']}")
    return [message["value"] for message in messages]


def broadcast_json[Value](value: Value) -> Value:
    """Returns the JSON-serializable `value` of host 0."""
    return all_gather_json(value)[0]


def broadcast_arrays[Value](arrays: Value) -> Value:
    """Returns the pytree of NumPy `arrays` of host 0."""
    all_gather_json()
    received = multihost_utils.broadcast_one_to_all(arrays)
    return arrays if is_primary_host() else received


@contextmanager
def propagate_errors() -> Iterator[None]:
    """Synchronizes the hosts on exit, and raises an error of any host on all of them."""
    with _redirect_stdout_descriptor() if jax.process_count() > 1 else nullcontext():
        try:
            yield
        except Exception as error:
            if jax.process_count() > 1 and not isinstance(error, _RemoteHostError | jax.errors.JaxRuntimeError):
                _gather_messages({"error": str(error)})
            raise
        all_gather_json()


@contextmanager
def _redirect_stdout_descriptor() -> Iterator[None]:
    """Gloo logs each connection to standard output, which is reserved for results."""
    sys.stdout.flush()
    stdout_copy = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout_copy, 1)
        os.close(stdout_copy)


def _gather_messages(message: dict[str, Any]) -> list[dict[str, Any]]:
    text = json.dumps(message).encode()
    # Rounded up to a power of two, because each length is compiled separately.
    length = max(256, 1 << int(multihost_utils.process_allgather(np.int32(len(text))).max()).bit_length())
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(length), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]
