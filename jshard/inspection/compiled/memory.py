"""What a compiled step holds on each device."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jshard.hardware.compile_only import mask_workspace_shape
from jshard.inspection.compiled.hlo import Module
from jshard.sharding.offload import is_on_host
from jshard.utils.trees import PyTree, bytes_of, leaves_with_paths

Arguments = tuple[Sequence[PyTree], Mapping[str, PyTree]]


@dataclasses.dataclass(frozen=True)
class Input:
    path: str
    role: str  # "weights", "optimizer_state" or "other_inputs"
    shape: tuple[int, ...]
    bytes: int  # on one device
    sharding: Any


def read_inputs(call: Arguments | jax.stages.Compiled) -> list[Input]:
    """Optimizer state is whatever optax's types hold. The rest of the first argument is weights."""
    args, kwargs = _arguments_of(call) if isinstance(call, jax.stages.Compiled) else call
    inputs = []
    for position, argument in enumerate([*args, kwargs]):
        marked = jax.tree.map(
            lambda node: jax.tree.map(lambda _: _is_optax(node), node), argument, is_leaf=_is_optax
        )
        for (path, x), is_state in zip(
            leaves_with_paths(argument), jax.tree.leaves(marked), strict=True
        ):
            if not hasattr(x, "shape"):
                continue
            role = "weights" if position == 0 and x.shape else "other_inputs"
            if is_state or path.startswith("opt_state"):
                role = "optimizer_state"
            sharding = getattr(x, "sharding", None)
            shard = sharding.shard_shape(x.shape) if sharding else x.shape
            inputs.append(Input(path, role, x.shape, bytes_of(math.prod(shard), x.dtype), sharding))
    return inputs


def _arguments_of(compiled: jax.stages.Compiled) -> Arguments:
    """An argument that the step never reads has no sharding, and takes no memory."""
    return jax.tree.map(
        lambda x, sharding: (
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) if sharding else None
        ),
        compiled.args_info,
        compiled.input_shardings,
    )


def _is_optax(node: Any) -> bool:
    return type(node).__module__.startswith("optax")


def memory_by_kind(compiled: jax.stages.Compiled, inputs: Sequence[Input]) -> dict[str, int]:
    """Bytes that add up to the peak. A result that reuses a donated input costs nothing."""
    sizes: Any = compiled.memory_analysis()
    held = {
        role: sum(x.bytes for x in inputs if x.role == role and not is_on_host(x.sharding))
        for role in ("weights", "optimizer_state")
    }
    return {
        **held,
        "other_inputs": max(0, sizes.argument_size_in_bytes - sum(held.values())),
        "outputs": sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
        "temporaries": sizes.temp_size_in_bytes,
    }


def host_bytes(compiled: jax.stages.Compiled) -> int:
    sizes: Any = compiled.memory_analysis()
    made = sizes.host_output_size_in_bytes - sizes.host_alias_size_in_bytes
    return sizes.host_argument_size_in_bytes + made + sizes.host_temp_size_in_bytes


def unsized_workspaces(module: Module) -> dict[str, int]:
    """An entry for the report's memory, if cuDNN's attention has a large workspace.

    It has one for the gradient of a mask, and for packed documents it sums the queries' gradient in
    float32, at the call's whole length for each document.

    Only one call's workspace is held at a time. It is counted as if that were at the step's peak.
    """
    sizes = []
    for computation in module.computations.values():
        for x in computation.instructions:
            is_backward = x.target.startswith("__cudnn$fmha") and "Backward" in x.target
            # Its results are the gradients of q, k, v and the mask, and then the workspace.
            if is_backward and len(x.arrays) == 5 and x.arrays[-1].size == 0:
                batch, heads, length, _ = x.arrays[0].shape
                sizes.append(2 * math.prod(mask_workspace_shape(batch, heads, length)))
            documents = int(x.find(r'"max_seg_per_batch":\s*"?(\d+)') or 1)
            if is_backward and documents > 1 and x.arrays[-1].size == 0:
                sizes.append(4 * documents * x.arrays[0].size)
    return {"attention_workspace": max(sizes)} if sizes else {}
