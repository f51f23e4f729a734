"""Shards the ensemble and the batch over devices, and splits them into microbatches that fit one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcount.errors import JaxcountError
from jaxcount.runtime import hosts, platform

MEMBER_AXIS, BATCH_AXIS = "member", "batch"


class ShardingPlan(NamedTuple):
    mesh: Mesh
    microbatch_size: int
    members_per_microbatch: int

    def shard_members(self, members: Any) -> Any:
        """Shards a pytree of arrays along its leading ensemble axis."""
        return self._put_on_devices(members, P(MEMBER_AXIS))

    def replicate_data(self, data: Any) -> Any:
        """Copies a pytree of arrays to every device."""
        return self._put_on_devices(data, P())

    def gather_members(self, members: Any) -> Any:
        """Gathers sharded arrays as NumPy arrays. Every host must call it."""
        if jax.process_count() > 1:
            jax.block_until_ready(members)
            hosts.all_gather_json()
            members = _replicate_arrays(self.mesh, members)
        return jax.device_get(members)

    def map_devices(self, function: Callable[..., Any], members: Any, *shared: Any) -> Any:
        """Calls `function(local_members, *shared)` on each device. Its results must have a leading ensemble axis."""
        specs = P(MEMBER_AXIS), *[P()] * len(shared)
        sharded = jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=P(MEMBER_AXIS), check_vma=False)
        return sharded(members, *shared)

    def _put_on_devices(self, tree: Any, spec: P) -> Any:
        # `jax.device_put` would first send every host's copy to all the others, to compare them.
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), jax.device_get(tree)
        )


def plan_sharding(member_count: int, batch_size: int, pixels_per_example: int) -> ShardingPlan:
    """Uses the most devices that divide the members and the batch evenly, and equally many on each host."""
    host_count = jax.process_count()
    if member_count * batch_size % host_count:
        raise JaxcountError(
            f"seeds x batch_size ({member_count} x {batch_size}) must be a multiple of the {host_count} hosts"
        )
    grids = [
        (m, b) for m in _list_divisors(member_count) for b in _list_divisors(batch_size) if m * b % host_count == 0
    ]
    # Ties favor sharding the members, which needs no communication.
    member_shards, batch_shards = max(
        (grid for grid in grids if math.prod(grid) <= jax.device_count()), key=lambda grid: (math.prod(grid), grid[0])
    )
    devices = [jax.local_devices(host)[: member_shards * batch_shards // host_count] for host in range(host_count)]
    mesh = Mesh(np.reshape(devices, (member_shards, batch_shards)), (MEMBER_AXIS, BATCH_AXIS))
    max_examples = min(hosts.all_gather_json(platform.get_max_microbatch_pixels())) // pixels_per_example
    size = _find_largest_divisor(batch_size // batch_shards, max_examples)
    return ShardingPlan(mesh, size, _find_largest_divisor(member_count // member_shards, max_examples // size))


@partial(jax.jit, static_argnums=0)
def _replicate_arrays(mesh: Mesh, tree: Any) -> Any:
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, P()))


def _list_divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _find_largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in _list_divisors(number) if divisor <= max(1, limit))
