"""`jshard.inspect`: compile a step, read its schedule and report."""

import collections
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from jshard.hardware.capabilities import check_card
from jshard.hardware.cards import HARDWARE
from jshard.hardware.compile_only import STAND_IN_SCOPE
from jshard.hardware.costs import host_copy_seconds
from jshard.hardware.gpu import Hardware
from jshard.hardware.memory import (
    JAX_MEMORY,
    NVLS_BYTES,
    NVLS_VARIABLE,
    POOL_VARIABLE,
    memory_limit,
    memory_share,
    pool_bytes,
    usable_memory,
)
from jshard.hardware.profiles import find_hardware, hardware_of, nearest_hardware
from jshard.hardware.topology import devices_of
from jshard.inspection.compiled.compiling import compile_step, lower
from jshard.inspection.compiled.hlo import Instruction, Module, origin
from jshard.inspection.compiled.memory import (
    Input,
    host_bytes,
    memory_by_kind,
    read_inputs,
    unsized_workspaces,
)
from jshard.inspection.evidence import Evidence
from jshard.inspection.findings import find_faults, out_of_memory, small_memory_share
from jshard.inspection.holders import WeightShapes, find_holders, squeezed
from jshard.inspection.records import Collective, Span
from jshard.inspection.replay import Replay
from jshard.inspection.report import Report
from jshard.passes.fallbacks import read_fallbacks
from jshard.passes.weights import weights_of
from jshard.recognition.notes import read_recognized
from jshard.sharding.axes import Axes
from jshard.sharding.context_method import Split
from jshard.sharding.plan import Plan
from jshard.sharding.plan.stages import on_one_stage
from jshard.utils.errors import ShardingError
from jshard.utils.text import format_bytes
from jshard.utils.trees import PyTree

_MOST_LAYERS = 256  # of a stage


