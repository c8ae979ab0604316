"""Make tensor parallelism's collectives operations of their own, which the scheduler can place.

A model only implies them. A constraint that drops a tensor axis is an all-gather. A matmul that
contracts a split dimension, followed by a constraint, is a reduce-scatter or an all-reduce.
Whatever fits neither pattern is left to XLA's partitioner. A collective that is written out, as
the experts' all-to-alls are, only needs to be marked.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jshard.ir.primitives import COLLECTIVES, FREE, IDENTITIES
from jshard.ir.program import Loop, Op, Program, Send, Value, single
from jshard.ir.tracing import inner_programs
from jshard.passes.signature import Signature
from jshard.passes.tensor.token_order import Reorderer, token_dims
from jshard.passes.tensor.transfers import Transfer
from jshard.passes.views import SPLIT_SUMS
from jshard.sharding.axes import Axes
from jshard.utils.partition_specs import Dims, dims_of

_ADDS = ("add", "add_any")
# A sum's layout is that of the constraint that follows these.
_ON_THE_WAY = FREE - {"barrier", "optimization_barrier"} | {
    *_ADDS,
    "convert_element_type",
    "custom_jvp_call",
}
_PARTS = "parts"


def expose_tensor_collectives(program: Program, signature: Signature) -> Program:
    plan = signature.plan
    sends = plan.axes.tensor or plan.axes.experts
    if not (sends and plan.overlap and signature.gradients):
        return program
    program = program.copy()
    _Exposer(program, plan.axes).run()
    return program


def split_tensor_sums(program: Program, signature: Signature) -> Program:
    """Have each matmul whose sum was exposed give one partial sum for each device."""
    program = program.copy()
    for op in program.walk():
        if _PARTS in op.params:
            op.run = functools.partial(_by_parts, op.run, *op.params[_PARTS])
    return program


def _by_parts(
    run: Callable[..., Sequence[Any]], parts: int, dims: Sequence[int], *inputs: jax.Array
) -> Sequence[Any]:
    operands = [
        x.reshape(*x.shape[:dim], parts, x.shape[dim] // parts, *x.shape[dim + 1 :])
        for x, dim in zip(inputs, dims, strict=False)
    ]
    scales = inputs[len(dims) :]  # FP8's
    return jax.vmap(run, (*dims, *[None] * len(scales)))(*operands, *scales)


class _Exposer:
    def __init__(self, program: Program, axes: Axes) -> None:
        self._program, self._axes = program, axes
        self._readers: dict[Value, list[Op | None]] = collections.defaultdict(list)
        for op in [*program.ops, None]:
            for x in op.inputs if op else program.outputs:
                self._readers[x].append(op)
        self._reorderer = Reorderer()
        self._layouts: dict[Value, tuple[Value, Dims]] = {}  # and the first value that had it
        self._gathers: dict[tuple[Value, Dims], Value] = {}

    def run(self) -> None:
        sums = {
            root: op for root, matmuls in self._sums().items() if (op := self._sum(root, matmuls))
        }
        ops = []
        for op in self._program.ops:
            if isinstance(op.run, Loop):
                _Exposer(op.run.body, self._axes).run()
            elif op.name == "shard_map":
                op.collective = self._written_by_hand(op)
            total = sums.get(op.outputs[0]) if op.outputs else None
            if total:
                op.outputs[0] = total.inputs[0]
            ops += self._gather(op) or self._reorderer.rewrite(op)
            ops += [total] if total else []
        self._program.ops = ops

    def _sums(self) -> dict[Value, list[Op]]:
        """The unreduced matmuls that are added up into each value, and into nothing else."""
        sums: dict[Value, list[Op]] = {}
        for op in self._program.ops:
            if self._summed_axes(op):
                sums[op.outputs[0]] = [op]
            elif op.name in _ADDS and all(
                x in sums and self._readers[x] == [op] for x in op.inputs
            ):
                is_alike = len({(self._summed_axes(sums[x][0]), x.shape) for x in op.inputs}) == 1
                if is_alike:
                    sums[op.outputs[0]] = [matmul for x in op.inputs for matmul in sums.pop(x)]
        return sums

    def _summed_axes(self, op: Op) -> tuple[str, ...]:
        sums = list(op.params.get(SPLIT_SUMS, {}).values())
        return sums[0] if len(sums) == 1 and set(sums[0]) <= set(self._axes.tensor) else ()

    def _sum(self, root: Value, matmuls: list[Op]) -> Op | None:
        names, constraints = self._summed_axes(matmuls[0]), self._constraints_after(root)
        layout = self._layout(constraints[-1]) if constraints else None
        if layout is None or not (transfer := Transfer.between(self._axes, root, layout, names)):
            return None
        for op in constraints[:-1]:
            op.name, op.run = "alias", lambda x: [x]
        if not all(token_dims(op, op.outputs[0]) for op in matmuls):
            transfer = dataclasses.replace(transfer, order=None)
        for op in matmuls:
            [pair] = op.params[SPLIT_SUMS]
            dims = [own[pair] for own in op.params["dimension_numbers"][0]]
            op.is_unreduced, op.params = False, {**op.params, _PARTS: (transfer.devices, dims)}
            if transfer.order:
                self._reorderer.scattered[op] = transfer.order
        total = single("tensor_sum", [dataclasses.replace(root)], root, transfer.add_up)
        total.collective, total.origin = transfer.summing, constraints[-1].origin
        return total

    def _constraints_after(self, value: Value) -> list[Op]:
        """The first constraint on the way, and those that follow with no other reader between."""
        found: list[Op] = []
        while True:
            readers = self._readers[value]
            onward = ("sharding_constraint", *(IDENTITIES if found else _ON_THE_WAY))
            op = next((op for op in readers if op and op.name in onward), None)
            if op is None or op.outputs[0].shape != value.shape or (found and len(readers) > 1):
                return found
            if op.name == "sharding_constraint":
                if found and self._is_split(found[-1]):
                    return found
                found.append(op)
            value = op.outputs[0]

    def _is_split(self, constraint: Op) -> bool:
        layout = self._layout(constraint) or ()
        return any(name in self._axes.tensor for names in layout for name in names)

    def _layout(self, constraint: Op) -> Dims | None:
        sharding, shape = constraint.params["sharding"], constraint.outputs[0].shape
        spec = getattr(sharding, "spec", None)
        if spec is None or sharding.mesh.shape != self._axes.mesh.shape:
            return None
        if constraint.params.get("unconstrained_dims") or PartitionSpec.UNCONSTRAINED in tuple(
            spec
        ):
            return None
        return tuple(map(self._axes.wide, dims_of(spec, len(shape))))

    def _gather(self, op: Op) -> list[Op]:
        """What replaces `op`, if it is a constraint that gathers."""
        if op.name in IDENTITIES and op.inputs[0] in self._layouts:
            self._layouts[op.outputs[0]] = self._layouts[op.inputs[0]]
        if op.name != "sharding_constraint" or (after := self._layout(op)) is None:
            return []
        [source], [target] = op.inputs, op.outputs
        first, before = self._layouts.get(source, (source, after))
        self._layouts[target] = first if before == after else target, after
        names = tuple(x for old, new in zip(before, after, strict=True) for x in old[len(new) :])
        transfer = names and Transfer.between(self._axes, source, before, names)
        if not transfer or transfer.whole != after or not set(names) <= set(self._axes.tensor):
            return []
        if earlier := self._gathers.get(
            (first, after)
        ):  # A barrier would stop XLA from sharing it.
            return self._reorderer.rewrite(single("alias", [earlier], target, lambda x: x))
        self._gathers[first, after] = target
        if not self._only_matmuls_read(target):
            transfer = dataclasses.replace(transfer, order=None)
        travelled = dataclasses.replace(target) if transfer.order else target
        gather = single("tensor_gather", [source], travelled, transfer.gather)
        gather.collective, gather.origin = transfer.gathering, op.origin
        if transfer.order is None:
            return [gather]
        return [gather, self._reorderer.arrive(travelled, target, transfer.order)]

    def _only_matmuls_read(self, value: Value) -> bool:
        return all(
            op is not None
            and (
                self._only_matmuls_read(op.outputs[0])
                if op.name in IDENTITIES
                else token_dims(op, value) is not None
            )
            for op in self._readers[value]
        )

    def _written_by_hand(self, op: Op) -> Send | None:
        """What a `shard_map` sends, if that is all that it does, as in `jshard.manual`."""
        [body] = inner_programs(op)
        sent = [inner for inner in body.ops if inner.name in COLLECTIVES]
        if len(sent) != 1 or len(op.inputs) != 1 or len(op.outputs) != 1:
            return None
        [inner] = sent
        names = inner.params.get("axis_name", inner.params.get("axes"))
        names = names if isinstance(names, tuple) else (names,)
        if not set(names) <= {*self._axes.tensor, *self._axes.experts}:
            return None
        size = max(math.prod(x.shape) * x.itemsize for x in (*inner.inputs, *inner.outputs))
        return Send(COLLECTIVES[inner.name], names, size)
