"""A program's kernels and collectives, and which of them waits for which."""

import collections

from jshard.ir.program import Op, Program, Value
from jshard.passes.scheduling.work import Prices


class Graph:
    """Each value must be assigned once. Operations too short to matter only pass waits on."""

    def __init__(self, program: Program, prices: Prices) -> None:
        self.seconds = {op: time for op in program.ops if (time := prices.seconds(op))}
        self.kernels = [op for op in self.seconds if not op.collective]
        self.collectives = [op for op in self.seconds if op.collective]
        self.moves_activations = any(role_of(op) == "activation" for op in self.collectives)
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


def role_of(op: Op) -> str | None:
    """What a collective carries. None for a kernel."""
    return op.collective.role if op.collective else None
