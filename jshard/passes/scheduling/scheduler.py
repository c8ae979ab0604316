"""The pass that hides every collective: ZeRO's, tensor parallelism's and the experts', together."""

import itertools

from jshard.ir.program import Loop, Op, Program
from jshard.passes.fallbacks import give_up
from jshard.passes.scheduling.barriers import enforce
from jshard.passes.scheduling.graph import Graph, role_of
from jshard.passes.scheduling.interleaving import improve, interleave
from jshard.passes.scheduling.rotation import rotate
from jshard.passes.scheduling.timing import Event, Timing
from jshard.passes.scheduling.work import Prices
from jshard.passes.signature import Signature

# How many matmuls of weights' gradients may be put off. The quickest is kept.
_KEPT_BACK = (0, 2, 4, 8)
# With ZeRO alone, the program's own order is kept unless another is this much quicker. It holds
# less memory.
_WORTH_REORDERING = 1.01
_REASONS = {"weight": "first", "gradient": "last"}


def schedule(program: Program, signature: Signature) -> Program:
    program, plan = program.copy(), signature.plan
    _schedule(program, Prices.of(plan.axes), plan.overlap)
    return program


def _schedule(program: Program, prices: Prices, overlap: bool, *, is_body: bool = False) -> None:
    if not any(op.collective for op in program.walk()):
        return
    program.assign_once()
    ops: list[Op] = []
    for op in program.ops:
        if overlap and (pipelined := _pipelined(op, program, prices)):
            ops += pipelined
            continue
        if isinstance(op.run, Loop):
            _schedule(op.run.body, prices, overlap, is_body=True)
        ops.append(op)
    program.ops = ops
    graph = Graph(program, prices)
    if graph.collectives:
        _write(program, _best_timing(graph, overlap, is_body=is_body), overlap)


def _write(program: Program, timing: Timing, overlap: bool) -> None:
    graph = timing.graph
    if overlap:
        _report_unhidden(timing.events)
    is_strict = overlap and (graph.moves_activations or timing.kernels != graph.kernels)
    enforce(program, graph, timing.events, is_strict=is_strict)


def _best_timing(graph: Graph, overlap: bool, *, is_body: bool = True) -> Timing:
    if not (overlap and graph.moves_activations):
        plain = Timing(graph, graph.kernels, overlap=overlap)
        found = improve(graph, [plain]) if overlap and is_body else plain
        return found if found.seconds * _WORTH_REORDERING < plain.seconds else plain
    orders = [
        interleave(graph, kept_back, with_weights=with_weights)
        for kept_back, with_weights in itertools.product(_KEPT_BACK, (False, True))
    ]
    orders.append(graph.kernels)
    timings = [Timing(graph, order, may_idle=flag) for order in orders for flag in (True, False)]
    return improve(graph, timings)


def _pipelined(op: Op, program: Program, prices: Prices) -> list[Op] | None:
    """A loop that can be rotated, scheduled in the quicker of its two forms. Otherwise None."""
    loop = op.run
    if not isinstance(loop, Loop) or any(isinstance(x.run, Loop) for x in loop.body.ops):
        return None
    loop.body.assign_once()
    graph = Graph(loop.body, prices)
    if not (graph.moves_activations and graph.kernels):
        return None
    last = interleave(graph, 0)[-1]
    if not (ops := rotate(op, last, program.constants)):
        return None
    assert isinstance(ops[1].run, Loop)
    body = ops[1].run.body
    plain, rotated = _best_timing(graph, True), _best_timing(Graph(body, prices), True)
    tail = sum(prices.seconds(x) for x in ops[2:])
    if (plain.seconds - rotated.seconds) * loop.length > tail:
        _write(body, rotated, True)
        return ops
    _write(loop.body, plain, True)
    return [op]


def _report_unhidden(events: list[Event]) -> None:
    """Weights that come before every kernel, and gradients that come after them all."""
    kernels = [i for i, event in enumerate(events) if not event.op.collective] or [len(events), -1]
    for i, (is_start, op) in enumerate(events):
        is_first = role_of(op) == "weight" and not is_start and i < kernels[0]
        is_last = role_of(op) == "gradient" and is_start and i > kernels[-1]
        if op.collective and (is_first or is_last):
            give_up(op, _REASONS[op.collective.role], op.collective.path)
