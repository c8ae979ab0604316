"""What a step's temporary memory holds, as it runs and at its peak."""

import collections
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from jshard.inspection.compiled.buffers import Buffer, Lifetimes
from jshard.inspection.compiled.hlo import Instruction, Module
from jshard.inspection.records import Holder, MemoryCurve
from jshard.utils.source_lines import users_line

ACTIVATIONS, GATHERED, GRADIENTS = "activations", "gathered weights", "gradients"
GAPS = "gaps between buffers"
_POINTS = 400
_LAYER = re.compile(r"(?:layers|blocks|h)[/_](\d+)[/_]")
_PASSING_ON = ("get-tuple-element", "bitcast", "copy", "tuple", "opt-barrier")


class _Label(NamedTuple):
    kind: str
    origin: str
    layer: int | None


def find_holders(
    module: Module,
    lifetimes: Lifetimes,
    total: int,
    weight_shapes: set[tuple[int, ...]],
    name: Callable[[Instruction], str],
) -> tuple[tuple[Holder, ...], MemoryCurve | None]:
    """The holders add up to `total`, the size of the allocation."""
    if not lifetimes.buffers:
        return (), None
    instructions = {x.name: x for own in module.computations.values() for x in own.instructions}
    buffers = _merged([x for x in lifetimes.buffers if x.instruction in instructions])
    layers = _layers([instructions.get(each) for each in lifetimes.order])
    labels = []
    for buffer in buffers:
        x = instructions[buffer.instruction]
        labels.append(
            _Label(_kind(x, buffer, weight_shapes), _origin(module, x, name), layers.get(x))
        )

    count = max(buffer.last for buffer in buffers) + 1
    changes = {kind: [0] * (count + 1) for kind in (ACTIVATIONS, GATHERED, GRADIENTS)}
    for buffer, label in zip(buffers, labels, strict=True):
        changes[label.kind][buffer.first] += buffer.size
        changes[label.kind][buffer.last + 1] -= buffer.size
    held = {kind: list(itertools.accumulate(own))[:count] for kind, own in changes.items()}
    totals = list(map(sum, zip(*held.values(), strict=True)))
    peak = totals.index(max(totals))

    sizes, end = collections.Counter[_Label](), 0
    live = (
        (x, label) for x, label in zip(buffers, labels, strict=True) if x.first <= peak <= x.last
    )
    for buffer, label in sorted(live, key=lambda pair: pair[0].offset):  # No byte counts twice.
        sizes[label] += max(0, buffer.offset + buffer.size - max(end, buffer.offset))
        end = max(end, buffer.offset + buffer.size)
    sizes[_Label(GAPS, "", None)] = total - sizes.total()
    holders = tuple(Holder(*label, size) for label, size in sizes.most_common() if size > 0)

    edges = sorted({count * i // _POINTS for i in range(_POINTS + 1)})
    fullest = [max(range(a, b), key=totals.__getitem__) for a, b in itertools.pairwise(edges)]
    curves = {kind: tuple(own[i] for i in fullest) for kind, own in held.items()}
    return holders, MemoryCurve(tuple(i / count for i in fullest), curves)


def _origin(module: Module, x: Instruction, name: Callable[[Instruction], str]) -> str:
    """A line that many layers share, such as a matmul's, comes with its caller's."""
    while not x.op_name and x.users:  # XLA made it, as it does a loop's carry.
        x = x.users[0]
    own, frames = name(x), list(module.frames(x))
    lines = [line for frame in frames if (line := users_line([frame]))]
    if own not in lines:
        return own
    callers = [line for line in lines if line.partition(":")[0] != own.partition(":")[0]]
    return f"{own} from {callers[0]}" if callers else own


def _merged(buffers: list[Buffer]) -> list[Buffer]:
    """Values that take turns in one buffer, as a loop's do, go by the last that is computed."""
    found: list[Buffer] = []
    for x in sorted(buffers, key=lambda x: (x.offset, x.size, x.first)):
        before = found[-1] if found else None
        if not before or before[1:3] != x[1:3] or x.first > before.last:
            found.append(x)
        elif x.first == before.last and x.last > before.last and before.first < before.last:
            found[-1:] = [before._replace(last=before.last - 1), x]  # It is written in place.
        else:
            is_plumbing = x.instruction.startswith(("while", "arg_tuple", "param", "cond"))
            named = before if is_plumbing else x
            found[-1] = named._replace(first=before.first, last=max(before.last, x.last))
    return found


def _layers(order: list[Instruction | None]) -> dict[Instruction, int]:
    """An instruction is of the layer whose weight it names, or else whose weight was last read."""
    found, current = {}, None
    for x in filter(None, order):
        if (own := _named_layer(x)) is None and x.opcode in ("custom-call", "fusion", "dot"):
            weights = [y for y in map(_source, x.operands) if _is_weight(y)]
            named = [layer for layer in map(_named_layer, weights) if layer is not None]
            current = named[0] if named else None if weights else current
        is_named = own is not None or "gather[" in x.op_name or "reduce[" in x.op_name
        if (layer := own if is_named else current) is not None:
            found[x] = layer
    return found


def _source(x: Instruction) -> Instruction:
    while x.operands and not _is_weight(x) and (x.opcode in _PASSING_ON or len(x.operands) == 1):
        x = x.operands[0]
    return x


def _is_weight(x: Instruction) -> bool:
    return "gather[" in x.op_name or (x.opcode == "parameter" and "params" in x.name)


def _named_layer(x: Instruction) -> int | None:
    found = _LAYER.search(x.name if x.opcode == "parameter" else x.op_name)
    return int(found[1]) if found else None


def _kind(x: Instruction, buffer: Buffer, weight_shapes: set[tuple[int, ...]]) -> str:
    """XLA keeps no such record, so it goes by names and by whether it is shaped like a weight."""
    if "gather[" in x.op_name:
        return GATHERED
    if "reduce[" in x.op_name:
        return GRADIENTS
    shapes = (squeezed(array.shape) for array in x.arrays if array.bytes == buffer.size)
    if weight_shapes.isdisjoint(shapes):
        return ACTIVATIONS
    return GATHERED if "convert" in x.op_name and "transpose(" not in x.op_name else GRADIENTS


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size > 1))
