"""Each collective's result and bandwidth, inside a host and between hosts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import jshard
from jshard.hardware.costs import collective_time
from jshard.hardware.timing import after, seconds_per_call
from jshard.hardware.topology import devices_per_host
from jshard.scripts.check.common import MEASURE_THEM, Outcome, Setup, devices_named, not_tested
from jshard.utils.runtime import processes

ADVICE = (
    "Run it with NCCL_DEBUG=INFO to see which links NCCL takes, and compare nvidia-smi topo -m. "
    "Inside a host try NCCL_P2P_DISABLE=1, and give a container --ipc=host. Between hosts set "
    "NCCL_SOCKET_IFNAME and NCCL_IB_HCA."
)
_SCOPES = {"local": "inside a host", "hosts": "between hosts"}
_CPU_BYTES, _GPU_BYTES = 2**18, 2**27
# A profile's links are those of rings. A direct send is several times slower even on sound links.
_RINGS, _LEAST_SHARE = ("all-reduce", "all-gather", "reduce-scatter"), 0.2
# Odd, so that no two places and no two ranks have the same number.
_BY_PLACE, _BY_RANK = np.uint32(2_654_435_761), np.uint32(40_503)


def _to_next(x: jax.Array, axis: str) -> jax.Array:
    count = jax.lax.axis_size(axis)
    return jax.lax.ppermute(x, axis, [(i, (i + 1) % count) for i in range(count)])


COLLECTIVES: dict[str, Callable[[jax.Array, str], jax.Array]] = {
    "all-reduce": jax.lax.psum,
    "all-gather": lambda x, axis: jax.lax.all_gather(x, axis, tiled=True),
    "reduce-scatter": lambda x, axis: jax.lax.psum_scatter(x, axis, tiled=True),
    "all-to-all": lambda x, axis: jax.lax.all_to_all(x, axis, 0, 0, tiled=True),
    "collective-permute": _to_next,
}


def check(setup: Setup) -> Outcome:
    if len(setup.devices) == 1:
        return not_tested("there is only one device.")
    mesh, size = hosts_mesh(setup), _CPU_BYTES if setup.is_cpu else _GPU_BYTES
    axes = [axis for axis in _SCOPES if mesh.shape[axis] > 1]
    for axis in axes:
        for kind, ids in _wrong_devices(mesh, axis, size).items():
            return Outcome(False, f"The {kind} {_SCOPES[axis]} is wrong on {devices_named(ids)}.")

    rates: dict[str, dict[str, float]] = {_SCOPES[axis]: {} for axis in axes}
    slow = []
    for axis, kind in ((axis, kind) for axis in axes for kind in COLLECTIVES):
        ranks = np.arange(mesh.size).reshape(mesh.devices.shape)
        hardware = setup.hardware or jshard.HARDWARE["h100"]
        cost = collective_time(hardware, kind, ranks if axis == "local" else ranks.T, size)
        seconds = _seconds(mesh, axis, kind, size)
        rates[_SCOPES[axis]][kind] = cost.received / seconds
        if setup.hardware and kind in _RINGS and cost.seconds < _LEAST_SHARE * seconds:
            slow.append(
                f"The {kind} {_SCOPES[axis]} reaches {_gb(cost.received / seconds)} GB/s, where "
                f"the {hardware.name}'s profile has {_gb(cost.received / cost.seconds)}."
            )
    figures = {"bytes": size, "bus_bandwidth": rates}
    if slow:
        return Outcome(False, f"{slow[0]} {MEASURE_THEM}", figures)
    listed = "; ".join(
        f"{scope}, " + ", ".join(f"{kind} {_gb(rate)}" for kind, rate in found.items())
        for scope, found in rates.items()
    )
    unjudged = "" if setup.hardware else " There is no profile to compare that with."
    return Outcome(True, f"All are right. Measured GB/s {listed}.{unjudged}", figures)


def hosts_mesh(setup: Setup) -> Mesh:
    grid = np.array(setup.devices).reshape(-1, devices_per_host(setup.devices))
    return Mesh(grid, ("hosts", "local"))


def verifier(mesh: Mesh, axis: str, size: int) -> Any:
    """A program in which each device works out alone what each collective should have given it."""
    count = mesh.shape[axis]
    part = size // 4 // count

    def held(rank: Any, place: jax.Array) -> jax.Array:
        return place * _BY_PLACE + (rank + 1) * _BY_RANK

    def summed(place: jax.Array) -> jax.Array:
        return place * _BY_PLACE * count + jnp.arange(1, count + 1, dtype="uint32").sum() * _BY_RANK

    def is_right() -> dict[str, jax.Array]:
        rank = jax.lax.axis_index(axis).astype("uint32")
        place = jnp.arange(count * part, dtype="uint32")
        expected = {
            "all-reduce": summed(place),
            "all-gather": held(place // part, place % part),
            "reduce-scatter": summed(rank * part + place[:part]),
            "all-to-all": held(place // part, rank * part + place % part),
            "collective-permute": held((rank + count - 1) % count, place),
        }
        x = jax.lax.optimization_barrier(held(rank, place))
        found = {
            kind: run(x[:part] if kind == "all-gather" else x, axis)
            for kind, run in COLLECTIVES.items()
        }
        return {kind: jnp.all(y == expected[kind], keepdims=True) for kind, y in found.items()}

    spec = jax.P(mesh.axis_names)
    program = jax.shard_map(is_right, mesh=mesh, in_specs=(), out_specs=spec)
    return jax.jit(program, out_shardings=jax.NamedSharding(mesh, spec))


def timed_call(kind: str, axis: str, x: jax.Array, _: jax.Array) -> jax.Array:
    return after(x, COLLECTIVES[kind](x, axis))


def _wrong_devices(mesh: Mesh, axis: str, size: int) -> dict[str, list[int]]:
    own = {
        kind: [
            shard.device.id for shard in x.addressable_shards if not np.all(np.array(shard.data))
        ]
        for kind, x in verifier(mesh, axis, size)().items()
    }
    found = processes.gather(own)
    return {kind: ids for kind in own if (ids := [i for each in found for i in each[kind]])}


def _seconds(mesh: Mesh, axis: str, kind: str, size: int) -> float:
    count = mesh.shape[axis]
    length = size // 4 // count * (1 if kind == "all-gather" else count)
    call = functools.partial(timed_call, kind, axis)
    return seconds_per_call(call, mesh, (length,), jnp.float32, calls=2)


def _gb(rate: float) -> str:
    return f"{rate / 1e9:.3g}"
