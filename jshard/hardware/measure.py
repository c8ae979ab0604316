"""Measure a hardware profile on the devices that are attached."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh

from jshard.hardware.capabilities import has_flash_attention, lacks_bfloat16
from jshard.hardware.costs import attention_flops
from jshard.hardware.gpu import Hardware
from jshard.hardware.profiles import hardware_of, nearest_hardware
from jshard.hardware.timing import after, seconds_per_call
from jshard.hardware.topology import by_host, is_compile_only
from jshard.utils.errors import ShardingError
from jshard.utils.runtime import processes

_LATENCY_CALLS = 32


def measure_hardware(devices: Sequence[Any] | None = None) -> Hardware:
    """Time a matmul, a copy, attention and all-gathers. On many hosts, call it in every process.

    What these devices cannot show, such as the network from one host, is taken from the profile of
    their kind, or else of the card most like them.
    """
    devices = by_host(jax.devices() if devices is None else devices)
    if not devices or is_compile_only(devices[0]):
        raise ShardingError("Only attached devices can be measured. Leave out devices=.")
    known, base = hardware_of(devices[0]), nearest_hardware(devices)
    mesh = Mesh(np.array(devices).reshape(-1, base.gpus_per_host), ("hosts", "local"))
    with jax.set_mesh(None):
        rates = _rates(mesh)
    facts: dict[str, Any] = {"name": "measured", "device_kind": devices[0].device_kind, **rates}
    if known and mesh.shape["hosts"] == 1:  # These may be only some of a host's GPUs.
        facts["gpus_per_host"] = max(known.gpus_per_host, len(devices))
    if known is None:
        facts["peak_flops"] = rates["matmul_flops"] * base.peak_flops / base.matmul_flops
    if devices[0].platform == "cpu":
        facts["memory_bytes"] = psutil.virtual_memory().total // base.gpus_per_host
    if len({device.process_index for device in devices}) > 1:
        facts = processes.gather(facts)[0]  # Hosts must agree on the rates to agree on a plan.
    return dataclasses.replace(base, **facts)


def _rates(mesh: Mesh) -> dict[str, float]:
    device = mesh.devices.flat[0]
    is_cpu, is_flash = device.platform == "cpu", has_flash_attention(device)
    dtype = jnp.float16 if lacks_bfloat16(device) else jnp.bfloat16
    side, elements = (256, 2**18) if is_cpu else (8192, 2**27)
    heads = (1, 128, 2, 32) if is_cpu else (2, 4096, 16, 128) if is_flash else (1, 2048, 8, 128)
    seconds = functools.partial(seconds_per_call, mesh=mesh, dtype=dtype)

    flops = sum(attention_flops(heads, heads, causal=True, backward=x) for x in (False, True))
    attend = functools.partial(attention, implementation="cudnn" if is_flash else "xla")
    rates = {
        "matmul_flops": 2 * side**3 / seconds(matmul, shape=(side, side)),
        "memory_bandwidth": 8 * elements / seconds(copy, shape=(2 * elements,)),
        "attention_flops": flops / seconds(attend, shape=heads, calls=4),
    }
    links = {"local": ("collective_latency", "host_bandwidth")}
    # Between hosts all send at once, each by one adapter.
    links["hosts"] = "network_latency", "network_bandwidth"
    for axis, (latency, bandwidth) in links.items():
        if (count := mesh.shape[axis]) > 1:
            gather, shard = functools.partial(all_gather, axis), elements // count
            rates[latency] = seconds(gather, shape=(64,), calls=_LATENCY_CALLS)
            large = seconds(gather, shape=(shard,))
            rates[bandwidth] = 2 * shard * (count - 1) / max(large - rates[latency], large / 2)
    return rates


def matmul(x: jax.Array, y: jax.Array) -> jax.Array:
    """The scale keeps a chain of these finite. A chain of any length applies it once."""
    return x @ (y * len(y) ** -0.5)


def copy(x: jax.Array, _: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier(-x)


def attention(q: jax.Array, kv: jax.Array, implementation: Any) -> jax.Array:
    """Causal attention, forward and backward."""
    attend: Any = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, implementation=implementation
    )
    out, backward = jax.vjp(attend, q, kv, kv)
    return after(q, backward(out))


def all_gather(axis: str, x: jax.Array, _: jax.Array) -> jax.Array:
    return after(x, jax.lax.all_gather(x, axis))
