"""Write a schedule into a program, as dependencies that XLA cannot undo.

One optimization barrier stands wherever something ends and something else starts. It holds the
results of the first and an operand of the second. All that XLA's scheduler has left to hide a
collective behind is then the kernels that were chosen for it, and it cannot merge two collectives.
"""

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterable

from jshard.ir.primitives import IDENTITIES, is_fp8_matmul
from jshard.ir.program import Loop, Op, Program, Value, barrier
from jshard.passes.scheduling.graph import Graph
from jshard.passes.scheduling.timing import Event
from jshard.passes.scheduling.work import READ_WEIGHT

# cuBLAS does these in a matmul's own kernel, unless a barrier comes between.
_EPILOGUES = {"add", "add_any", "reduce_precision", "reshape", "transpose", "sharding_constraint"}


def enforce(program: Program, graph: Graph, events: Iterable[Event], *, is_strict: bool) -> None:
    """Unless `is_strict`, kernels with no collective round them are left in any order."""
    writer = _Writer(program, graph)
    ended: list[Op] = []
    in_flight: set[Op] = set()
    for is_start, group in itertools.groupby(events, key=lambda event: event.is_start):
        ops = [event.op for event in group]
        if not is_start:
            ended = ops
            continue
        in_flight.update(op for op in ops if op.collective)
        writer.advance(ended, ops, is_tied=is_strict or bool(in_flight))
        in_flight.difference_update(ended)
    # Untied, XLA moves a loop's last collective into the next iteration, and writes the first
    # iteration out again, which costs memory.
    writer.advance(ended, [], is_tied=any(op.collective for op in ended))
    assert len(writer.written) == len(program.ops)
    program.ops = writer.ops


def _is_array(x: Value) -> bool:
    """XLA drops a tie to an empty one."""
    return bool(x.shape) and 0 not in x.shape


class _Writer:
    """Writes each short operation as soon as its operands exist."""

    def __init__(self, program: Program, graph: Graph) -> None:
        self.ops: list[Op] = []
        self.written: set[Op] = set()
        self._graph, self._constants = graph, program.constants
        self._returned = set(program.outputs)
        self._offloads = any(op.name == "device_put" for op in program.ops)
        self._positions = {op: i for i, op in enumerate(program.ops)}
        self._readers: dict[Value, list[Op]] = collections.defaultdict(list)
        self._missing = {op: set(op.inputs) for op in program.ops}
        self._tokens = {op: Value() for op in program.ops if op.has_effects}
        for earlier, later in itertools.pairwise(self._tokens):
            self._missing[later].add(self._tokens[earlier])
        for op, values in self._missing.items():
            for x in values:
                self._readers[x].append(op)
        self._existing: set[Value] = set()
        self._write_short([*program.inputs, *program.constants], self._without_inputs(program))

    def advance(self, ended: list[Op], started: list[Op], *, is_tied: bool) -> None:
        lasts = [op if op.collective else self._write_epilogue(op) for op in ended]
        pairs = zip(ended, lasts, strict=True)
        results = [x for op, last in pairs if not op.is_unreduced for x in self._held_results(last)]
        operands = {op: x for op in started if (x := self._held_operand(op))}
        copies = {op: dataclasses.replace(x) for op, x in operands.items()}
        if is_tied and len(results) + len(operands) > bool(started):
            # XLA starts collectives in the order in which they end, so it must know that order.
            sent = [x for op in ended if op.collective for x in self._held_results(op)]
            made = [x for x in results if x not in sent]  # Or it may end them before the kernel.
            self.ops += [barrier(made + sent[:count]) for count in range(1, len(sent))]
            self.ops.append(barrier([*results, *operands.values()], [*results, *copies.values()]))
        else:
            copies = operands
        self._write_short([x for op in lasts for x in op.outputs], [])
        for op in started:
            inputs = [copies[op] if x is operands.get(op) else x for x in op.inputs]
            self.ops.append(dataclasses.replace(op, inputs=inputs))
            self.written.add(op)

    def _held_results(self, op: Op) -> list[Value]:
        """Those that are used, since XLA drops a tie that nothing reads. Of a loop's, one.

        One too where arrays go to the host: XLA fails to compile a tie of both of attention's.
        """
        held = [x for x in op.outputs if _is_array(x) or (op.collective and not x.shape)]
        used = [x for x in held if self._readers[x] or x in self._returned]
        return used[:1] if isinstance(op.run, Loop) or self._offloads else used

    def _held_operand(self, op: Op) -> Value | None:
        """None if `op` waits for what has just ended anyway."""
        if not self._existing.issuperset(op.inputs) or op.name == READ_WEIGHT:
            return None
        if op.collective or op.name == "fetch":
            return op.inputs[-1]
        if is_fp8_matmul(op):
            return op.inputs[2]  # A scale. Past a barrier, an array would be transposed anew.
        inputs = op.inputs
        if isinstance(op.run, Loop):
            inputs = inputs[op.run.constant_count : op.run.first_stack]
        arrays = [x for x in inputs if _is_array(x) and x not in self._constants]
        return max(arrays, key=lambda x: math.prod(x.shape), default=None)

    def _write_epilogue(self, kernel: Op) -> Op:
        last = kernel
        while kernel.name == "dot_general" and last.outputs[0] not in self._returned:
            readers = self._readers[last.outputs[0]]
            if len(readers) != 1 or readers[0].name not in _EPILOGUES | IDENTITIES:
                break
            if self._missing[readers[0]] != {last.outputs[0]}:
                break
            last = readers[0]
            self.ops.append(last)
            self.written.add(last)
        return last

    def _without_inputs(self, program: Program) -> list[Op]:
        return [op for op in program.ops if not self._missing[op] and op not in self._graph.seconds]

    def _write_short(self, made: list[Value], ready: list[Op]) -> None:
        heap = [(self._positions[op], op) for op in ready]
        while True:
            self._existing.update(made)
            for x, op in ((y, reader) for y in made for reader in self._readers[y]):
                self._missing[op].discard(x)
                if not self._missing[op] and op not in self._graph.seconds:
                    heapq.heappush(heap, (self._positions[op], op))
            if not heap:
                return
            op = heapq.heappop(heap)[1]
            self.ops.append(op)
            self.written.add(op)
            made = [*op.outputs, *([self._tokens[op]] if op.has_effects else [])]
