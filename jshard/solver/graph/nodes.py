"""A traced gradient as one graph, with its loops opened and its dead code gone."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jshard.ir.factors import Factors, Shape, lettered, whole
from jshard.ir.primitives import BARRIERS, FREE, factors_of
from jshard.ir.program import Loop, Op, Program, Value
from jshard.ir.tracing import inner_programs

_CONSTRAINTS = ("sharding_constraint", "gradient_constraint", "reshard")
_WEIGHT_VIEWS = ("broadcast_in_dim", "convert_element_type")


@dataclasses.dataclass(eq=False)
class Span:
    """The whole computation, or one loop in it, as a range of positions."""

    start: int = 0
    end: int = 0
    repeat: int = 1  # how often its body runs in a microbatch
    outer: "Span | None" = None
    is_unrolled: bool = False

    def holds(self, position: int) -> bool:
        return self.start <= position <= self.end


@dataclasses.dataclass(eq=False, slots=True)
class Tensor:
    shape: Shape
    itemsize: int
    span: Span
    producer: Any = None  # a Node, or None for a constant, which is at hand in any layout
    slot: int = 0
    readers: list[tuple["Node", int]] = dataclasses.field(default_factory=list)
    weight: int | None = None  # the leaf that it is only a view of
    is_fenced: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    name: str
    factors: Factors
    inputs: list[Tensor]
    outputs: list[Tensor]
    span: Span
    position: int
    constraints: tuple[PartitionSpec, ...] | None = None  # of its inputs, then its outputs
    rule: Any = None  # the key that constrained it
    label: str = ""  # its name, from jshard.constrain
    weight: int | None = None  # of a "weight" or "gradient" node
    has_rule: bool = True
    batch_factor: int | None = None  # the factor that the batch's axes split
    sums_batch: bool = False  # it carries a gradient that is still partial on the batch's axes
    may_carry: bool = False  # it may carry a partial sum on another axis

    @property
    def joins_gradients(self) -> bool:
        """Whether it joins the gradients of runs of layers, which the passes do on their shards."""
        is_stacked = (x.producer and x.producer.name == "stack" for x in self.inputs)
        return self.name == "concatenate" and self.sums_batch and all(is_stacked)


class Graph:
    """With `unroll`, a scan over layers stands for the same layers written out."""

    def __init__(
        self, program: Program, leaves: int, arrays: int, trained: Sequence[int], unroll: bool
    ) -> None:
        self.nodes: list[Node] = []
        self.of_op: dict[Op, Node] = {}
        self.whole, self._unroll = Span(), unroll
        self._rules: dict[tuple[Any, ...], Factors | None] = {}
        self._slices: dict[Tensor, Tensor] = {}
        inputs = []
        for i, x in enumerate(program.inputs):
            name = "weight" if i < leaves else "batch" if i < leaves + arrays else "key"
            node = self._identity(name, [], [x.shape], x.itemsize, self.whole)
            node.weight = node.outputs[0].weight = i if i < leaves else None
            inputs += node.outputs
        self.weights, self.batch = self.nodes[:leaves], self.nodes[leaves : leaves + arrays]

        results = self._add(program, inputs, self.whole)
        ends = [self._identity("output", [x], [], 0, self.whole) for x in results]
        self.gradients = dict(zip(trained, ends, strict=False))
        for i, node in self.gradients.items():
            node.name, node.weight = "gradient", i
        self.whole.end = len(self.nodes)
        backward = (node.position for op, node in self.of_op.items() if op.is_backward)
        self.backward_start = min(backward, default=self.whole.end)
        self._keep([*self.weights, *self.batch, *ends])
        self.matmuls = [node for node in self.nodes if node.factors.kind == "matmul"]

    def next_matmul(self, position: int) -> Node | None:
        """The first at or after `position`."""
        i = bisect.bisect_left(self.matmuls, position, key=lambda node: node.position)
        return self.matmuls[i] if i < len(self.matmuls) else None

    def _keep(self, needed: list[Node]) -> None:
        live = set(needed)
        while needed:
            for x in needed.pop().inputs:
                if x.producer and x.producer not in live:
                    live.add(x.producer)
                    needed.append(x.producer)
        self.nodes = [node for node in self.nodes if node in live]
        self.of_op = {op: node for op, node in self.of_op.items() if node in live}
        for node in self.nodes:
            for slot, x in enumerate(node.inputs):
                x.readers.append((node, slot))

    def _node(
        self, name: str, factors: Factors, inputs: list[Tensor], results: Sequence[Any], span: Span
    ) -> Node:
        node = Node(name, factors, inputs, [], span, len(self.nodes))
        node.outputs = [Tensor(x.shape, x.itemsize, span, node, i) for i, x in enumerate(results)]
        self.nodes.append(node)
        return node

    def _identity(
        self, name: str, inputs: list[Tensor], results: list[Shape], itemsize: int, span: Span
    ) -> Node:
        """A node whose arrays all have one layout, but for a leading dimension of iterations."""
        shapes = [*(x.shape for x in inputs), *results]
        rank = min(map(len, shapes))
        labels = [[*[None] * (len(shape) - rank), *range(rank)] for shape in shapes]
        kind = "view" if name in ("enter", "constraint") else "boundary"
        factors = lettered(kind, shapes, labels[: len(inputs)], labels[len(inputs) :])
        return self._node(
            name, factors, inputs, [Value(s, np.dtype(f"V{itemsize}")) for s in results], span
        )

    def _add(self, program: Program, args: Sequence[Tensor], span: Span) -> list[Tensor]:
        values = {x: Tensor(x.shape, x.itemsize, span) for x in program.constants}
        values.update(zip(program.inputs, args, strict=True))
        for op in program.ops:
            inputs = [values[x] for x in op.inputs]
            if op.name == "add" and _is_zero(program.constants.get(op.inputs[0])):
                values[op.outputs[0]] = inputs[1]  # As Python's sum begins. XLA drops it.
                continue
            values.update(zip(op.outputs, self._operation(op, inputs, span), strict=True))
        return [values[x] for x in program.outputs]

    def _operation(self, op: Op, inputs: list[Tensor], span: Span) -> list[Tensor]:
        if isinstance(op.run, Loop):
            return self._loop(op.run, inputs, span)
        if op.name in _CONSTRAINTS and inputs[0].producer and inputs[0].weight is None:
            return self._constraint(op, inputs[0], span)
        if op.name in FREE or op.name in _CONSTRAINTS:  # The plan alone lays out a weight.
            for x in inputs:
                x.is_fenced |= op.name in BARRIERS
            return inputs
        if not any(x.producer for x in inputs):
            return [Tensor(x.shape, x.itemsize, span) for x in op.outputs]
        source = inputs[0].producer
        if op.name == "gather" and source and source.name == "convert_element_type":
            inputs[0] = source.inputs[0]  # XLA converts only what is picked.
        # The layers of one jitted function share their equations' parameters.
        key = op.name, id(op.params), *(x.shape for x in op.inputs)
        if key not in self._rules:
            self._rules[key] = factors_of(op)
        factors = self._rules[key]
        node = self._node(op.name, factors or whole(op, _flops(op)), inputs, op.outputs, span)
        self.of_op[op], node.has_rule = node, factors is not None
        if op.name == "shard_map":
            node.constraints, node.has_rule = (
                (*op.params["in_specs"], *op.params["out_specs"]),
                True,
            )
        elif factors and (factors.kind == "view" or op.name in _WEIGHT_VIEWS):
            node.outputs[0].weight = inputs[0].weight
        return node.outputs

    def _constraint(self, op: Op, x: Tensor, span: Span) -> list[Tensor]:
        """A constraint that names every dimension is kept, and a name may be given one."""
        spec = getattr(op.params.get("sharding") or op.params.get("dst_sharding"), "spec", None)
        is_whole = spec is not None and all(e is not PartitionSpec.UNCONSTRAINED for e in spec)
        name = op.params.get("scope", "")
        if not is_whole and not name.startswith("@"):
            return [x]
        node = self._identity("constraint", [x], [x.shape], x.itemsize, span)
        node.label, node.rule = name if name.startswith("@") else "", op.params.get("rule")
        if spec is not None and is_whole:
            node.constraints = spec, spec
        return node.outputs

    def _loop(self, loop: Loop, inputs: list[Tensor], outer: Span) -> list[Tensor]:
        constants, stacks = inputs[: loop.constant_count], inputs[loop.first_stack :]
        span = Span(len(self.nodes), 0, outer.repeat * loop.length, outer)
        span.is_unrolled = self._unroll and any(x.weight is not None for x in stacks)

        def enter(name: str, x: Tensor, shape: Shape) -> Tensor:
            if not x.producer:
                return Tensor(shape, x.itemsize, span)
            if name == "unstack" and span.is_unrolled and x in self._slices:
                return self._slices[x]
            [inner] = self._identity(name, [x], [shape], x.itemsize, span).outputs
            inner.weight = x.weight
            return inner

        firsts = inputs[loop.constant_count : loop.first_stack]
        carries = [self._identity("carry", [x, x], [x.shape] * 2, x.itemsize, span) for x in firsts]
        args = [enter("enter", x, x.shape) for x in constants]
        args += [node.outputs[0] for node in carries]
        args += [enter("unstack", x, x.shape[1:]) for x in stacks]
        results = self._add(loop.body, args, span)
        for node, x in zip(carries, results, strict=False):
            node.inputs[1] = x
        outputs = [node.outputs[1] for node in carries]
        for x in results[loop.carry_count :]:
            outputs += self._identity(
                "stack", [x], [(loop.length, *x.shape)], x.itemsize, span
            ).outputs
            outputs[-1].weight = x.weight
            if span.is_unrolled:
                self._slices[outputs[-1]] = x
        for x in outputs:
            x.span = outer
        span.end = len(self.nodes)
        return outputs


def _is_zero(constant: Any) -> bool:
    return np.shape(constant) == () and not isinstance(constant, jax.Array) and constant == 0


def _flops(op: Op) -> float:
    """The arithmetic in an operation's bodies: a `cond`'s largest, or a `while`'s once."""
    if isinstance(op.run, Loop):
        return op.run.length * sum(map(_flops, op.run.body.ops))
    if factors := factors_of(op):
        return factors.flops
    return max((sum(map(_flops, body.ops)) for body in inner_programs(op)), default=0)
