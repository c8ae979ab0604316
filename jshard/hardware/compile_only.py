"""Compile-only GPUs, which need not be there. All of this rests on experimental JAX."""

import atexit
import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import memory_share
from jshard.hardware.profiles import find_hardware
from jshard.hardware.startup import cuda_plugins
from jshard.hardware.topology import is_compile_only
from jshard.utils.errors import ShardingError, require_count

MAX_DEVICES = 2**17
# XLA compiles a call to any target that is registered, and checks its operands only when run.
STAND_IN_TARGET = "cu_threefry2x32_ffi"
STAND_IN_SCOPE = "attention_stand_in"
# Older versions ask cuDNN for the gradient of a boolean mask too.
_DIFFERENTIATES_MASKS = jax.__version_info__ < (0, 11, 2)
# XLA recomputes arrays to keep within JAX's allocation. With none, it assumes this share of a GPU.
_ASSUMED_MEMORY = 0.8
# With no GPU to time them on, XLA builds each fusion once more and keeps the default.
ABSENT_GPU_OPTIONS: dict[str, Any] = {"xla_gpu_experimental_enable_fusion_autotuner": False}
_THREADS_PER_CORE = {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536, (12, 0): 1536}


def absent_devices(
    hardware: str | Hardware, count: int, *, gpus_per_host: int | None = None
) -> list[Any]:
    """Compile-only devices to give `make_mesh`, on which a step can be compiled but not run.

    Args:
      hardware: a name in `HARDWARE`, a `Hardware`, or the path of a profile.
      count: how many GPUs in all.
      gpus_per_host: how many share a host's links. By default, as the profile says.
    """
    profile = find_hardware(hardware)
    if gpus_per_host is not None:
        require_count("gpus_per_host", gpus_per_host)
        profile = dataclasses.replace(profile, gpus_per_host=int(gpus_per_host))
    require_count("devices", count)
    hosts, spare = divmod(count, profile.gpus_per_host)
    if (hosts and spare) or count > MAX_DEVICES:
        raise ShardingError(
            f"{count} GPUs do not make a cluster. Use at most {profile.gpus_per_host}, or whole "
            f"hosts of {profile.gpus_per_host} up to {MAX_DEVICES:,} in all, or change "
            "--gpus-per-host (in Python, gpus_per_host=)."
        )
    if not cuda_plugins():
        raise ShardingError(
            "Compiling for GPUs needs JAX's CUDA plugin, though no GPU. Install jshard's cuda "
            f"extra, or: pip install 'jax[cuda13]=={jax.__version__}'"
        )
    try:
        topology = topologies.get_topology_desc(platform="cuda", **topology_of(profile, count))
    except NotImplementedError as error:  # The plugin's check of the driver failed.
        raise ShardingError(
            "JAX could not start its CUDA plugin, as happens on a machine with no NVIDIA driver. "
            "Start Python with JAX_PLATFORMS=cpu, and the plugin compiles without one."
        ) from error
    return list(topology.devices)


def topology_of(hardware: Hardware, count: int) -> dict[str, Any]:
    """The CUDA plugin's description of so many of these GPUs."""
    hosts, spare = divmod(count, hardware.gpus_per_host)
    shape = f"1x{hosts or 1}x{spare or hardware.gpus_per_host}"
    return {"target_config": _target_config(hardware), "topology": shape}


def _target_config(hardware: Hardware) -> str:
    chip = hardware.chip
    fields = {
        "core_count": chip.cores,
        "fpus_per_core": chip.fpus_per_core,
        "clock_rate_ghz": chip.clock_ghz,
        "l2_cache_size": chip.l2_bytes,
        "memory_bandwidth": chip.bandwidth,
        "device_memory_size": round(hardware.memory_bytes * memory_share() / _ASSUMED_MEMORY),
        "shared_memory_per_core": chip.shared_bytes_per_core,
        "shared_memory_per_block_optin": chip.shared_bytes_per_core - 1024,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": _THREADS_PER_CORE.get(chip.compute_capability, 2048),
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ major: {chip.capability} minor: {chip.capability_minor} }}",
    }
    return (
        f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in fields.items())} }} "
        f'platform_name: "CUDA" device_description_str: "{hardware.device_kind}" '
        "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 minor: 0 }"
    )


def absent_gpu_options(devices: Sequence[Any]) -> dict[str, Any]:
    """XLA builds every kernel, though none will run. These spare it work, and change no program."""
    if not (devices and is_compile_only(devices[0])):
        return {}
    return ABSENT_GPU_OPTIONS | {
        "xla_gpu_kernel_cache_file": _kernel_cache_file(devices[0].device_kind)
    }


@functools.cache
def _kernel_cache_file(device_kind: str) -> str:
    """One for each kind, since XLA's keys leave the GPU out."""
    folder = tempfile.mkdtemp(prefix="jshard-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return os.path.join(folder, "kernels")


def needs_stand_in(device: Any, head_dim: int) -> bool:
    """From jax 0.12 the compiler builds cuDNN's kernels, which it cannot do with no driver.

    And on any version, JAX allows heads wider than 128 only if an attached GPU takes them.
    """
    return is_compile_only(device) and (jax.__version_info__ >= (0, 12) or head_dim > 128)


def mask_workspace_shape(batch: int, heads: int, length: int) -> tuple[int, ...]:
    """The 16-bit array that cuDNN works in for a mask's gradient, which it sizes only on a GPU.

    It is `required_dp_workspace_bytes` in cudnn-frontend's scaled_dot_product_flash_attention.h.
    """
    padded = -(-length // 64) * 64
    return batch, heads, padded, padded


def stand_in_mask(causal: bool, window: int | None) -> Any:
    """A scope that says of a stand-in what cuDNN's own call says in its configuration."""
    return jax.named_scope(f"mask[{'CAUSAL' if causal else 'NO_MASK'},{window or 0}]")


def iterations_scope(count: float) -> Any:
    """A scope that tells `inspect` how often to count a loop whose length depends on the data."""
    return jax.named_scope(f"iterations[{count:.4f}]")


def opaque_attention(direction: str, results: Sequence[Any], *operands: jax.Array) -> Any:
    """A call that computes nothing, and gives arrays like `results`."""
    with jax.named_scope(f"{STAND_IN_SCOPE}_{direction}"):
        arrays = jax.ffi.ffi_call(STAND_IN_TARGET, list(map(_shape, results)))(*operands)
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
    like = jax.ShapeDtypeStruct((batch, length, heads, v.shape[3]), q.dtype)
    out, saved = opaque_attention("forward", [like, statistics], *operands)
    return out, (*operands, saved, out)


def _stand_in_backward(saved: Any, cotangent: jax.Array) -> Any:
    q, k, v, *mask, _, _ = saved
    results = [_shape(x) for x in (q, k, v)]
    if mask and _DIFFERENTIATES_MASKS:
        batch, length, heads, _ = q.shape
        results.append(jax.ShapeDtypeStruct(mask_workspace_shape(batch, heads, length), q.dtype))
    return *opaque_attention("backward", results, *saved, cotangent)[:3], None


@jax.custom_vjp
def attention_stand_in(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> jax.Array:
    """A call with flash attention's operands, results and residuals. It computes nothing."""
    return _stand_in_forward(q, k, v, mask)[0]


attention_stand_in.defvjp(_stand_in_forward, _stand_in_backward)
