"""The operands and results of the operations that use a weight, forward and backward."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jshard.ir.primitives import BARRIERS, VIEWS, is_linear
from jshard.ir.program import Loop, Op, Program, Value

_PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(frozen=True)
class WeightUse:
    weight: int  # its position among the leaves
    role: str  # "in", "out", "in_grad" or "out_grad"
    program: Program  # the whole, or a loop's body
    op: Op
    slot: int

    @property
    def is_result(self) -> bool:
        return self.role in ("out", "in_grad")

    @property
    def value(self) -> Value:
        return (self.op.outputs if self.is_result else self.op.inputs)[self.slot]


class _Access(NamedTuple):
    weight: int
    program: Program
    op: Op
    slots: list[int]  # of the arrays that it reads, weights aside


def find_weight_uses(
    program: Program, weights: Mapping[Value, int], gradients: Mapping[Value, int]
) -> list[WeightUse]:
    """`weights` are among the inputs of `program`, and `gradients` among its outputs."""
    views = dict(weights)
    accesses = list(_uses(program, views))
    gradient_sums = list(_gradient_sums(program, dict(gradients)))
    # A custom derivative may take its gradients at once, in what JAX calls the forward pass.
    early = {(m.weight, x) for m in gradient_sums if not m.op.is_backward for x in m.op.inputs}
    contractions: dict[tuple[int, Program], object] = {}
    uses: list[WeightUse] = []
    cotangents: set[Value] = set()
    shapes = collections.defaultdict(set)
    for weight, body, op, slots in accesses:
        is_backward = op.is_backward
        if op.name == "dot_general" and slots and not is_backward:
            contracted = op.params["dimension_numbers"][0][1 - slots[0]]
            is_reversed = contractions.setdefault((weight, body), contracted) != contracted
            is_backward = is_reversed and (weight, op.inputs[slots[0]]) in early
        reads, writes = ("out_grad", "in_grad") if is_backward else ("in", "out")
        found = [WeightUse(weight, reads, body, op, slot) for slot in slots]
        found += [
            WeightUse(weight, writes, body, op, i) for i, x in enumerate(op.outputs) if x.shape
        ]
        for use in found:
            shapes[weight, use.role].add(use.value.shape)
        cotangents.update(use.value for use in found if use.role == "out_grad")
        uses += found

    for weight, body, op, slots in gradient_sums:
        # JAX puts the cotangent first in a matmul, and last in a convolution or a scatter.
        usual = 0 if op.name == "dot_general" else len(op.inputs) - 1
        cotangent = next((slot for slot in slots if op.inputs[slot] in cotangents), usual)
        for slot in slots:
            role, like = ("out_grad", "out") if slot == cotangent else ("in", "in")
            if op.inputs[slot] not in views and op.inputs[slot].shape in shapes[weight, like]:
                uses.append(WeightUse(weight, role, body, op, slot))
    return uses


def _uses(program: Program, views: dict[Value, int]) -> Iterator[_Access]:
    for op in program.ops:
        if views.keys().isdisjoint(op.inputs):
            continue
        if isinstance(op.run, Loop):
            _copy(op.inputs, op.run.body.inputs, views)
            yield from _uses(op.run.body, views)
        elif op.name in BARRIERS:
            _copy(op.inputs, op.outputs, views)
        elif op.name in VIEWS or op.name == "sharding_constraint":
            _copy(op.inputs[:1], op.outputs, views)
        else:
            slots = [i for i, x in enumerate(op.inputs) if x.shape and x not in views]
            for weight in dict.fromkeys(views[x] for x in op.inputs if x in views):
                yield _Access(weight, program, op, slots)


def _gradient_sums(program: Program, gradients: dict[Value, int]) -> Iterator[_Access]:
    """The operations that sum a weight's gradient over the batch."""
    for op in reversed(program.ops):
        weight = next((gradients[x] for x in op.outputs if x in gradients), None)
        if weight is None:
            continue
        arrays = [i for i, x in enumerate(op.inputs) if x.shape]
        shrinks = op.name == "reduce_sum" and op.inputs[0].size > op.outputs[0].size
        if isinstance(op.run, Loop):
            _copy(op.outputs, op.run.body.outputs, gradients)
            yield from _gradient_sums(op.run.body, gradients)
        elif shrinks or op.name in _PRODUCTS:
            yield _Access(weight, program, op, arrays)
        elif op.name == "scatter-add":
            yield _Access(weight, program, op, [2])
        elif is_linear(op) or op.name in ("add", "mul", "div"):
            gradients.update((op.inputs[i], weight) for i in arrays)


def _copy(sources: list[Value], targets: list[Value], marks: dict[Value, int]) -> None:
    marks.update([(y, marks[x]) for x, y in zip(sources, targets, strict=True) if x in marks])