def inspect(
    step: Callable[..., Any] | jax.stages.Lowered,
    *args: PyTree,
    plan: Plan | None = None,
    hardware: str | Hardware | None = None,
    expert_imbalance: float = 1.0,
    **kwargs: PyTree,
) -> Report:
    """Compile `step(*args, **kwargs)` without running it, and report on the result.

    Args:
      step: any function, jitted as you would run it. If it is not, it is jitted with its first
        argument donated. Or what its `lower` returned, which needs no arguments.
      *args: arrays, or shapes with shardings, whose mesh says what to compile for. For GPUs that
        are not attached, see `absent_devices`, `abstract_state` and `shard_batch`.
      plan: tells the findings the compute dtype and the roles of a mesh's own axis names.
      hardware: the rates to predict with. By default, those of the mesh's devices.
      expert_imbalance: the busiest expert's load over the mean, at which a mixture is priced.
      **kwargs: the step's keyword arguments.
    """
    if not 1 <= expert_imbalance < math.inf:
        raise ShardingError(f"expert_imbalance={expert_imbalance!r} must be a number from 1 up.")
    profile = find_hardware(hardware) if hardware else None
    lowered, pallas = lower(step, args, kwargs)
    compiled, log, runtime_plan, lifetimes = compile_step(lowered, (args, kwargs))
    inputs = read_inputs(compiled if step is lowered else (args, kwargs))
    meshes = (x.sharding.mesh for x in inputs if hasattr(x.sharding, "mesh"))
    own_mesh = next((x for x in meshes if isinstance(x, Mesh)), None)
    mesh = dict(own_mesh.shape) if own_mesh else {"device": 1}
    devices = devices_of(own_mesh) if own_mesh else jax.devices()[:1]
    device = devices[0]
    if profile is None and hardware_of(device):
        profile = nearest_hardware(devices)
    if device.platform == "cpu":
        profile, runtime_plan = None, {}
    hlo = compiled.as_text() or ""
    rates = profile or HARDWARE["h100"]
    replay = Replay(Module(hlo), mesh, rates, expert_imbalance, runtime_plan, pallas)
    memory = memory_by_kind(compiled, inputs) | unsized_workspaces(replay.module)

    # A stack of norms may be large in all, but the plan treats it as small on purpose.
    small = tuple(f"/{w.path}" for w in weights_of(plan) if w.is_small) if plan else ()
    planned = plan.prediction.collectives if plan and plan.prediction else ()
    axes = plan.axes if plan else _guess_roles(own_mesh)
    evidence = Evidence(
        replay,
        [x for x in inputs if not f"/{x.path}".endswith(small)],
        mesh,
        storage_axes=axes.storage if axes else (),
        tensor_axes=axes.tensor if axes else (),
        is_planned_in_half=bool(plan and getattr(plan.compute_dtype, "itemsize", 4) == 2),
        planned_all_to_alls={(c.axes, c.bytes) for c in planned if c.kind == "all-to-all"},
        compiler_log=log,
        sequence_axes=axes.sequence if axes else (),
    )
    findings = find_faults(evidence, on_cpu=device.platform == "cpu")
    peak = sum(memory.values())
    usable = usable_memory(profile, devices) if profile else memory_limit(devices)
    if usable and peak > usable:
        findings.insert(0, out_of_memory(peak, usable))
    elif profile and peak > (own := _own_programs_memory(profile, devices)):
        findings.insert(0, small_memory_share(peak, own))
    card_notes = check_card(device, None, any(p.fp8 for p in plan.placements)) if plan else []
    name = functools.cache(functools.partial(origin, replay.module))
    on_host = host_bytes(compiled)
    copied = sum(replay.counts[x] * copy.bytes for x, copy in replay.host_copies.items() if copy)
    sustained = rates.sustained_seconds(replay.now, replay.overlapped)
    is_time_known = profile and not any(x.code == "unknown-time" for x in findings)
    depths = {p.shape[0] for p in plan.placements if p.stacked} if plan else set()
    shapes = WeightShapes(_weight_shapes(inputs, plan), _stack_shapes(plan))
    holders, curve = find_holders(
        replay.module, lifetimes, memory["temporaries"], shapes, depths, name
    )
    return Report(
        device=device.device_kind,
        mesh=mesh,
        jax_version=jax.__version__,
        memory=memory,
        device_bytes=profile.memory_bytes if profile else None,
        collectives=_collectives(replay, name, is_timed=profile is not None),
        step_ms=replay.now * 1e3 if profile else None,
        exposed_ms=sum(replay.waits.values()) * 1e3 if profile else None,
        compute_ms=_compute_ms(replay) if profile else None,
        findings=tuple(findings),
        not_understood=_not_understood(replay, name) if device.platform != "cpu" else (),
        notes=(
            *_notes(device, profile, hlo, has_plan=bool(runtime_plan) or not replay.events),
            *_nccl_notes(replay, profile),
            *card_notes,
            *read_recognized(lowered),
            *read_fallbacks(lowered),
            *attention_notes(hlo),
            *_routing_notes(replay, expert_imbalance),
            *_host_notes(on_host * min(len(devices), profile.gpus_per_host if profile else 0)),
        ),
        timeline=_timeline(replay, name) if profile else (),
        hlo=hlo,
        sustained_step_ms=sustained * 1e3 if is_time_known else None,
        bubble_ms=replay.bubble * 1e3 if profile else None,
        host_bytes=on_host,
        host_copy_ms=host_copy_seconds(profile, copied) * 1e3 if profile else None,
        launch_ms=replay.launching * 1e3 if profile else None,
        kernel_launches=round(replay.kernel_count) if runtime_plan else None,
        host_synchronizations=round(sum(replay.syncs.values())) if runtime_plan else None,
        collective_streams=tuple(sorted(replay.collective_streams)) if runtime_plan else None,
        holders=holders,
        memory_curve=curve,
    )


def _weight_shapes(inputs: list[Input], plan: Plan | None) -> set[tuple[int, ...]]:
    """On one device: as the weights are stored and as they are used, and one layer of a stack."""
    weights = (x for x in inputs if x.role == "weights")
    shapes = [x.sharding.shard_shape(x.shape) if x.sharding else x.shape for x in weights]
    for p in plan.placements if plan else ():
        own = [plan.axes.sharding(spec).shard_shape(p.shape) for spec in (p.stored, p.used) if plan]
        shapes += [*own, *(shape[1:] for shape in own if p.stacked)]
    return set(map(squeezed, shapes))


def _stack_shapes(plan: Plan | None) -> set[tuple[int, ...]]:
    """Of a matrix in all of a stage's layers, as a pipeline holds it and its gradient."""
    if not plan or not plan.axes.stages:
        return set()
    own = [on_one_stage(p, plan.axes, one_layer=p.stacked) for p in plan.placements]
    shapes = {
        plan.axes.sharding(spec).shard_shape(p.shape) for p in own for spec in (p.stored, p.used)
    }
    depths = {*range(2, _MOST_LAYERS)} - {plan.schedule.buffers}  # Activations have that many.
    return {squeezed((n, *shape)) for shape in shapes if len(shape) > 1 for n in depths}


def _own_programs_memory(profile: Hardware, devices: list[Any]) -> int:
    """Attached GPUs say what this very program has."""
    return memory_limit(devices) or int(profile.memory_bytes * memory_share(JAX_MEMORY))


def _guess_roles(mesh: Mesh | None) -> Axes | None:
    """With no plan, only the standard names say what a mesh's axes do."""
    try:
        return Axes.of(mesh) if mesh else None
    except ShardingError:
        return None


