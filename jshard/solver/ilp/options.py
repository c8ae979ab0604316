"""The ways in which each node can be laid out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jshard.ir.factors import Letters, Shape
from jshard.sharding.layout import Placement
from jshard.sharding.specs import one_layer, split_over_data
from jshard.solver.graph.batch_dims import summed_slots
from jshard.solver.graph.nodes import Node
from jshard.solver.ilp.layouts import Cluster, Layout, Names
from jshard.utils.partition_specs import dims_of, spec_of

REPLICATE, CARRY = -1, -2
# The last rule of a plan that is yet to be solved. It keeps Flax's annotations out.
LEFT_OPEN = "**/**"
UNDECIDED = f"rule {LEFT_OPEN}"


class Option(NamedTuple):
    picks: tuple[int, ...]  # for each free axis: the factor that it splits, REPLICATE or CARRY
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    shards: int  # how many ways the work is divided
    stored: Layout | None = None  # of a weight


def operation_options(node: Node, cluster: Cluster) -> list[Option]:
    """The first option replicates on every free axis."""
    if node.constraints is not None:
        return list(_constrained(node, cluster))
    factors, free = node.factors, cluster.axes.tensor
    choices = [REPLICATE, *range(len(factors.sizes)), *[CARRY] * node.may_carry]
    if node.name in ("batch", "key"):
        choices = [REPLICATE]
    options = []
    for picks in itertools.product(choices, repeat=len(free)):
        splits: dict[int, Names] = (
            {} if node.batch_factor is None else {node.batch_factor: cluster.batch}
        )
        for name, pick in zip(free, picks, strict=True):
            splits[pick] = (*splits.get(pick, ()), name)
        splits.pop(REPLICATE, None)
        carried = splits.pop(CARRY, ())
        if all(factors.sizes[f] % cluster.size(names) == 0 for f, names in splits.items()):
            options.append(_option(node, picks, splits, carried, cluster))
    return options


def _option(
    node: Node, picks: tuple[int, ...], splits: dict[int, Names], carried: Names, cluster: Cluster
) -> Option:
    def dims(shape: Shape, letters: Letters) -> tuple[Names, ...]:
        found = []
        for size, factor in zip(shape, letters, strict=True):
            names = () if factor is None else splits.get(factor, ())
            while size % cluster.size(names):  # Only attention's keys and values can be too few.
                names = names[:-1]
            found.append(names)
        return tuple(found)

    working = tuple(name for names in splits.values() for name in names)
    waiting = cluster.batch if node.sums_batch else ()
    linear = summed_slots(node) if waiting else ()
    operands = [
        Layout(dims(x.shape, letters), (*(waiting if slot in linear else ()), *carried))
        for slot, (x, letters) in enumerate(zip(node.inputs, node.factors.operands, strict=True))
    ]
    results = []
    for x, letters in zip(node.outputs, node.factors.results, strict=True):
        split = Layout(dims(x.shape, letters))
        summed = {*waiting, *carried, *working} - set(split.split)
        results.append(split._replace(partial=tuple(n for n in cluster.sizes if n in summed)))
    return Option(picks, tuple(operands), tuple(results), cluster.size(working))


def _constrained(node: Node, cluster: Cluster) -> Iterator[Option]:
    assert node.constraints is not None
    arrays, count = [*node.inputs, *node.outputs], len(node.inputs)
    layouts = [
        cluster.layout(s, len(x.shape)) for s, x in zip(node.constraints, arrays, strict=True)
    ]
    free = cluster.axes.tensor
    choices = [
        [REPLICATE, *[CARRY] * (node.may_carry and name not in layouts[0].split)] for name in free
    ]
    for picks in itertools.product(*choices):
        carried = tuple(name for name, pick in zip(free, picks, strict=True) if pick == CARRY)
        each = tuple(layout._replace(partial=carried) for layout in layouts)
        # A shard_map's arithmetic is already that of one device.
        yield Option(picks, each[:count], each[count:], 1)


def weight_options(p: Placement, cluster: Cluster) -> list[Option]:
    """Each takes the gradient as its operand, and gives the weight as its result."""
    axes, rank = cluster.axes, len(p.shape)
    free = axes.tensor

    def option(picks: Sequence[int], used: Layout, stored: Layout) -> Option:
        gradient = used._replace(partial=cluster.batch)
        return Option(tuple(picks), (gradient,), (used,), cluster.size(used.split), stored)

    if p.source != UNDECIDED:
        fixed = (cluster.layout(spec, rank) for spec in (p.used, p.stored))
        return [option([REPLICATE] * len(free), *fixed)]
    options = []
    for picks in itertools.product([REPLICATE, *range(p.stacked, rank)], repeat=len(free)):
        dims = tuple(
            tuple(name for name, pick in zip(free, picks, strict=True) if pick == i)
            for i in range(rank)
        )
        if any(size % cluster.size(dim) for size, dim in zip(p.shape, dims, strict=True)):
            continue
        stored = spec_of(dims)
        if p.is_gathered(axes):
            layer = one_layer(stored) if p.stacked else stored
            layer = split_over_data(p.shape[p.stacked :], layer, axes)
            stored = spec_of([*[()] * p.stacked, *dims_of(layer)])
        options.append(option(picks, Layout(dims), cluster.layout(stored, rank)))
    return options
