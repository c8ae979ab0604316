"""GPUs that are not there, to compile for. All of this rests on experimental JAX."""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from jshard.hardware.profiles import USABLE_MEMORY, Hardware, find_hardware
from jshard.utils.errors import ShardingError, require_count

MAX_DEVICES = 2**17
# XLA compiles a call to any target that is registered, and checks its operands only when run.
STAND_IN_TARGET = "cu_threefry2x32_ffi"
STAND_IN_SCOPE = "attention_stand_in"
# XLA recomputes arrays to keep within JAX's allocation. With none, it assumes this share of a GPU.
_ASSUMED_MEMORY = 0.8


def absent_devices(hardware: str | Hardware, count: int) -> list[Any]:
    """Devices to give `make_mesh`, on which a step can be compiled but not run."""
    profile = find_hardware(hardware)
    require_count("devices", count)
    hosts, spare = divmod(count, profile.gpus_per_host)
    if (hosts and spare) or count > MAX_DEVICES:
        raise ShardingError(
            f"{count} GPUs do not make a cluster. Use at most {profile.gpus_per_host}, or whole "
            f"hosts of {profile.gpus_per_host} up to {MAX_DEVICES:,} in all."
        )
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise ShardingError(
            "Compiling for GPUs needs JAX's CUDA plugin, though no GPU. Install jshard's cuda "
            f"extra, or: pip install 'jax[cuda13]=={jax.__version__}'"
        )
    topology = topologies.get_topology_desc(
        platform="cuda",
        target_config=_target_config(profile),
        topology=f"1x{hosts or 1}x{spare or profile.gpus_per_host}",
    )
    return list(topology.devices)


def _target_config(hardware: Hardware) -> str:
    chip = hardware.chip
    fields = {
        "core_count": chip.cores,
        "fpus_per_core": chip.fpus_per_core,
        "clock_rate_ghz": chip.clock_ghz,
        "l2_cache_size": chip.l2_bytes,
        "memory_bandwidth": chip.bandwidth,
        "device_memory_size": round(hardware.memory_bytes * USABLE_MEMORY / _ASSUMED_MEMORY),
        "shared_memory_per_core": chip.shared_bytes_per_core,
        "shared_memory_per_block_optin": chip.shared_bytes_per_core - 1024,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ major: {chip.capability} }}",
    }
    return (
        f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in fields.items())} }} "
        f'platform_name: "CUDA" device_description_str: "{hardware.device_kind}" '
        "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 minor: 0 }"
    )


def is_compile_only(device: Any) -> bool:
    return "CompileOnly" in type(device.client).__name__


def needs_stand_in(device: Any) -> bool:
    """From jax 0.12 the compiler builds cuDNN's kernels, which it cannot do with no driver."""
    return jax.__version_info__ >= (0, 12) and is_compile_only(device)


def _opaque(direction: str, results: list[jax.ShapeDtypeStruct], *operands: jax.Array) -> Any:
    with jax.named_scope(f"{STAND_IN_SCOPE}_{direction}"):
        arrays = jax.ffi.ffi_call(STAND_IN_TARGET, results)(*operands)
    varying = jax.typeof(operands[0]).mat.varying
    return [
        jax.lax.pcast(x, tuple(varying - jax.typeof(x).mat.varying), to="varying") for x in arrays
    ]


def _shape(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _stand_in_forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> tuple[jax.Array, Any]:
    batch, length, heads, _ = q.shape
    operands = [q, k, v] if mask is None else [q, k, v, mask.astype(q.dtype)]
    statistics = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    out, saved = _opaque("forward", [_shape(q), statistics], *operands)
    return out, (*operands, saved, out)


def _stand_in_backward(saved: Any, cotangent: jax.Array) -> Any:
    return *_opaque("backward", [_shape(x) for x in saved[:3]], *saved, cotangent), None


@jax.custom_vjp
def attention_stand_in(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> jax.Array:
    """A call with flash attention's operands, results and residuals. It computes nothing."""
    return _stand_in_forward(q, k, v, mask)[0]


attention_stand_in.defvjp(_stand_in_forward, _stand_in_backward)
