"""What a step's temporary memory holds, as it runs and at its peak."""

import collections
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jshard.inspection.compiled import compiling
from jshard.inspection.compiled.buffers import Buffer, Lifetimes
from jshard.inspection.compiled.hlo import Array, Instruction, Module
from jshard.inspection.records import Holder, MemoryCurve
from jshard.utils.source_lines import users_line

ACTIVATIONS, GATHERED, GRADIENTS = "activations", "gathered weights", "gradients"
GAPS = "gaps between buffers"
_POINTS, _MOST_VISITED, _SMALL_BYTES = 400, 500, 64
_CALLER = compiling.__file__  # Frames from this one outward are not the step's.
_COMPUTING = ("custom-call", "fusion", "dot")
_LAYER = re.compile(r"(?:layers|blocks|h)[/_](\d+)[/_]")
_PASSING_ON = ("get-tuple-element", "bitcast", "copy", "tuple", "opt-barrier")


class WeightShapes(NamedTuple):
    """On one device, each `squeezed`."""

    alone: set[tuple[int, ...]]
    on_stages: set[tuple[int, ...]]  # a pipeline's stacks


class _Label(NamedTuple):
    kind: str
    origin: str
    layer: int | None


class _Held(NamedTuple):
    """A buffer, with the instructions whose values take turns in it, as a loop's do."""

    buffer: Buffer
    makers: list[Instruction]

    @property
    def array(self) -> Array | None:
        arrays = (array for x in self.makers for array in x.arrays)
        return next((array for array in arrays if array.bytes == self.buffer.size), None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape if self.array else ()


def find_holders(
    module: Module,
    lifetimes: Lifetimes,
    total: int,
    weight_shapes: WeightShapes,
    depths: Collection[int],
    name: Callable[[Instruction], str],
) -> tuple[tuple[Holder, ...], MemoryCurve | None]:
    """The holders add up to `total`, the size of the allocation. `depths` are of stacks."""
    if not lifetimes.buffers:
        return (), None
    instructions = {x.name: x for own in module.computations.values() for x in own.instructions}
    merged = _merged(lifetimes, instructions)
    buffers, kinds = [x.buffer for x in merged], [_kind(x, weight_shapes) for x in merged]

    count = max(buffer.last for buffer in buffers) + 1
    changes = {kind: [0] * (count + 1) for kind in (ACTIVATIONS, GATHERED, GRADIENTS)}
    for buffer, kind in zip(buffers, kinds, strict=True):
        changes[kind][buffer.first] += buffer.size
        changes[kind][buffer.last + 1] -= buffer.size
    held = {kind: list(itertools.accumulate(own))[:count] for kind, own in changes.items()}
    totals = list(map(sum, zip(*held.values(), strict=True)))
    peak = totals.index(max(totals))

    sizes, end = collections.Counter[_Label](), 0
    layers = _layers([instructions.get(each) for each in lifetimes.order])
    for own, kind in zip(merged, kinds, strict=True):
        if not own.buffer.first <= peak <= own.buffer.last:
            continue
        stop = own.buffer.offset + own.buffer.size
        size, end = max(0, stop - max(end, own.buffer.offset)), max(end, stop)  # none twice
        writers = [x for x in own.makers if _writes_slice(module, x)]
        origin = _origin(module, (writers or own.makers)[0], name)
        is_stack = writers and own.shape and own.shape[0] in depths
        owners: Any = range(own.shape[0]) if is_stack else [layers.get(own.makers[0])]
        for i, layer in enumerate(owners):
            sizes[_Label(kind, origin, layer)] += (size + i) // len(owners)
    sizes[_Label(GAPS, "", None)] = total - sizes.total()
    holders = tuple(Holder(*label, size) for label, size in sizes.most_common() if size > 0)

    edges = sorted({count * i // _POINTS for i in range(_POINTS + 1)})
    fullest = [max(range(a, b), key=totals.__getitem__) for a, b in itertools.pairwise(edges)]
    curves = {kind: tuple(own[i] for i in fullest) for kind, own in held.items()}
    return holders, MemoryCurve(tuple(i / count for i in fullest), curves)


def _writes_slice(module: Module, x: Instruction) -> bool:
    inside = (
        [y for own in module.called(x) for y in own.instructions] if x.opcode == "fusion" else []
    )
    return any(y.opcode == "dynamic-update-slice" for y in (x, *inside))


def _origin(module: Module, made: Instruction, name: Callable[[Instruction], str]) -> str:
    """A scan's copy has no line of the model's, so it goes by the nearest operand that has."""
    waiting, seen = collections.deque([made]), set[Instruction]()
    while waiting and len(seen) < _MOST_VISITED:
        x = _past_barriers(waiting.popleft())
        if "reduce[" in x.op_name or ("gather[" in x.op_name and x is made):
            return name(x)
        if x in seen:
            continue
        seen.add(x)
        frames = [] if "gather[" in x.op_name else list(module.frames(x))
        traced = itertools.takewhile(lambda frame: frame[0] != _CALLER, frames)
        if lines := [line for frame in traced if (line := users_line([frame]))]:
            callers = [
                line for line in lines if line.partition(":")[0] != lines[0].partition(":")[0]
            ]
            return f"{lines[0]} from {callers[0]}" if callers else lines[0]
        if x.opcode == "custom-call" and x.operands:  # A rewritten scan has lost its lines.
            weights = [y for y in map(_source, x.operands) if "gather[" in y.op_name]
            if weights:
                return f"the product with {name(weights[0])}"
            break
        inside = [own.root for own in module.called(x)] if x.opcode == "fusion" else []
        waiting += [y for y in (*inside, *x.operands) if y not in seen and y.bytes > _SMALL_BYTES]
    return f"an array of {max(made.arrays, key=lambda array: array.bytes, default='')}"


def _past_barriers(x: Instruction) -> Instruction:
    while x.opcode == "get-tuple-element" and x.operands:
        whole = (
            x.operands[0].operands[0] if x.operands[0].opcode == "opt-barrier" else x.operands[0]
        )
        if whole.opcode != "tuple":
            break
        x = whole.operands[int(x.find(r"\bindex=(\d+)") or 0)]
    return x


def _maker(
    buffer: Buffer, order: list[str], instructions: Mapping[str, Instruction]
) -> Instruction | None:
    """From jax 0.12, HLO's text leaves out what an asynchronous start wraps, so this is that."""
    if buffer.instruction in instructions:
        return instructions[buffer.instruction]
    kind = f"{buffer.instruction.partition('.')[0]}-start"
    nearby = map(instructions.get, order[buffer.first : buffer.last + 1])
    starts = (x for x in nearby if x and x.opcode in (kind, "async-start"))
    return next((x for x in starts if any(y.bytes == buffer.size for y in x.arrays)), None)


def _merged(lifetimes: Lifetimes, instructions: Mapping[str, Instruction]) -> list[_Held]:
    """In the order of their offsets."""
    found: list[_Held] = []
    for x in sorted(lifetimes.buffers, key=lambda x: (x.offset, x.size, x.first)):
        if (maker := _maker(x, lifetimes.order, instructions)) is None:
            continue
        before = found[-1].buffer if found else None
        if (
            not before
            or (before.offset, before.size) != (x.offset, x.size)
            or x.first > before.last
        ):
            found.append(_Held(x, [maker]))
        elif before.first < before.last == x.first < x.last and maker.opcode in _COMPUTING:
            ended = found[-1]._replace(buffer=before._replace(last=before.last - 1))
            found[-1:] = [ended, _Held(x, [maker])]  # It is written over its operand.
        else:
            found[-1] = _Held(
                before._replace(last=max(before.last, x.last)), [*found[-1].makers, maker]
            )
    return found


def _layers(order: list[Instruction | None]) -> dict[Instruction, int]:
    """An instruction is of the layer whose weight it names, or else whose weight was last read."""
    found, current = {}, None
    for x in filter(None, order):
        if (own := _named_layer(x)) is None and x.opcode in _COMPUTING:
            weights = [y for y in map(_source, x.operands) if _is_weight(y)]
            named = [layer for layer in map(_named_layer, weights) if layer is not None]
            current = named[0] if named else None if weights else current
        is_named = own is not None or "gather[" in x.op_name or "reduce[" in x.op_name
        if (layer := own if is_named else current) is not None:
            found[x] = layer
    return found


def _source(x: Instruction) -> Instruction:
    x = _past_barriers(x)
    while x.operands and not _is_weight(x) and (x.opcode in _PASSING_ON or len(x.operands) == 1):
        x = _past_barriers(x.operands[0])
    return x


def _is_weight(x: Instruction) -> bool:
    return "gather[" in x.op_name or (x.opcode == "parameter" and "params" in x.name)


def _named_layer(x: Instruction) -> int | None:
    found = _LAYER.search(x.name if x.opcode == "parameter" else x.op_name)
    return int(found[1]) if found else None


def _kind(held: _Held, weight_shapes: WeightShapes) -> str:
    """XLA keeps no such record, so it goes by names and by whether it is shaped like a weight."""
    names = " ".join(x.op_name for x in held.makers)
    if "gather[" in names:
        return GATHERED
    if "reduce[" in names:
        return GRADIENTS
    if held.array and squeezed(held.shape) in weight_shapes.on_stages:
        return GRADIENTS if held.array.dtype == "f32" else GATHERED
    if squeezed(held.shape) not in weight_shapes.alone:
        return ACTIVATIONS
    return GATHERED if "convert" in names and "transpose(" not in names else GRADIENTS


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size > 1))