def _collectives(
    replay: Replay, name: Callable[[Instruction], str], *, is_timed: bool
) -> tuple[Collective, ...]:
    alike = collections.defaultdict(list)
    for x, transfer in replay.transfers.items():
        alike[transfer, name(x)].append(x)
    rows = []
    for (transfer, cause), calls in alike.items():
        count = round(sum(replay.counts[x] for x in calls))
        rows.append(
            Collective(
                kind=transfer.kind,
                dtype="+".join(sorted({array.dtype for array in transfer.arrays})),
                bytes=sum(array.bytes for array in transfer.arrays),
                arrays=len(transfer.arrays),
                axes=transfer.axes,
                origin=cause,
                count=count,
                received_bytes=count * transfer.moved,
                ms=count * transfer.seconds * 1e3 if is_timed else None,
                exposed_ms=sum(replay.waits.get(x, 0) for x in calls) * 1e3 if is_timed else None,
            )
        )
    return tuple(sorted(rows, key=lambda row: -row.received_bytes))


def _compute_ms(replay: Replay) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for x, kernel in replay.kernels.items():
        totals[kernel.kind] += replay.counts[x] * kernel.seconds * 1e3
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _timeline(replay: Replay, name: Callable[[Instruction], str]) -> tuple[Span, ...]:
    return tuple(
        Span(e.stream, e.kind, f"{e.kind} {name(e.instruction)}", e.start * 1e3, e.seconds * 1e3)
        for e in replay.events
    )


def _not_understood(replay: Replay, name: Callable[[Instruction], str]) -> tuple[str, ...]:
    assumed = [f"{x.target or x.opcode} at {name(x)}: {why}" for x, why in replay.assumed.items()]
    unread = [f"an unread line, left out of every total: {line}" for line in replay.module.unread]
    return tuple(dict.fromkeys(assumed + unread))


def _notes(device: Any, profile: Hardware | None, hlo: str, *, has_plan: bool) -> Iterator[str]:
    if device.platform == "cpu":
        yield (
            "This is the CPU compiler's program, whose collectives and memory are not a GPU's, so "
            "no time is predicted. Compile for GPUs instead, as --hardware h100 does."
        )
    elif profile is None:
        yield f"There is no profile of the {device.device_kind}. For times, pass hardware=."
    elif not has_plan:
        yield "XLA gave no plan of its runtime, so launches and host synchronizations cost nothing."
    if STAND_IN_SCOPE in hlo:
        yield (
            f"jax {jax.__version__} cannot compile cuDNN attention without a GPU, so an opaque "
            "call with the same operands and results stands in for it."
        )
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") in ("2", "3"):
        yield "TF_CPP_MIN_LOG_LEVEL hides XLA's warnings, so rematerialization went unchecked."


def _nccl_notes(replay: Replay, profile: Hardware | None) -> Iterator[str]:
    """Each way of grouping the devices has a communicator, whose buffers JAX does not hold."""
    count = len({transfer.axes for transfer in replay.transfers.values()})
    room = round(profile.memory_bytes * (1 - memory_share())) if profile else math.inf
    if profile and profile.chip.capability >= 9 and count * NVLS_BYTES > room:
        yield (
            f"The step has {count} NCCL communicators. With NVLink SHARP they may take "
            f"{format_bytes(count * NVLS_BYTES)}, and JAX leaves {format_bytes(room)}. jshard "
            f"train turns that off. In your own program, set {NVLS_VARIABLE}=0."
        )


def _routing_notes(replay: Replay, imbalance: float) -> Iterator[str]:
    if replay.overflows:
        rounds = max(loop.rounds(imbalance) for loop in replay.overflows)
        yield (
            f"Experts are priced with the busiest at {imbalance:g} times the mean load. That takes "
            f"{rounds} rounds of overflow a layer. To try another, give --expert-imbalance."
        )


def _host_notes(size: int) -> Iterator[str]:
    if size > pool_bytes():
        yield (
            f"A host's GPUs offload {format_bytes(size)}, and XLA pins at most "
            f"{format_bytes(pool_bytes())} for a process. jshard train raises that limit. In your "
            f"own program, set {POOL_VARIABLE}."
        )


def attention_notes(hlo: str) -> Iterator[str]:
    for groups, stripes in sorted(set(re.findall(r"\bcontext\[(\d+)x(\d+)\]", hlo))):
        yield f"Across the context axis, attention uses {Split(int(groups), int(stripes))}."
    if re.search(r"\biterations\[[\d.]+\]", hlo):
        yield (
            "Attention runs in tiles, and skips the keys that a tile cannot see. It is priced as "
            "if each sequence were one document, so short documents take less."
        )
