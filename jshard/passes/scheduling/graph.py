"""A program's kernels and collectives, and which of them waits for which."""

import collections
from collections.abc import Iterable, Mapping

from jshard.ir.primitives import COLLECTIVES
from jshard.ir.program import Op, Program, Value
from jshard.ir.tracing import inner_programs
from jshard.passes.scheduling.work import Prices

_OF_ZERO = ("weight", "gradient")
_NEGLIGIBLE_BYTES = 2**21
_THIN_MATMUL = 48  # times shorter than the longest


class Graph:
    """Each value must be assigned once. Operations too short to matter only pass waits on."""

    def __init__(self, program: Program, prices: Prices) -> None:
        self.seconds = {op: time for op in program.ops if (time := prices.seconds(op))}
        for op in [*_negligible(self.seconds), *_thin_matmuls(self.seconds)]:
            del self.seconds[op]
        self.kernels = [op for op in self.seconds if not op.collective]
        self.collectives = [op for op in self.seconds if op.collective]
        self.axes = {op: frozenset(op.collective.axes) for op in self.seconds if op.collective}
        self.moves_activations = any(role_of(op) == "activation" for op in self.collectives)
        # Beside these, a pipeline's long send would hold up the collectives inside them.
        has_send = any(own and own == {*prices.axes.stages} for own in self.axes.values())
        self.use_the_stream = {op for op in self.kernels if has_send and _has_collectives(op)}
        self.needs: dict[Op, frozenset[Op]] = {}
        self.users: dict[Op, list[Op]] = collections.defaultdict(list)
        sources: dict[Value, frozenset[Op]] = collections.defaultdict(frozenset)
        effects: frozenset[Op] = frozenset()
        for op in program.ops:
            needs = frozenset[Op]().union(*(sources[x] for x in op.inputs))
            if op.has_effects:
                needs = effects = needs | effects
            if op in self.seconds:
                self.needs[op] = needs
                for needed in needs:
                    self.users[needed].append(op)
                needs = frozenset([op])
            sources.update(dict.fromkeys(op.outputs, needs))
        for op in [x for x in self.kernels if not x.is_backward]:
            self._put_off(op)

    def _put_off(self, op: Op) -> None:
        """What is recomputed for the backward pass alone takes no memory until that needs it."""
        users = self.users[op]
        if users and all(x.is_backward and not x.collective for x in users):
            self.kernels.remove(op)
            self.kernels.insert(min(map(self.kernels.index, users)), op)


def _has_collectives(op: Op) -> bool:
    inside = (x for body in inner_programs(op) for x in body.ops)
    return op.name in COLLECTIVES or any(map(_has_collectives, inside))


def _negligible(ops: Iterable[Op]) -> list[Op]:
    """ZeRO's collectives that are tiny among the others, as LoRA's are.

    Each would keep a large one from the kernel that it ran beside. Left alone, XLA merges them.
    """
    sizes = {op: op.collective.bytes for op in ops if op.collective and role_of(op) in _OF_ZERO}
    most = min(_NEGLIGIBLE_BYTES, max(sizes.values(), default=0) / 64)
    return [op for op, size in sizes.items() if size < most]


def _thin_matmuls(seconds: Mapping[Op, float]) -> list[Op]:
    """Those of LoRA's size. They hide nothing, and a barrier would keep their sums from merging."""
    matmuls = {op: time for op, time in seconds.items() if op.name == "dot_general"}
    longest = max(matmuls.values(), default=0)
    return [op for op, time in matmuls.items() if time * _THIN_MATMUL < longest]


def role_of(op: Op) -> str | None:
    """What a collective carries. None for a kernel."""
    return op.collective.role if op.collective else None
