"""The XLA options that help a jshard step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jshard.hardware.runtime import WRITES_MATMULS_INTO_SLICES
from jshard.passes.stacked_matmuls import writing_into_stacks
from jshard.sharding.plan import Plan


def compiler_options(plan: Plan) -> dict[str, Any]:
    """Options for `jax.jit(step, compiler_options=...)`. A step is correct without them."""
    device = plan.axes.device
    if device is None or device.platform != "gpu":
        return {}
    # cuBLAS takes a following addition into its kernel, and needs no autotuning of tiles.
    options: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
    # Merged matmuls cost a concatenation and slices, and lose FP8, biases and interleaving.
    options["xla_gpu_dot_merger_threshold_mb"] = 0
    # XLA turns this scheduler on by itself only for the GPUs that it has a cost model of.
    options["xla_gpu_enable_latency_hiding_scheduler"] = plan.overlap
    # Without its estimates, it starts each collective as early as the barriers let it.
    options["xla_gpu_enable_analytical_sol_latency_estimator"] = False
    options |= int4_options(plan)
    if plan.axes.stages:
        # Near the limit it would repeat collectives, unhidden, and save none of a loop's buffers.
        options["xla_disable_hlo_passes"] = "rematerialization"
        # At the default of 95, its scheduler stops hiding them in a step that fills the memory.
        options["xla_gpu_memory_limit_slop_factor"] = 105
    if not plan.overlap:
        return options
    if plan.axes.wide(plan.mesh.axis_names):
        # Collectives over two axes may have to share one matmul.
        options["xla_gpu_experimental_parallel_collective_overlap_limit"] = 8
    if plan.axes.tensor:
        # Merged, the half-batches' collectives would have nothing left to hide behind.
        options["xla_gpu_all_gather_combine_threshold_bytes"] = 2**21
        options["xla_gpu_reduce_scatter_combine_threshold_bytes"] = 2**21
    return options


def int4_options(plan: Plan) -> dict[str, Any]:
    """Without this, XLA makes a second copy of every int4 weight, in another layout."""
    if all(p.dtype != jnp.int4 for p in plan.placements):
        return {}
    return {"xla_gpu_experimental_pack_dot_operands_along_k_dimension": False}


def jit_step(step: Callable[..., Any], plan: Plan, **jit_options: Any) -> Any:
    """`step` with its state donated, the plan's compiler options, and what relies on those."""

    @functools.wraps(step)
    def traced(*args: Any, **kwargs: Any) -> Any:
        with writing_into_stacks(WRITES_MATMULS_INTO_SLICES):
            return step(*args, **kwargs)

    return jax.jit(traced, donate_argnums=0, compiler_options=compiler_options(plan), **jit_options)
