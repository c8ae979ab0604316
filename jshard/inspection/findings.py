"""Known ways for a sharded step to go wrong or to waste memory or time, each with its fix."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator

import jax
from jax.sharding import PartitionSpec

from jshard.hardware import runtime
from jshard.hardware.memory import JAX_MEMORY, memory_share
from jshard.inspection import slowdowns
from jshard.inspection.compiled.hlo import Instruction, origin
from jshard.inspection.evidence import Evidence
from jshard.sharding.plan.notes import LARGE_BYTES
from jshard.utils.partition_specs import axes_in
from jshard.utils.patterns import fold
from jshard.utils.text import format_bytes


@dataclasses.dataclass(frozen=True)
class Finding:
    code: str
    problem: str
    places: tuple[str, ...]
    fix: str


def _misplaced_host_slices(e: Evidence) -> Iterator[str]:
    """Those that XLA has given an offset, and whose index is not simply a loop's counter."""

    def is_placed(x: Instruction) -> bool:
        inside = (y for called in e.replay.module.called(x) for y in called.instructions)
        return '"dynamic_slice_config"' in x.attributes or any(map(is_placed, inside))

    def is_computed(index: Instruction) -> bool:
        if index.opcode in ("copy", "bitcast"):
            return is_computed(index.operands[0])
        return index.opcode not in ("constant", "get-tuple-element")

    for x, copy in e.replay.host_copies.items():
        if runtime.MISPLACES_HOST_SLICES and copy and is_placed(x):
            indices = (y for y in x.operands if y.arrays and not y.arrays[0].shape)
            yield from (e.at(x, f"a slice {copy.direction}") for y in indices if is_computed(y))


def _wide_gathers(e: Evidence) -> Iterator[str]:
    for x, transfer, array in e.large("all-gather"):
        is_activation = transfer.axes and set(transfer.axes) <= set(e.tensor_axes)
        if e.is_half and array.dtype == "f32" and not is_activation:
            yield e.at(x, array)


def _wide_matmuls(e: Evidence) -> Iterator[str]:
    flops = {x: k.flops * e.replay.counts[x] for x, k in e.replay.kernels.items()}
    worth_telling = sum(flops.values()) / 1000
    for x, kernel in e.replay.kernels.items():
        if kernel.dtype == "f32" and flops[x] > worth_telling and kernel.hero and e.is_half:
            yield e.at(kernel.hero, kernel.hero.arrays[0])


