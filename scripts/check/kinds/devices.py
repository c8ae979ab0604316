"""The devices are alike, and each can compute."""

import collections

import jax
import jax.numpy as jnp
import numpy as np

from jshard.hardware.memory import memory_limit
from jshard.hardware.topology import devices_per_host
from jshard.scripts.check.common import Outcome, Setup, devices_named
from jshard.utils.runtime import processes
from jshard.utils.text import format_bytes

ADVICE = (
    "Look for errors in nvidia-smi -q and for Xid in dmesg, and use CUDA_VISIBLE_DEVICES to give "
    "every process as many sound GPUs of one kind."
)
_SIDE = 256


def squared(x: jax.Array) -> jax.Array:
    return jnp.matmul(x, x, preferred_element_type=jnp.float32)


def check(setup: Setup) -> Outcome:
    kinds = sorted({device.device_kind for device in setup.devices})
    if len(kinds) > 1:
        return Outcome(False, f"The devices are of several kinds: {', '.join(kinds)}.")
    counts = sorted(set(collections.Counter(d.process_index for d in setup.devices).values()))
    if len(counts) > 1:
        return Outcome(False, f"One process has {counts[-1]} devices, and another {counts[0]}.")
    found = processes.gather(_miscalculating(setup))
    if wrong := [i for ids in found for i in ids]:
        return Outcome(False, f"A matmul is wrong on {devices_named(wrong)}.", {"wrong": wrong})

    count, limit = len(setup.devices), memory_limit(setup.devices)
    figures = {
        "kind": kinds[0],
        "count": count,
        "per_host": devices_per_host(setup.devices),
        "processes": jax.process_count(),
        "usable_bytes": limit,
    }
    described = f"{count} x {'simulated CPU' if setup.is_cpu else kinds[0]}"
    if jax.process_count() > 1:
        described += f" in {jax.process_count()} processes"
    described += f", with {format_bytes(limit)} usable on each" if limit else ""
    return Outcome(True, f"{described}. Each gets a matmul exactly right.", figures)


def _miscalculating(setup: Setup) -> list[int]:
    """Small whole numbers are multiplied and summed without rounding, in any order."""
    x = np.random.default_rng(0).integers(-8, 8, (_SIDE, _SIDE)).astype(np.float32)
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(setup.own_devices), "own"), jax.P())
    product = jax.jit(squared)(jax.device_put(x.astype(jnp.dtype(setup.half_dtype)), everywhere))
    return [s.device.id for s in product.addressable_shards if not np.array_equal(s.data, x @ x)]
