"""Times workloads in interleaved rounds, so that drift in the machine's speed biases none of them."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp

from experiments import common
from jaxcount.runtime.devices import replicate_to_workers

ON_CPU = jax.default_backend() == "cpu"
MIN_ROUNDS, MAX_ROUNDS, TIME_BUDGET_SECONDS = 2, 9, 5 if ON_CPU else 1
MIN_MEASUREMENT_SECONDS = 0.4 if ON_CPU else 0

Workload = Callable[[], object]


def time_workloads[Name](
    workloads: Mapping[Name, Workload], warm_up: bool = True, rounds: int = MIN_ROUNDS
) -> dict[Name, float]:
    """Returns each workload's minimum seconds: contention from other processes and page faults only add time."""
    if warm_up:
        for workload in workloads.values():
            workload()
    measurements: list[dict[Name, float]] = []
    deadline = time.monotonic() + TIME_BUDGET_SECONDS
    while len(measurements) < rounds or (len(measurements) < MAX_ROUNDS and time.monotonic() < deadline):
        measurements.append({name: _measure_workload(workload) for name, workload in workloads.items()})
    return {name: min(seconds[name] for seconds in measurements) for name in workloads}


def _measure_workload(workload: Workload) -> float:
    """Repeats a short workload, since the previous workload's threads busy-wait for a while after it ends."""
    times = [time_call(workload)]
    while sum(times) < MIN_MEASUREMENT_SECONDS:
        times.append(time_call(workload))
    return min(times)


def time_call(workload: Workload) -> float:
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def measure_matmul_flops(dtype: jnp.dtype) -> float:
    """Returns the machine's floating-point operations per second in large matrix multiplications."""
    side = 2048 if ON_CPU else 8192
    matrices, matmul = (
        [matrix for _, matrix in replicate_to_workers(jnp.ones((side, side), dtype))],
        jax.jit(jnp.matmul),
    )
    with ThreadPoolExecutor(len(matrices)) as pool:
        seconds = [
            time_call(lambda: jax.block_until_ready(list(pool.map(matmul, matrices, matrices)))) for _ in range(8)
        ]
    return len(matrices) * 2 * side**3 / min(seconds)


def format_duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"


def publish_timings(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Publishes a table. On a GPU its name gets a suffix, so that it does not replace the CPU's."""
    gpu_name = None if ON_CPU else jax.devices()[0].device_kind
    footnote = f"Large float32 matmuls ran at {measure_matmul_flops(jnp.dtype(jnp.float32)) / 1e9:.0f} GFLOP/s."
    common.publish_table(name if ON_CPU else f"{name}-gpu", header, rows, ("jax", "torch"), gpu_name, footnote)
