"""A choice's costs, operation by operation, and the reason for each weight's layout."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jshard.hardware.gpu import Hardware
from jshard.sharding.prediction import CollectiveCost, OperationCost, Prediction
from jshard.solver.graph.nodes import Node
from jshard.solver.ilp.costs import HOST_COPY, Charge
from jshard.solver.ilp.links import Choice
from jshard.solver.ilp.optimum import Optimum
from jshard.solver.ilp.problem import Problem


class Item(NamedTuple):
    """A charge, and the operation that it is listed under."""

    name: str
    layout: str
    charge: Charge


def predict(problem: Problem, optimum: Optimum, limit: int) -> Prediction:
    choice, items = optimum.choice, []
    for node, count, charges in charges_of(problem, choice):
        name, results = name_of(problem, node), problem.option(node, choice).results
        items += [Item(name, str(results[0]) if results else "", x.times(count)) for x in charges]
    return prediction_of(
        items,
        problem.cluster.hardware,
        optimum.seconds,
        peak_bytes=optimum.peak,
        memory=tuple(problem.memory.by_kind(choice).items()),
        memory_limit=limit,
        gap=optimum.gap,
        without_rule=without_rule(problem),
    )


def without_rule(problem: Problem) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.name for x in problem.traced.graph.nodes if not x.has_rule))


def prediction_of(
    items: Iterable[Item], hardware: Hardware, seconds: float, **fields: Any
) -> Prediction:
    compute: dict[str, float] = collections.defaultdict(float)
    sent: dict[str, float] = collections.defaultdict(float)
    counts: dict[tuple[str, tuple[str, ...], int, str], list[float]] = {}
    layouts: dict[str, tuple[float, str]] = {}
    for name, layout, charge in items:
        if not (charge.move or charge.is_compute):
            continue
        ms = charge.seconds * 1e3
        (sent if charge.move else compute)[name] += ms
        if layout:
            layouts[name] = max(layouts.get(name, (-1, "")), (ms, layout))
        if move := charge.move:
            totals = counts.setdefault((move.kind, move.axes, round(move.bytes), name), [0, 0])
            totals[:] = totals[0] + charge.calls, totals[1] + ms

    operations = [
        OperationCost(name, layouts.get(name, (0, ""))[1], compute[name], sent[name])
        for name in compute | sent
    ]
    collectives = [
        CollectiveCost(kind, axes, size, round(count), ms, name)
        for (kind, axes, size, name), (count, ms) in counts.items()
    ]
    busy = (sum(compute.values()) + sum(x.ms for x in collectives if x.kind != HOST_COPY)) / 1e3
    return Prediction(
        hardware=hardware.name,
        step_ms=seconds * 1e3,
        sustained_step_ms=hardware.sustained_seconds(seconds, max(0, busy - seconds)) * 1e3,
        compute_ms=sum(compute.values()),
        operations=tuple(sorted((x for x in operations if x.ms), key=lambda x: -x.ms)),
        collectives=tuple(sorted(collectives, key=lambda x: -x.ms)),
        **fields,
    )


def charges_of(problem: Problem, choice: Choice) -> Iterator[tuple[Node, int, Iterable[Charge]]]:
    for work in problem.work:
        yield work.node, work.count, work.price(problem.option(work.node, choice))
    for link in problem.links:
        for source, target in link.changes(choice):
            readers = link.tensor.readers
            wanting = (n for n, i in readers if problem.option(n, choice).operands[i] == target)
            # A partial sum is the doing of the operation that made it.
            cause = link.tensor.producer if source.partial else next(wanting)
            yield cause, len(link.readers), problem.link_charges(link, source, target)


def name_of(problem: Problem, node: Node) -> str:
    """An operation is known by its weight, or else by the nearest one."""
    folding = problem.traced.folding
    before, after = folding.before[node], folding.after[node]

    def path(weight: int | None) -> str:
        return "the batch" if weight is None else folding.weight_classes[weight].pattern

    if node.weight is not None:
        return f"{path(node.weight)}: ZeRO and update"
    phase = "backward" if node.position >= problem.traced.graph.backward_start else "forward"
    if node.factors.kind == "attention":
        return f"attention, {phase}"
    if node.factors.kind in ("matmul", "lookup", "update"):
        if before.distance == 0:
            return f"{path(before.weight)}: {phase}"
        if problem.makes_gradient(node):
            return f"{path(after.weight)}: gradient"
    is_own = node.factors.kind in ("matmul", "lookup", "update", "kernel")
    return f"{node.name if is_own else 'elementwise'} after {path(before.weight)}, {phase}"


def reasons(problem: Problem, choice: Choice) -> dict[int, str]:
    """For each weight that a matmul or a lookup reads, the kind of parallelism it was given."""
    found: dict[int, str] = {}
    batch = problem.cluster.batch
    for node in problem.traced.graph.nodes:
        if node.factors.kind not in ("matmul", "lookup"):
            continue
        option = problem.option(node, choice)
        for x, layout in zip(node.inputs, option.operands, strict=True):
            if x.weight is None or x.weight in found:
                continue
            ways = [
                f"{'row' if name in option.results[0].partial else 'column'}-parallel on {name}"
                for name in layout.split
            ]
            ways += [
                f"whole, with its input split on {name}"
                for name in option.results[0].split
                if name not in (*batch, *layout.split)
            ]
            found[x.weight] = "; ".join(ways) or "used whole"
    return found