def _stack_gathers(e: Evidence) -> Iterator[str]:
    iterations = {loop.trip_count for loop in e.replay.loops}
    # XLA may have unrolled a loop by two.
    stacks = [w for w in e.inputs if w.role == "weights" and len(w.shape) > 2]
    stacks = [w for w in stacks if {w.shape[0], w.shape[0] // 2} & iterations]
    for x, transfer, array in e.large("all-gather"):
        for stack in stacks:
            if len(array.shape) != len(stack.shape) or array.shape[0] != stack.shape[0]:
                continue
            is_part = not any(n % m for n, m in zip(stack.shape, array.shape, strict=True))
            others = math.prod(e.mesh.values()) // transfer.devices
            if is_part and others % (math.prod(stack.shape) // array.size) == 0:
                yield e.at(x, array)
                break


def _sliced_all_reduces(e: Evidence) -> Iterator[str]:
    def is_sliced(value: Instruction, size: int) -> bool:
        for user in value.users:
            if user.opcode == "dynamic-slice" and user.operands[0].arrays[0].size == size:
                return True
            if user.opcode == "fusion":
                [fused] = e.replay.module.called(user)
                if is_sliced(fused.parameter(user.operands.index(value)), size):
                    return True
            passes_on = ("bitcast", "convert", "copy", "transpose", "get-tuple-element")
            if (user.opcode in passes_on or user.opcode.endswith("-done")) and is_sliced(
                user, size
            ):
                return True
        return False

    yield from (e.at(x, array) for x, _, array in e.large("all-reduce") if is_sliced(x, array.size))


def _unplanned_all_to_alls(e: Evidence) -> Iterator[str]:
    for x, transfer in e.replay.transfers.items():
        size = sum(array.bytes for array in transfer.arrays)
        is_meant = (
            x.op_name.endswith("all_to_all") or (transfer.axes, size) in e.planned_all_to_alls
        )
        if transfer.kind == "all-to-all" and not is_meant:
            yield e.at(x, format_bytes(size))


def _sequence_traffic(e: Evidence) -> Iterator[str]:
    """What crosses the context axis alone, other than for a weight or for jshard's attention."""
    totals: dict[tuple[str, str], list[float]] = collections.defaultdict(lambda: [0, 0])
    for x, transfer in e.replay.transfers.items():
        is_ours = re.search(r"\b(gather|reduce|context)\[", x.op_name)
        is_large = any(a.bytes >= LARGE_BYTES and a.dtype[0] in "bf" for a in transfer.arrays)
        if is_large and not is_ours and transfer.axes and transfer.axes == e.sequence_axes:
            total = totals[transfer.kind, origin(e.replay.module, x)]
            total[0] += e.replay.counts[x] * transfer.moved
            total[1] += e.replay.counts[x] * transfer.seconds
    for (kind, place), (size, seconds) in totals.items():
        yield f"{kind} of {format_bytes(round(size))} a step, {seconds * 1e3:.1f} ms, at {place}"


def _rematerializations(e: Evidence) -> Iterator[str]:
    for line in e.compiler_log.splitlines():
        if "involuntary full rematerialization" in line.lower():
            array, name = re.search(r"= (\w+\[[\d,]*\])", line), re.search(r'op_name="(.*?)"', line)
            yield " at ".join(match[1] for match in (array, name) if match) or line[:200]


def _replicated_state(e: Evidence) -> Iterator[str]:
    for x in e.inputs:
        if x.role == "other_inputs" or x.bytes < LARGE_BYTES or math.prod(e.mesh.values()) == 1:
            continue
        spec = getattr(x.sharding, "spec", PartitionSpec())
        axes = [name for name in axes_in(spec) if e.mesh[name] > 1]
        if not (set(axes) & set(e.storage_axes) if e.storage_axes else axes):
            yield f"{fold(x.path)}, {format_bytes(x.bytes)}"


_CHECKS: dict[str, tuple[Callable[[Evidence], Iterator[str]], str, str]] = {
    "wrong-slice": (
        _misplaced_host_slices,
        f"With jax {jax.__version__}, a GPU copies the wrong slice of an offloaded array in this "
        "loop, so the step's results are wrong.",
        "Install jax 0.11.1 or later, or make the step with jshard.make_train_step.",
    ),
    "unknown-time": (
        slowdowns.unknown_times,
        "The step's time is unknown, since nothing says how long these take.",
        "Give a Pallas kernel its cost_estimate=, and give inspect the step and its arguments, not "
        "a lowered one. Give a loop a fixed length. Time anything else on a GPU.",
    ),
    "fp32-gather": (
        _wide_gathers,
        "Weights are gathered in float32 in a half-precision step, at twice the traffic.",
        "Cast each shard, constrain the cast to the shard's layout, and only then gather it, at "
        "its first use. make_plan(compute_dtype=) does this for trained weights.",
    ),
    "fp32-matmul": (
        _wide_matmuls,
        "A matmul runs in float32 in a half-precision step, at half the speed or less.",
        "Cast both operands. One float32 array, such as a frozen weight or a table of positions, "
        "promotes all that follows it.",
    ),
    "stack-gather": (
        _stack_gathers,
        "A whole stack of layers is gathered at once, so nothing hides it and all of it is held.",
        "Keep the layer axis whole (make_plan's stacked=), and pass the stack to the scan as it "
        "is, so that each iteration gathers one layer.",
    ),
    "all-reduce-then-slice": (
        _sliced_all_reduces,
        "An all-reduce's result is then sliced, where a reduce-scatter would move half as much.",
        "Constrain the sum to its sharded layout straight after the operation that produces it, "
        "before any other use.",
    ),
    "all-to-all": (
        _unplanned_all_to_alls,
        "The partitioner added an all-to-all to get from one layout to another.",
        "Name the activations round it with jshard.constrain, and have them split the same "
        "dimension over the same axis.",
    ),
    "sequence-traffic": (
        _sequence_traffic,
        "Activations cross the context axis as the partitioner sees fit, which is what a model's "
        "own attention causes. Such attention also holds all its scores, and skips none of them.",
        "Call jshard.nn.attention: its memory is linear in the length, and its traffic is hidden.",
    ),
    "full-rematerialization": (
        _rematerializations,
        "The partitioner could reshard an array only by first making it whole on every device.",
        "Constrain it and its neighbours to layouts that differ by one axis at a time.",
    ),
    "replicated-state": (
        _replicated_state,
        "Large weights or optimizer state are whole on every data shard.",
        "Use zero=1 or above (3 for frozen weights), with a dimension that the data axis divides.",
    ),
    "unfused-attention": (
        slowdowns.unfused_attention,
        "Attention writes its scores to memory, which takes several times as long as cuDNN's "
        "fused kernel.",
        "Call jshard.nn.attention in half precision, on a GPU since Ampere, with a head_dim that "
        "is a multiple of 8 up to 128, or up to 256 on Hopper.",
    ),
    "dense-ragged-dot": (
        slowdowns.dense_ragged_dots,
        "XLA runs ragged_dot as a dense matmul of every row with every group's matrix.",
        "Call jshard.nn.experts, which gives each expert only its own rows.",
    ),
    "host-synchronization": (
        slowdowns.host_synchronizations,
        "The host often stops to read a branch's or a loop's condition, while the GPU idles.",
        "Use lax.scan or fixed bounds in place of a while loop, and jnp.where in place of a short "
        "branch. In a pipeline, use larger microbatches.",
    ),
    "long-wait": (
        slowdowns.long_waits,
        "Compute waits for collectives or copies for over a fifth of the step.",
        "Give each device more tokens in a microbatch, keep the busiest axis inside a host, or "
        "offload less. Call your own kernels under shard_map, or their operands are gathered.",
    ),
}


# The CPU compiler widens half precision, has no reduce-scatter of its own accord, and has other
# kernels and times than a GPU's.
_ON_CPU = (
    *("stack-gather", "all-to-all", "sequence-traffic"),
    *("full-rematerialization", "replicated-state"),
)


def find_faults(evidence: Evidence, *, on_cpu: bool) -> list[Finding]:
    return [
        Finding(code, problem, places, fix)
        for code, (check, problem, fix) in _CHECKS.items()
        if (code in _ON_CPU or not on_cpu) and (places := tuple(dict.fromkeys(check(evidence))))
    ]


def out_of_memory(peak: int, size: int) -> Finding:
    return Finding(
        "out-of-memory",
        "The step does not fit the device.",
        (f"{format_bytes(peak)} of {format_bytes(size)}",),
        "Try more microbatches, remat='full', zero=3, or more devices on the data or model axis. "
        "At a small cost in accuracy, there are --state-dtype bfloat16 and, for LoRA, --quantize.",
    )


def small_memory_share(peak: int, size: int) -> Finding:
    return Finding(
        "memory-share",
        f"The step fits in the {memory_share():.0%} of a GPU that the jshard command gives JAX, "
        f"but not in the {memory_share(JAX_MEMORY):.0%} that JAX takes in a program of your own.",
        (f"{format_bytes(peak)} of {format_bytes(size)}",),
        f"Set XLA_PYTHON_CLIENT_MEM_FRACTION={memory_share()} before JAX starts, and here too.",
    )
